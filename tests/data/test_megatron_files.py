"""Megatron's .bin and .idx pairs."""

import json
import struct

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tencentpretrain.data.megatron import IndexedFile
from tests.support import COMPAT, VOCABULARY, documents, needs_shared, plain, plan_for

FOLDER = COMPAT / "megatron_indexed"
NO_CASES = {"datasets": {}, "ict_blocks": {"cases": []}}
EXPECTED = json.loads((FOLDER / "expected.json").read_text()) if COMPAT.is_dir() else NO_CASES
TOY = [
    [[VOCABULARY.index(word) for word in line.split()] for line in one.splitlines()]
    for one in documents().split("\n\n")
]


def write_pair(space, prefix, texts):
    sizes = np.array([len(item) for document in texts for item in document])
    bounds = np.cumsum([0, *map(len, texts)])
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(sizes), len(bounds))
    columns = sizes.astype("<i4"), 2 * (sizes.cumsum() - sizes), bounds
    space.write(f"{prefix}.idx", header + b"".join(column.tobytes() for column in columns))
    space.write(
        f"{prefix}.bin", np.array([id for document in texts for item in document for id in item], "<u2").tobytes()
    )


def examples(flags):
    loaders = plan_for(flags).loaders.values()
    return [[plain(one.example(at, np.random.default_rng(at))) for at in range(len(one))] for one in loaders]


@needs_shared
@pytest.mark.parametrize("name", EXPECTED["datasets"])
def test_it_reads_what_megatron_wrote(name):
    file, expected = IndexedFile(FOLDER / f"{name}.idx"), EXPECTED["datasets"][name]
    assert file.dtype.name == expected["dtype"]
    for ours, key in ((file.sizes, "sizes"), (file.pointers, "pointers"), (file.bounds, "doc_idx")):
        assert ours.tolist() == expected[key]
    assert [[item.tolist() for item in file.document(at)] for at in range(len(file.bounds) - 1)] == expected[
        "documents"
    ]


@needs_shared
@pytest.mark.parametrize("case", EXPECTED["ict_blocks"]["cases"], ids=lambda case: case["seq_length"])
def test_our_blocks_are_megatrons(space, case):
    text, titles = (EXPECTED["datasets"][f"corpus_{key}_sentence"]["documents"] for key in ("text", "title"))
    sentences = [sentence for document in text for sentence in document]
    expected = [[*titles[document], *sentences[start:stop]] for start, stop, document, _ in case["blocks"]]
    flags = f"--data_processor ict --seq-length {case['seq_length']} --vocab_path {FOLDER}/vocab.txt"
    flags += " --use-one-sent-docs" * case["use_one_sent_docs"]
    space.run(f"preprocess --corpus_path {FOLDER}/corpus.jsonl {flags}")
    named = f"{FOLDER}/corpus_int32_text_sentence.bin --titles-data-path {FOLDER}/corpus_title_sentence"
    for source in ("dataset.pt", f"{FOLDER}/corpus_text_sentence", named):
        loader = plan_for(f"--config_path ict/tiny --data-path {source} {flags}").loaders["train"]
        assert [[item.tolist() for item in loader.dataset.example(at)] for at in loader.indices] == expected


@pytest.mark.parametrize(
    ("processor", "flags"),
    [(name, "") for name in ("ict", "bert", "albert", "mlm", "lm", "t5")]
    + [(name, "--full_sentences") for name in ("mlm", "lm")],
)
def test_a_pair_gives_the_examples_of_its_text(space, processor, flags):
    space.dataset(processor, f"{flags} --seq_length 8")
    space.config_for(processor)
    write_pair(space, "toy", [TOY[0], [], *TOY[1:]])
    common = f"--config_path config.json --split 6,3,1 --seq_length 8 {flags}"
    theirs = examples(f"{common} --dataset_path toy --vocab_path vocab.txt")
    assert [bool(split) for split in theirs] == [True, True, True]
    assert theirs == examples(common)


def test_it_trains_and_resumes(space):
    space.vocabulary()
    space.config_for("ict")
    write_pair(space, "toy_text_sentence", TOY)
    write_pair(space, "toy_title_sentence", [[[5 + at % 7], [6]] if at % 3 else [] for at in range(len(TOY))])
    train = "pretrain --config_path config.json --vocab_path vocab.txt --data_path toy_text_sentence --total_steps 4"
    space.run(f"{train} --output_model_path whole --batch_size 4")
    space.run(f"{train} --output_model_path parts --batch_size 4 --stop_at_step 2")
    space.run("pretrain --output_model_path parts --resume")
    space.assert_same_weights("whole-4", "parts-4")
    # Held-out documents have their own titles, though some before them are empty or in two parts.
    valid = plan_for(f"{train.removeprefix('pretrain')} --split 58,2 --hold_out last").loaders["valid"]
    assert valid.dataset.example(valid.indices[0])[0].tolist() == [5 + 58 % 7, 6]


def test_end_marks_are_not_doubled(space):
    space.vocabulary()
    space.config_for("lm")
    write_pair(space, "toy", [[[5, 6, 3]], [[7, 3]]])
    (rows,) = examples(
        "--config_path config.json --vocab_path vocab.txt --dataset_path toy --full_sentences --seq_length 4"
    )
    assert rows == [({"src": [([5, 6, 3, 7], [1] * 4)]}, {"lm": ([0, 1, 2, 3], [6, 3, 7, 3])})]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["idx", "bin"]), st.integers(0, 10**6), st.integers(0, 255), st.booleans())
def test_damage_is_a_clear_error_or_harmless(space, suffix, place, byte, truncates):
    space.vocabulary()
    space.config_for("bert")
    write_pair(space, "toy", TOY[:3])
    data = (space.folder / f"toy.{suffix}").read_bytes()
    place %= len(data)
    space.write(f"toy.{suffix}", data[:place] + (b"" if truncates else bytes([byte]) + data[place + 1 :]))
    result = space.attempt(
        "pretrain --config_path config.json --vocab_path vocab.txt --dataset_path toy --output_model_path o --dry_run"
    )
    if truncates or result.code:  # The format has no checksums, so a changed byte may be another valid pair.
        assert result.code == 2, result.log
        assert result.log.splitlines()[-1].startswith("error: toy.")
