"""What a retriever reads. Pre-training, fine-tuning, indexing and search must all frame a text alike."""

from collections.abc import Iterable, Sequence

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.example import Answers, Example, Text, join
from tencentpretrain.data.matches import match_labels
from tencentpretrain.data.tally import Tally
from tencentpretrain.tokenizers import Tokenizer

_FRAME = 3  # CLS, SEP and SEP.


def title_length(length: int, limit: int) -> int:
    """Return how much of a title is kept. One that would leave no room for its text keeps half the limit."""
    return length if length < limit - _FRAME else max(0, limit - _FRAME) // 2


def passage_text(tokenizer: Tokenizer, title: Sequence[int] | Ints, body: Sequence[int] | Ints, limit: int) -> Text:
    """Frame a passage as CLS title SEP body SEP, all in the first segment. A query is a body without a title."""
    sep, title = tokenizer.special("sep"), title[: title_length(len(title), limit)]
    head = join(tokenizer.opening, title, sep) if len(title) else join(tokenizer.opening)
    return Text(join(head, body[: max(0, limit - 1 - len(head))], sep))


def encode_passage(tokenizer: Tokenizer, title: str, text: str, limit: int, tally: Tally) -> Text:
    """Tokenize and frame a passage, and count it in the tally if it is cut."""
    title_ids, ids = (tokenizer.encode(part) if part.strip() else [] for part in (title, text))
    tally.count_tokens(ids, tokenizer.find_special("unk"))
    framed = passage_text(tokenizer, title_ids, ids, limit)
    tally.truncated += len(framed.ids) < len(tokenizer.opening) + len(title_ids) + bool(title_ids) + len(ids) + 1
    return framed


def retrieval_example(query: Text, passages: list[Text], wanted: Answers, offered: Sequence[Iterable[int]]) -> Example:
    """Make an example whose first passage answers the query. The keys are those of data/matches.py."""
    zeros = np.zeros(len(passages), np.int64)
    labels = {"ict": Answers.of_sequence(0), "passages": Answers(zeros, zeros)}
    return Example({"src_0": query, "src_1": passages}, labels | match_labels(wanted, offered))
