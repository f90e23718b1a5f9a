"""preprocess --deduplicate gives the dataset of the corpus without its repeats."""

import json
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tencentpretrain.data.documents import HashedDocuments
from tencentpretrain.data.store import Dataset, DatasetWriter
from tencentpretrain.objectives.base import Line
from tests.support import documents, table

PREPROCESS = "preprocess --vocab_path vocab.txt --seq_length 16"
ARTICLES = documents(12).strip().split("\n\n")  # Some of their lines recur in others.
LINES = list(dict.fromkeys(filter(None, documents(12).split("\n"))))


def made_from(space, text, flags):
    space.vocabulary()
    space.write("corpus.txt", text)
    log = space.run(f"{PREPROCESS} --corpus_path corpus.txt {flags}").log
    return (space.folder / "dataset.pt").read_bytes(), log


@pytest.mark.parametrize(
    ("processor", "units", "separator"),
    [
        ("bert", ARTICLES, "\n\n"),
        ("lm", ARTICLES, "\n\n"),
        ("lm --full_sentences --processes_num 2", LINES, "\n"),
        ("mlm", [json.dumps({"text": article}) for article in ARTICLES], "\n"),
        ("cls", list(dict.fromkeys(table().splitlines()[1:])), "\n"),
    ],
    ids=["documents", "documents of lines", "lines", "records", "table"],
)
def test_only_the_first_of_each_stays(space, processor, units, separator):
    repeated = random.Random(0).choices(units, k=40)
    firsts, flags = list(dict.fromkeys(repeated)), f"--data_processor {processor}"
    clean, _ = made_from(space, separator.join(firsts), flags)
    made, log = made_from(space, separator.join(repeated), f"{flags} --deduplicate")
    assert made == clean
    assert f"WARNING] corpus.txt: {40 - len(firsts)} of 40 documents were dropped as duplicates" in log


def test_repeats_are_found_across_files_and_by_text_not_by_tokens(space):
    space.vocabulary()
    space.write("parts/1.jsonl", '{"id": 1, "text": "zebra"}\n{"id": 2, "text": "yak"}\n')
    space.write("parts/2.txt", "yak\r\nYak\r\n")
    log = space.run(f"{PREPROCESS} --corpus_path parts --data_processor lm --deduplicate").log
    assert "1 of 4 documents" in log
    assert Dataset(space.folder / "dataset.pt").documents_num == 3


def test_an_empty_corpus_and_one_that_is_left_with_one_document_are_refused(space):
    space.vocabulary()
    for text, cause in (("", "no example"), ("red\ncat\n\nred\ncat\n", "one single document")):
        space.write("corpus.txt", text)
        assert cause in space.error(f"{PREPROCESS} --corpus_path corpus.txt --deduplicate")


def filled(writer, contents):
    marked = HashedDocuments(writer)
    for examples in contents:
        list(marked.watch([Line({"text": str(examples)}, {})]))
        for example in examples:
            writer.add_example(example)
        marked.end()
    return marked


def stored(folder, contents):
    with DatasetWriter(folder) as writer, (folder / "dataset").open("wb") as file:
        marked = filled(writer, contents)
        marked.drop_repeats()
        writer.write(file, marked.offsets, {})
    return (folder / "dataset").read_bytes()


ITEMS = st.sampled_from([[], [1], [300, 2]])


@given(st.lists(st.lists(st.lists(ITEMS, min_size=1, max_size=2), max_size=2), max_size=12))
def test_any_documents_are_stored_as_without_their_repeats(tmp_path_factory, contents):
    folder, firsts = (
        tmp_path_factory.mktemp("store"),
        [one for at, one in enumerate(contents) if one not in contents[:at]],
    )
    assert stored(folder, contents) == stored(folder, firsts)


def test_documents_longer_than_a_block_are_moved_whole(tmp_path):
    short, long, other = [[[7]]], [[list(range(150_000))]], [[[number]] for number in range(70_000)]
    assert stored(tmp_path, [short, short, long, short, other, long]) == stored(tmp_path, [short, long, other])


def test_comparing_takes_under_32_bytes_per_document(tmp_path):
    count = 50_000
    with DatasetWriter(tmp_path) as writer:
        marked = filled(writer, ([[[number]]] for number in range(count)))
        tracemalloc.start()
        try:
            assert marked.drop_repeats().all()
            assert tracemalloc.get_traced_memory()[1] < 32 * count
        finally:
            tracemalloc.stop()
