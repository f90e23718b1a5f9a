"""Files as people save them, damaged files and files past a limit, across the commands."""

import pickle
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tencentpretrain.config import DataConfig
from tencentpretrain.data.masking import Masker
from tencentpretrain.tokenizers import str2tokenizer
from tencentpretrain.tokenizers.base import TokenizerSpec
from tests.support import VOCABULARY, documents, long_except
from tests.task_cases import CASES, prepare

PREPROCESS = "preprocess --vocab_path vocab.txt --corpus_path corpus.txt --data_processor lm"


def as_windows_saves(path, encoding="utf-16"):
    path.write_bytes(path.read_text().rstrip("\n").replace("\n", "\r\n").encode(encoding))


@pytest.mark.parametrize("name", CASES)
def test_every_task_reads_what_windows_saved(space, name):
    tune = f"{prepare(space, name)} --epochs_num 1"
    inputs = [path for path in space.folder.rglob("*") if path.is_file() and path.suffix not in (".png", ".wav")]
    texts = [path for path in inputs if b"\0" not in path.read_bytes()]
    space.run(f"{tune} --output_model_path clean")
    for at, path in enumerate(sorted(texts)):
        as_windows_saves(path, ("utf-16", "utf-8-sig")[at % 2])
    space.run(f"{tune} --output_model_path new/folder/out")
    space.assert_same_weights("clean", "new/folder/out")


def test_tools_read_what_windows_saved(space):
    space.dataset("lm")
    space.config_for("lm")
    space.run("pretrain --config_path config.json --output_model_path out --total_steps 2")
    lines = "--load_model_path out-2 --test_path lines.txt --prediction_path result"
    for command in (
        f"generate_lm {lines} --max_new_tokens 3",
        f"extract_features {lines} --pooling mean",
        "build_vocab --corpus_path lines.txt --delimiter space --min_count 1 --output_path result",
    ):
        path = space.write("lines.txt", "red green\ncat\n")
        space.run(command)
        clean = (space.folder / "result").read_bytes()
        as_windows_saves(path)
        space.run(command)
        assert (space.folder / "result").read_bytes() == clean, command


def test_two_preprocessing_jobs_in_one_directory(space):
    space.vocabulary()
    space.write("corpus.txt", documents(2000))
    jobs = [space.start(f"{PREPROCESS} --dataset_path {name} --processes_num 2") for name in ("a.pt", "b.pt")]
    space.run(PREPROCESS)
    for job in jobs:
        output = job.communicate()[0]
        assert job.returncode == 0, output
    assert len({(space.folder / name).read_bytes() for name in ("a.pt", "b.pt", "dataset.pt")}) == 1


def test_input_past_a_limit_is_refused(space):
    space.vocabulary()
    space.write("corpus.txt", "red\n" + "x" * 70_000_000)
    assert all(part in space.error(PREPROCESS) for part in ("corpus.txt:2", "64"))
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0)
    chunks = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in (header, b"IDAT"))
    space.write("huge.png", b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    space.write("images.tsv", "label\tpath\n0\thuge.png\n")
    message = space.error("preprocess --data_processor vit --corpus_path images.tsv")
    assert all(part in message for part in ("images.tsv:2", "pixels"))


def damaged(data, rng):
    at, size = rng.randrange(len(data)), rng.choice([1, 1, 4, 30])
    patches = [rng.randbytes(size), b"\xff" * size, bytes(size), bytes([data[at] ^ 1 << rng.randrange(8)])]
    return rng.choice(
        [data[:at], data[:at] + data[at + size :], *(data[:at] + one + data[at + len(one) :] for one in patches)]
    )


@pytest.mark.parametrize("kind", long_except(["ours", "lm", "bert", "mt"], "ours", "bert"))
def test_a_damaged_dataset_is_an_error_or_trains(space, kind):
    """Only ours has checksums, so only there must the weights be those of the whole file."""
    records = {
        "lm": (([2, 5, 6, 7, 3], 3), [4]),
        "bert": (([2, 5, 4, 3, 13, 3], 2), [(2, 6)], 1, [4, 6]),
        "mt": (([2, 5, 6, 3], 4), ([2, 13, 3], 6), [4]),
    }
    space.dataset("lm")
    whole = (space.folder / "dataset.pt").read_bytes()
    space.config_for("lm" if kind == "ours" else kind, layers_num=1)
    # With a warm-up the first update's rate is 0, and the weights would not depend on the data.
    train = "pretrain --config_path config.json --total_steps 1 --warmup 0 --batch_size 3 --overwrite"
    train += " --output_model_path"
    if kind != "ours":
        whole = b"".join(pickle.dumps(records[kind], protocol) for protocol in (3, 4, 4))
        train = train.replace(
            "pretrain", "pretrain --vocab_path vocab.txt" + " --tgt_vocab_path vocab.txt" * (kind == "mt")
        )
    space.write("dataset.pt", whole)
    space.run(f"{train} whole")
    refused = 0
    for seed in range(150):
        space.write("dataset.pt", damaged(whole, random.Random(seed)))
        result = space.attempt(f"{train} out")
        if result.code:
            assert result.code == 2, result.log
            assert "dataset.pt" in result.log.splitlines()[-1]
            refused += 1
        elif kind == "ours":
            space.assert_same_weights("whole-1", "out-1")
    assert refused > 120  # Little of either format can change unnoticed.


@pytest.mark.parametrize("opcodes", [b"]r\x00\x00\x00\x04.", b"\x8e" + struct.pack("<Q", 2**30), b"X\x00\x00\x00\x40"])
def test_a_pickle_cannot_ask_for_much_memory(space, opcodes):
    space.write("dataset.pt", b"\x80\x04" + opcodes)
    space.error("info dataset.pt")  # Imports are not to count.
    tracemalloc.start()
    try:
        assert "record 1 is damaged" in space.error("info dataset.pt")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@given(
    st.lists(st.sampled_from([2, 3, *range(5, 21)]), min_size=1, max_size=60),
    st.sampled_from([{}, {"span_masking": True}, {"whole_word_masking": True}]),
    st.floats(0.05, 0.9),
    st.integers(0, 2**32),
)
def test_masking_keeps_its_budget_spares_special_tokens_and_can_be_undone(ids, units, share, seed):
    tokenizer, ids = str2tokenizer["bert"](TokenizerSpec("bert", VOCABULARY), "toy"), np.array(ids)
    corrupted, answers = Masker(DataConfig(mask_prob=share, **units), tokenizer)(ids, np.random.default_rng(seed))
    budget = min(max(1, round(share * len(ids))), np.count_nonzero(ids > 3))
    assert len({*answers.positions}) == len(answers.positions) <= budget
    if "span_masking" not in units:  # A span may be too long for what is left; each word here is one token.
        assert len(answers.positions) == budget
    assert not {0, 2, 3} & {*answers.values, *corrupted[answers.positions]}
    corrupted[answers.positions] = answers.values
    assert corrupted.tolist() == ids.tolist()
