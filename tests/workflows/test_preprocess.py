"""preprocess.py: a corpus as people save it gives the same dataset as a clean one."""

import bz2
import gzip
import json
import lzma
import pickle
import re
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tencentpretrain.data.store import Dataset, DatasetWriter
from tencentpretrain.files.text import TextFile
from tencentpretrain.trainer import str2dataset
from tests.support import DATA, VOCABULARY, documents, needs_shared

PREPROCESS = "preprocess --vocab_path vocab.txt --seq_length 32"
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "blank lines at both ends": lambda text: f"\n \n{text}\n\n\n".encode(),
}
COMPRESSED = {
    module.__name__: lambda text, module=module: module.compress(text.encode()) for module in (gzip, bz2, lzma)
}


@pytest.fixture
def space(space):
    space.vocabulary()
    return space


def dataset_bytes(space, content, flags="", name="corpus.txt"):
    space.write(name, content)
    space.run(f"{PREPROCESS} --corpus_path {name} {flags}")
    return (space.folder / "dataset.pt").read_bytes()


@pytest.mark.parametrize("processor", str2dataset)
def test_f11_any_way_of_saving_and_any_number_of_processes(space, processor):
    space.dataset(processor)
    text, flags = (space.folder / "corpus.txt").read_text(), f"--data_processor {processor} --tgt_vocab_path vocab.txt"
    clean = dataset_bytes(space, text, flags)
    for name, save in (SAVED_AS | COMPRESSED).items():
        assert dataset_bytes(space, save(text), flags) == clean, name
    assert dataset_bytes(space, text, f"{flags} --processes_num 3") == clean


@pytest.mark.parametrize("lines", [3, 30_000])
def test_f11_every_line_exactly_once(space, lines):
    numbers = [[5 + line // 16**place % 16 for place in range(4)] for line in range(lines)]
    text = "\n".join(" ".join(VOCABULARY[number] for number in line) for line in numbers)
    dataset_bytes(space, text, "--data_processor lm --processes_num 8")
    dataset = Dataset(space.folder / "dataset.pt")
    assert dataset.tokens.read(0, len(dataset.tokens)).tolist() == [id for line in numbers for id in (2, *line, 3)]


@pytest.mark.parametrize("processor", ["bert", "gsg"])
def test_several_files_a_folder_and_json_lines(space, processor):
    flags, parts = f"--data_processor {processor}", documents(12).split("\n\n")
    clean = dataset_bytes(space, documents(12), flags)
    names = [space.write(f"parts/{number}.txt", part) for number, part in enumerate(parts)]
    for corpus in ("parts", " ".join(map(str, names))):
        space.run(f"{PREPROCESS} {flags} --corpus_path {corpus}")
        assert (space.folder / "dataset.pt").read_bytes() == clean
    assert dataset_bytes(space, "\n".join(json.dumps({"id": 1, "text": part}) for part in parts), flags) == clean


@pytest.mark.parametrize("name", [name for name in SAVED_AS if "blank" not in name])
def test_a_vocabulary_saved_another_way(space, name):
    clean = dataset_bytes(space, documents())
    space.write("vocab.txt", SAVED_AS[name]("\n".join(VOCABULARY) + "\n"))
    assert dataset_bytes(space, documents()) == clean


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gb18030", "今天的天气很好，我们一起去公园散步。\n这本书写得非常精彩，值得再读一遍。\n"),
        ("big5", "今天的天氣很好，我們一起去公園散步。\n這本書寫得非常精彩，值得再讀一遍。\n"),
        ("cp1252", "Le garçon a dit: “c’est déjà l’été”.\nIl coûte 5 € à la fenêtre.\n"),
    ],
)
def test_older_encodings_are_detected_and_named(space, encoding, text):
    space.write("vocab.txt", "\n".join(VOCABULARY[:5] + sorted(set(text) - set(" \n"))))
    flags = "--data_processor lm --tokenizer char"
    clean = dataset_bytes(space, text, flags)
    assert dataset_bytes(space, text.encode(encoding), flags) == clean
    log = space.run(f"{PREPROCESS} --corpus_path corpus.txt {flags}").log
    assert re.search(f"WARNING.*reading as {encoding.replace('big5', 'cp950')}.*--encoding", log)


def test_another_encoding_is_warned_of_until_it_is_named(space):
    text, flags = "Сегодня хорошая погода, и мы идём гулять в парк.\n", "--data_processor lm --tokenizer char"
    space.write("vocab.txt", "\n".join(VOCABULARY[:5] + sorted(set(text) - set(" \n"))))
    clean = dataset_bytes(space, text, flags)
    assert dataset_bytes(space, text.encode("cp1251"), f"{flags} --encoding cp1251") == clean
    command = f"{PREPROCESS} --corpus_path corpus.txt {flags}"
    assert re.search("WARNING.*reading as cp1252.*--encoding", space.run(command).log)
    assert "--encoding" not in space.run(f"{command} --encoding cp1251").log
    assert "no such encoding" in space.error(f"{command} --encoding hex")


@needs_shared
@pytest.mark.parametrize(
    ("file", "encoding"),
    [
        ("zh_corpus/CLUECorpusSmall_bert_sampled.txt", "gb18030"),
        ("book_review/dev.tsv", "gb18030"),
        ("zh_corpus/news-commentary-v13-en-zh_sampled.txt", "gb18030"),
        ("multi30k/val.tsv", "cp1252"),
        ("wikitext/valid.txt", "cp1252"),
    ],
)
@pytest.mark.parametrize("lines", [30, 3000])
def test_real_text_in_older_encodings(space, file, encoding, lines):
    saved = "\n".join((DATA / file).read_text().split("\n")[:lines]).strip().encode(encoding, "ignore")
    assert TextFile(space.write("corpus.txt", saved)).text() == saved.decode(encoding)


def test_a_header_is_not_taken_for_a_labelled_text(space):
    clean = dataset_bytes(space, "0\tred\n1\tcat\n", "--data_processor cls")
    assert dataset_bytes(space, "Text\tLabel\nred\t0\ncat\t1\n", "--data_processor cls") == clean


def test_one_very_long_line(space):
    dataset_bytes(space, "red green " * 300_000, "--data_processor mlm")
    assert len(Dataset(space.folder / "dataset.pt").tokens) == 600_002


def test_the_summary_accounts_for_every_row(space):
    space.write("pairs.tsv", "red\tcat\nred only\n" + "red " * 40 + "\tzebra\n")
    log = space.run(f"{PREPROCESS} --corpus_path pairs.tsv --data_processor mt --tgt_vocab_path vocab.txt").log
    assert "pairs.tsv:2: 1 columns" in log
    assert "3 rows read, 2 kept, 1 truncated, 1 dropped; 2.33% unknown tokens" in log


@pytest.mark.parametrize(
    ("content", "flags", "causes"),
    [
        ("", "", ["corpus.txt", "blank line between documents"]),
        ("red\ngreen\n", "", ["corpus.txt", "blank line between documents"]),
        ("red\n", "--data_processor cls", ["label TAB text"]),
        ('{"text": "red"}\n{"text": \n', "--data_processor lm", ["corpus.txt:2", "JSON"]),
        ('{"text": "red"}\n{"body": "red"}\n', "--data_processor lm", ["corpus.txt:2", "text"]),
        ('{"text": "red"}\n' + "[" * 100_000, "--data_processor lm", ["corpus.txt:2", "nested"]),
        ('{"text": "red\n{"text": "cat"}\n', "--data_processor lm", ["corpus.txt:1", "JSON"]),
        ('{"text": ' + "[" * 100_000, "--data_processor lm", ["corpus.txt:1", "nested"]),
        ("红色\n".encode() * 9 + b"\xff\n", "--data_processor lm --encoding utf-8", ["corpus.txt:10", "utf-8"]),
        (gzip.compress(documents().encode())[:-30], "", ["corpus.txt", "cannot be read"]),
        (bytes(range(256)) + bytes(300), "", ["corpus.txt", "not a text file"]),
        (documents(), "--vocab_path models/google_zh_vocab.txt", ["own copy", "hf:NAME", "build_vocab.py"]),
        ('{"instruction": "red", "response": "cat"}', "--data_processor llm_sft", ["corpus.txt", "'output'"]),
        ('{"body": "red"}', "--data_processor llm_pretrain", ["corpus.txt:1", "'text'"]),
        (documents(), "--dataset_path corpus.txt", ["also an input"]),
    ],
    ids=range(15),
)
def test_bad_input_is_named_and_spares_the_old_dataset(space, content, flags, causes):
    space.write("dataset.pt", "old")
    space.write("corpus.txt", content)
    message = space.error(f"{PREPROCESS} --corpus_path corpus.txt {flags}")
    assert all(cause in message for cause in causes), message
    assert (space.folder / "dataset.pt").read_text() == "old"
    assert len(list(space.folder.iterdir())) == 3


def test_f20_a_missing_special_token_is_named_or_mapped(space):
    clean = Dataset(space.dataset("mlm")).tokens.read(0, 100).tolist()
    space.write("vocab.txt", "\n".join(VOCABULARY).replace("[MASK]", "<hole>"))
    command = f"{PREPROCESS} --corpus_path corpus.txt --data_processor mlm --dataset_path new.pt"
    assert "[MASK]" in space.error(command)
    space.write("map.json", '{"mask_token": "<hole>"}')
    space.run(f"{command} --special_tokens_map map.json")
    assert Dataset(space.folder / "new.pt").tokens.read(0, 100).tolist() == clean


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:-9], "truncated"),
        (lambda data: data[:40] + b"x" + data[41:], "damaged"),
        (lambda data: data[:-1500] + b"\x06\x06\x06" + data[-1497:], "checksum"),
        (lambda data: data[:8] + struct.pack("<I", 99) + data[12:], "version 99"),
        (lambda data: pickle.dumps(Trap()), "no code"),
        (lambda data: pickle.dumps({"a": 1}), "record 1"),
    ],
    ids=range(7),
)
def test_f12_a_damaged_or_foreign_dataset_is_refused(space, damage, cause):
    space.write("dataset.pt", damage(space.dataset("bert").read_bytes()))
    message = space.error("pretrain --config_path bert/tiny --output_model_path out")
    assert "dataset.pt" in message
    assert cause in message
    assert not (space.folder / "sprung").exists()


@given(st.lists(st.lists(st.lists(st.integers(0, 2**20), max_size=5), min_size=1, max_size=3), min_size=1, max_size=6))
def test_the_store_returns_what_was_written(tmp_path_factory, examples):
    path = tmp_path_factory.mktemp("store") / "dataset"
    with DatasetWriter(path.parent) as writer, path.open("wb") as file:
        for example in examples:
            writer.add_example(example)
        writer.write(file, writer.new_column([0, len(examples)]), {})
    dataset = Dataset(path)
    assert [[item.tolist() for item in dataset.example(index)] for index in dataset.examples_of(range(1))] == examples
