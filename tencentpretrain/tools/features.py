"""Tools that run an encoder over lines of text: sentence vectors, filled-in masks and words in context."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.checkpoint.torch_file import write_torch_file
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.example import Answers, Example, Text, join
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.inference.encoding import embed, frame_text, load_embedder
from tencentpretrain.inference.stored_model import StoredModel
from tencentpretrain.tokenizers import Tokenizer
from tencentpretrain.tools.words import print_neighbours, read_tokens

logger = logging.getLogger(__name__)


def extract_features(settings: Settings) -> None:
    runner, tally = StoredModel(settings), Tally()
    load_embedder(runner)
    features = embed(runner, (line for _, line in runner.lines()), tally)
    if size := settings["whitening_size"]:
        features = _whiten(features, size)
    write_torch_file(settings["prediction_path"], F.normalize(features) if size or settings["normalize"] else features)
    tally.log(settings["test_path"])
    logger.info("Wrote %s: %d vectors of %d numbers", settings["prediction_path"], *features.shape)


def cloze_test(settings: Settings) -> None:
    """A line that spells the mask token is asked about that place; in any other, a random token is hidden."""
    runner = StoredModel(settings)
    model, tokenizer, tally = runner.load(["mlm"]), runner.tokenizer, Tally()
    mask, rng = tokenizer.special("mask"), np.random.default_rng(settings["seed"])
    examples = []
    for number, line in runner.lines():
        before, spelled, after = line.partition(tokenizer.tokens[mask])
        if tokenizer.tokens[mask] in after:
            raise InputError(f"{settings['test_path']}:{number}: has several mask tokens; ask about one per line")
        ids = [*tokenizer.encode(before.rstrip()), *[mask] * bool(spelled), *tokenizer.encode(after)]
        ids = frame_text(runner, ids, tally)
        places = range(len(tokenizer.opening), len(ids) - (ids[-1] == tokenizer.special("sep")))
        if not places or (spelled and mask not in ids):
            raise InputError(f"{settings['test_path']}:{number}: has no token to hide within --seq_length")
        place = ids.index(mask) if spelled else places[rng.integers(len(places))]
        masked = Text(join(ids[:place], mask, ids[place + 1 :]))
        examples.append(Example({"src": masked}, {"mlm": Answers.from_position(place, [ids[place]])}))
    logits = (model(batch, predict=True)["mlm"][:, : len(tokenizer)] for batch in runner.batches(examples))
    best = (row for scores in logits for row in scores.topk(min(settings["topn"], len(tokenizer))).indices.tolist())
    with write_atomically(settings["prediction_path"]) as file:
        for example, answers in zip(examples, best, strict=True):
            truth, sentence = (
                example.labels["mlm"].values[0],
                example.texts("src")[0].ids[len(tokenizer.opening) :].tolist(),
            )
            lines = [tokenizer.decode(sentence[:-1] if sentence[-1] == tokenizer.special("sep") else sentence)]
            lines.append(f"Predicted answer: {' '.join(tokenizer.tokens[number] for number in answers)}")
            lines += [f"Correct answer: {tokenizer.tokens[truth]}"] * bool(truth != mask)
            file.write("\n".join([*lines, "\n"]).encode())
    tally.log(settings["test_path"])


def topn_words_dep(settings: Settings) -> None:
    """Rank words by how like the given one they look to the encoder, when they take its place in a sentence."""
    runner = StoredModel(settings)
    model, tokenizer, path = runner.load([], decoder=None), runner.tokenizer, settings["test_path"]
    if settings["cand_vocab_path"]:
        words = read_tokens(settings["cand_vocab_path"])
        candidates = [number for number in dict.fromkeys(map(tokenizer.find_word, words)) if number is not None]
        logger.info("%d of %d candidates are in the vocabulary", len(candidates), len(words))
    else:
        candidates = list(range(len(tokenizer)))
    if not candidates:
        raise InputError(f"{settings['cand_vocab_path']}: none of its words is in the model's vocabulary")
    questions = [
        _word_in_context(tokenizer, f"{path}:{number}", line, settings["seq_length"]) for number, line in runner.lines()
    ]
    for word, ids, place in questions:
        tried = [ids[place], *(number for number in candidates if number != ids[place])]
        batches = runner.batches(_substitutions(ids, place, tried))
        states = torch.cat([model.states(batch, "src", batch.labels["word"].rows).float().cpu() for batch in batches])
        print_neighbours(
            word, states[0], states[1:], [tokenizer.tokens[number] for number in tried[1:]], settings["topn"]
        )


def _word_in_context(tokenizer: Tokenizer, place: str, line: str, limit: int) -> tuple[str, list[int], int]:
    word, _, sentence = line.strip().partition("\t")
    ids = tokenizer.encode(sentence)[:limit]
    found = [
        number
        for number in (tokenizer.find_word(word), tokenizer.ids.get(word))
        if number is not None and number in ids
    ]
    if not found:
        raise InputError(f"{place}: expected a word, TAB, and a sentence in which that word is one token")
    return word, ids, ids.index(found[0])


def _substitutions(ids: list[int], place: int, tried: list[int]) -> Iterator[Example]:
    for number in tried:
        text = Text(join(ids[:place], number, ids[place + 1 :]))
        yield Example({"src": text}, {"word": Answers.from_position(place, [number])})


def _whiten(features: Tensor, size: int) -> Tensor:
    if size > (most := min(len(features) - 1, features.shape[1])):
        raise InputError(f"--whitening_size {size} is above {most}, the most that these texts and this model allow")
    # The left singular vectors are the principal components, each already of the same variance.
    return torch.linalg.svd(features.double() - features.double().mean(0), full_matrices=False).U[:, :size].float()
