"""Tools that run an encoder over lines of text: sentence vectors, filled-in masks and words in context."""

import logging

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.checkpoint.torch_file import write_torch_file
from tencentpretrain.config.data import EmptyRowsConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import CandidatesConfig, ClozeConfig, FeaturesConfig, LinesConfig, NeighboursConfig
from tencentpretrain.data.example import Answers, Example, Text, join
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.inference.encoding import embed, encode_with_mask, frame_text, load_embedder
from tencentpretrain.inference.stored_model import StoredModel, open_lines, read_lines
from tencentpretrain.tools.words import print_neighbours, read_tokens

logger = logging.getLogger(__name__)


def extract_features(settings: Settings) -> None:
    """Write a tensor with a vector for each line of --test_path."""
    stored, files, tally = StoredModel(settings), settings.build(LinesConfig), Tally()
    load_embedder(stored)
    config = settings.build(FeaturesConfig)  # Only now, since a sentence model says whether to normalise.
    features = embed(stored, _texts_to_embed(files.test_path, settings), tally)
    if config.whitening_size:
        features = _whiten(features, config.whitening_size)
    if config.whitening_size or config.normalize:
        features = F.normalize(features)
    write_torch_file(files.prediction_path, features)
    tally.log(files.test_path)
    logger.info("Wrote %s: %d vectors of %d numbers", files.prediction_path, *features.shape)


def cloze_test(settings: Settings) -> None:
    """Write the likeliest tokens for the mask token that each line spells, or else for a random token of it."""
    stored, files, config = StoredModel(settings), settings.build(LinesConfig), settings.build(ClozeConfig)
    model, tokenizer, tally = stored.load(["mlm"]), stored.tokenizer, Tally()
    mask, rng = tokenizer.special("mask"), np.random.default_rng(config.seed)
    examples, questions = [], []
    for place, line in read_lines(files.test_path, settings):
        if (masks_num := line.count(tokenizer.tokens[mask])) > 1:
            raise InputError(f"{place}: has several mask tokens; ask about one per line")
        ids = frame_text(stored, encode_with_mask(tokenizer, line), tally)
        positions = range(len(tokenizer.opening), len(ids) - 1 if ids[-1] == tokenizer.special("sep") else len(ids))
        if not positions or (masks_num and mask not in ids):
            raise InputError(f"{place}: has no token to hide within --seq_length")
        position = ids.index(mask) if masks_num else positions[rng.integers(len(positions))]
        truth, ids[position] = ids[position], mask
        examples.append(Example({"src": Text(join(ids))}, {"mlm": Answers.from_position(position, [truth])}))
        questions.append((tokenizer.decode(ids[positions.start : positions.stop]), truth))
    logits = (model(batch, predict=True)["mlm"][:, : len(tokenizer)] for batch in stored.batches(examples))
    best = (row for scores in logits for row in scores.topk(min(config.topn, len(tokenizer))).indices.tolist())
    with write_atomically(files.prediction_path) as file:
        for (sentence, truth), answers in zip(questions, best, strict=True):
            lines = [sentence, f"Predicted answer: {' '.join(tokenizer.tokens[number] for number in answers)}"]
            if truth != mask:
                lines.append(f"Correct answer: {tokenizer.tokens[truth]}")
            file.write("\n".join([*lines, "\n"]).encode())
    tally.log(files.test_path)


def topn_words_dep(settings: Settings) -> None:
    """Rank words by how like the given one they look to the encoder, when they take its place in a sentence."""
    stored, config = StoredModel(settings), settings.build(NeighboursConfig)
    model, tokenizer = stored.load([], decoder=None), stored.tokenizer
    candidates = list(range(len(tokenizer)))
    if path := settings.build(CandidatesConfig).cand_vocab_path:
        words = read_tokens(path)
        candidates = [number for number in dict.fromkeys(map(tokenizer.find_word, words)) if number is not None]
        logger.info("%d of %d candidates are in the vocabulary", len(candidates), len(words))
        if not candidates:
            raise InputError(f"{path}: none of its words is in the model's vocabulary")
    tally = Tally()
    lines = read_lines(config.test_path, settings, has_columns=True)
    questions = [_word_in_context(stored, *line, tally) for line in lines]
    tally.warn_of_losses(config.test_path)
    for word, ids, position in questions:
        others = [number for number in candidates if number != ids[position]]
        batches = stored.batches(_substituted(ids, position, number) for number in (ids[position], *others))
        states = torch.cat([model.states(batch, "src", batch.labels["word"].rows).float().cpu() for batch in batches])
        print_neighbours(word, states[0], states[1:], [tokenizer.tokens[number] for number in others], config.topn)


def _texts_to_embed(path: str, settings: Settings) -> list[str]:
    """Vectors pair with lines by their order alone, so it matters whether a blank line gets one."""
    lines = [line for _, line in open_lines(path, settings).lines()]
    texts, empty_rows = [line for line in lines if line.strip()], settings.build(EmptyRowsConfig).empty_rows
    if not texts:
        raise InputError(f"{path}: holds no text")
    if empty_rows == "auto" and len(texts) < len(lines):
        logger.warning(
            "%s: %d blank lines get no vector; --empty_rows keep gives them one", path, len(lines) - len(texts)
        )
    return lines if empty_rows == "keep" else texts


def _word_in_context(stored: StoredModel, place: str, line: str, tally: Tally) -> tuple[str, list[int], int]:
    """Return the line's word, the ids of its sentence, and the word's position among them."""
    word, _, sentence = line.strip().partition("\t")
    ids = stored.tokenizer.encode(sentence)
    tally.read += 1
    tally.truncated += len(ids) > stored.config.seq_length
    ids = ids[: stored.config.seq_length]
    for number in (stored.tokenizer.find_word(word), stored.tokenizer.ids.get(word)):
        if number is not None and number in ids:
            return word, ids, ids.index(number)
    raise InputError(f"{place}: expected a word, TAB, and a sentence in which that word is one token")


def _substituted(ids: list[int], position: int, number: int) -> Example:
    text = Text(join(ids[:position], number, ids[position + 1 :]))
    return Example({"src": text}, {"word": Answers.from_position(position, [number])})


def _whiten(features: Tensor, size: int) -> Tensor:
    if size > (most := min(len(features) - 1, features.shape[1])):
        raise InputError(f"--whitening_size {size} is above {most}, the most that these texts and this model allow")
    # The left singular vectors are the principal components, each already of the same variance.
    return torch.linalg.svd(features.double() - features.double().mean(0), full_matrices=False).U[:, :size].float()
