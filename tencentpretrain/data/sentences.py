"""How a sentence model reads a text: after its prompt, and framed as sentence-transformers frames it."""

from collections.abc import Mapping
from typing import Any

from tencentpretrain.data.example import Text, join
from tencentpretrain.data.passages import encode_passage
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers import Tokenizer

SIDES = ("query", "document")
"""These name the prompts of a retriever's two sides."""


class SentenceReader:
    """Encodes texts for the model whose checkpoint states `sentence`, with the prompt `name` or else the default."""

    def __init__(self, tokenizer: Tokenizer, sentence: Mapping[str, Any] | None, name: str | None = None) -> None:
        stated = sentence or {}
        self._tokenizer = tokenizer
        self.prompt: str = stated.get("prompts", {}).get(name or stated.get("default_prompt_name"), "")
        prompt_ids = tokenizer.encode(self.prompt) if self.prompt else []
        if prompt_ids and tokenizer.encode_prompt(self.prompt) != prompt_ids:
            raise InputError(f"{tokenizer.source}: its prompts spell a special token, in {self.prompt!r}")
        self.unpooled = 0
        if prompt_ids and not stated.get("include_prompt", True):
            self.unpooled = len(tokenizer.opening) + len(prompt_ids)
        # A passage is closed by SEP, but sentence-transformers adds none where the tokenizer does not, as GPT-2's.
        self.omits_sep = bool(sentence) and tokenizer.frame([[0]], 9).ids[-1] != tokenizer.find_special("sep")

    def text(self, text: str, limit: int, tally: Tally) -> tuple[Text, bool]:
        """Return a text after the prompt and between its special tokens, and whether `limit` cut it."""
        ids = self._tokenizer.encode(self.prompt + text)
        tally.count_tokens(ids, self._tokenizer.find_special("unk"))
        framed = self._tokenizer.frame([ids], limit)
        return self._without_prompt_in_pooling(Text(join(framed.ids))), framed.was_cut

    def passage(self, title: str, text: str, limit: int, tally: Tally) -> Text:
        """Return a retriever's query or passage after the prompt, and count it in the tally if it is cut."""
        if title.strip():
            framed = encode_passage(self._tokenizer, self.prompt + title, text, limit, tally)
        elif self.omits_sep or self._tokenizer.cuts_from_the_left:
            framed, was_cut = self.text(text, limit, tally)
            tally.truncated += was_cut
        else:
            framed = encode_passage(self._tokenizer, "", self.prompt + text, limit, tally)
        return self._without_prompt_in_pooling(framed)

    def _without_prompt_in_pooling(self, text: Text) -> Text:
        return text._replace(unpooled=min(self.unpooled, len(text.ids) - 1))
