"""For each task: a small set that it can fit, and its metric worked out afresh from the inference script's file."""

import csv
import json
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests import media
from tests.support import TOPICS, sentence

ROWS = 48
TEXTS = [sentence(random.Random(row), row % 2) for row in range(ROWS)]
BERT = "--config_path config.json --vocab_path vocab.txt"
FILES = "--train_path data --dev_path data"


@dataclass
class Case:
    write: Callable  # Writes the file `data`.
    rescore: Callable | None = None  # From the text of the prediction file.
    flags: str = f"{BERT} {FILES}"
    infer: str = ""  # The command, if it has another name, and its flags.
    config: tuple = ("bert/tiny", {})
    least: float = 1.0


def tsv(header, rows):
    return lambda space, name="data": space.write(
        name, "".join("\t".join(map(str, row)) + "\n" for row in [header.split(), *rows])
    )


def column(text, at=0):
    return [row[at] for row in csv.reader(text.splitlines()[1:], delimiter="\t")]


def share_equal(gold):
    return lambda text: np.mean([one == str(other) for one, other in zip(column(text), gold, strict=True)])


def _colours_and_animals(space):
    """Each colour matches one animal, which only the training pairs tell."""
    colours, animals = TOPICS
    tsv("text_a text_b", [(colours[row % 8], animals[row % 8]) for row in range(ROWS)])(space, "pairs")
    tsv("label text_a text_b", [(1 - row // 8, colours[row % 8], animals[(row + row // 8) % 8]) for row in range(16)])(
        space
    )


KINDS = [row % 2 for row in range(ROWS)]
CLASSES = tsv("label text_a", list(zip(KINDS, TEXTS, strict=True)))
PAIRS = [(row % 2, TEXTS[row // 4], TEXTS[row]) for row in range(ROWS)]
SETS = [["", "0,2"][kind] for kind in KINDS]
SCORES = [TOPICS[kind].index(text.split()[0]) / 4 + 2 * kind for kind, text in zip(KINDS, TEXTS, strict=True)]
WORDS = [f"{TEXTS[row].split()[0]} {TEXTS[row]} {TEXTS[row - 1]}".split() for row in range(0, ROWS, 2)]
COLOURS = set(TOPICS[0])
TAGS = [
    [
        ("I-C" if before in COLOURS else "B-C") if word in COLOURS else "O"
        for before, word in zip(["", *words], words, strict=False)
    ]
    for words in WORDS
]
# The answer is the one animal among the colours, which is often beyond the first window.
PASSAGES = [" ".join([*(TOPICS[0] * 4)[: row % 30], TOPICS[1][row % 8].upper(), "red", "green"]) for row in range(ROWS)]
ANSWERS = {str(row): TOPICS[1][row % 8].upper() for row in range(ROWS)}
SQUAD = {
    "data": [
        {
            "paragraphs": [
                {
                    "context": text,
                    "qas": [
                        {
                            "id": name,
                            "question": "cat .",
                            "answers": [{"text": answer, "answer_start": text.index(answer)}],
                        }
                    ],
                }
                for text, (name, answer) in zip(PASSAGES, ANSWERS.items(), strict=True)
            ]
        }
    ]
}


def choices(row, count):
    """The right one is the colour."""
    return [TOPICS[at != row % count][(row + at) % 8] for at in range(count)]


C3 = [
    [
        [TEXTS[row]],
        [{"question": ".", "choice": (own := choices(row, 2 + row % 4)), "answer": own[row % len(own)], "id": row}],
    ]
    for row in range(ROWS)
]
BLANKS = {f"#idiom{row:06}#": row % 3 for row in range(ROWS)}


def write_chid(space):
    lines = (
        {"candidates": choices(row, 3), "content": [f"{TEXTS[row]} {blank} ."]} for row, blank in enumerate(BLANKS)
    )
    space.write("data", "\n".join(map(json.dumps, lines)))
    space.write("answers.json", json.dumps(BLANKS))


def write_tasks(space):
    for split in ("train", "dev"):
        CLASSES(space, f"one/{split}.tsv")
        tsv("label text_a", [("ab"[kind], text) for kind, text in zip(KINDS, TEXTS, strict=True)])(
            space, f"two/{split}.tsv"
        )
    CLASSES(space)


def write_prompt(space):
    space.write(
        "prompts.json", json.dumps({"p": {"template": "[TEXT_A] [ANS] .", "answer_words": {"0": "owl", "1": "pink"}}})
    )
    CLASSES(space)


def spearman(text):
    from scipy.stats import spearmanr

    return spearmanr(list(map(float, column(text))), SCORES)[0]


def entity_f1(text):
    from seqeval.metrics import f1_score

    return f1_score(TAGS, [row.split() for row in column(text)])


def mrr(text):
    rows = zip(column(text, 1), PAIRS, strict=True)
    ranked = [(-float(logits.split()[1]), label) for logits, (label, *_) in rows]
    return np.mean([1 / (1 + [label for _, label in sorted(ranked[at : at + 4])].index(1)) for at in range(0, ROWS, 4)])


def word_errors(text):
    import jiwer

    return jiwer.wer([media.WORDS[row % 2] for row in range(24)], text.splitlines())


PHRASES = [["red", "cat dog"][kind] for kind in KINDS]
CASES = {
    "classifier": Case(CLASSES, share_equal(KINDS)),
    "classifier_mt": Case(
        write_tasks, share_equal([["0|a", "1|b"][kind] for kind in KINDS]), f"{BERT} --dataset_path_list one two"
    ),
    "classifier_multi_label": Case(tsv("label text_a", list(zip(SETS, TEXTS, strict=True))), share_equal(SETS)),
    "classifier_siamese": Case(tsv("label text_a text_b", PAIRS), share_equal(KINDS)),
    "classifier_prompt": Case(
        write_prompt, share_equal(KINDS), f"{BERT} {FILES} --prompt_path prompts.json --prompt_id p"
    ),
    "regression": Case(
        tsv("label text_a", [(str(score).replace(".", ","), text) for score, text in zip(SCORES, TEXTS, strict=True)]),
        spearman,
        least=0.9,
    ),
    "dbqa": Case(
        tsv("qid label text_a text_b", [(row // 4, *pair) for row, pair in enumerate(PAIRS)]),
        mrr,
        infer="classifier --output_logits",
    ),
    "simcse": Case(_colours_and_animals, flags=f"{BERT} --train_path pairs --dev_path data --dropout 0", least=0.8),
    "ner": Case(
        tsv("text_a label", [(" ".join(words), " ".join(tags)) for words, tags in zip(WORDS, TAGS, strict=True)]),
        entity_f1,
        least=0.9,
    ),
    "cmrc": Case(
        lambda space: space.write("data", json.dumps(SQUAD)),
        lambda text: np.mean([answer == ANSWERS[name] for name, answer in json.loads(text).items()]),
    ),
    "c3": Case(
        lambda space: space.write("data", json.dumps(C3)),
        lambda text: np.mean(
            [one["label"] == one["id"] % (2 + one["id"] % 4) for one in map(json.loads, text.splitlines())]
        ),
    ),
    "chid": Case(
        write_chid,
        lambda text: np.mean([pick == BLANKS[blank] for blank, pick in json.loads(text).items()]),
        f"{BERT} {FILES} --train_answer_path answers.json --dev_answer_path answers.json",
    ),
    "text2text": Case(
        tsv("label text_a", list(zip(PHRASES, TEXTS, strict=True))),
        share_equal(PHRASES),
        f"{BERT} {FILES} --tgt_seq_length 4",
        config=("bart/tiny", {}),
    ),
    "image_classifier": Case(
        lambda space: space.write("data", media.table(space, ["label", "path"], count=24)),
        share_equal(KINDS[:24]),
        f"--config_path config.json {FILES}",
        config=("vit/tiny", {"img_dim": 8}),
    ),
    "speech2text": Case(
        lambda space: space.write("data", media.table(space, ["text", "wav_path"], sounds=True, count=24)),
        word_errors,
        f"{BERT} {FILES} --tgt_seq_length 3",
        infer="speech2text --beam_width 1",
        config=("s2t/tiny", {"conv_channels": [32, 64]}),
        least=0,
    ),
}
# These have no inference script of this kind; the tests of retrieval and of media cover them.
ELSEWHERE = {"retriever", "zero_shot", "image_tokenizer", "chat", "dpo"}


def prepare(space, name):
    """Writes the task's files, and returns the command that trains it."""
    case = CASES[name]
    space.vocabulary()
    space.config(case.config[0], **case.config[1])
    case.write(space)
    return f"finetune {name} {case.flags} --seq_length 24 --batch_size 8 --learning_rate 1e-3"
