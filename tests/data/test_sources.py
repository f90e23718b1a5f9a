"""The same rows give the same result from any file and from memory, and a bad source is named."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import random
import zipfile

import lz4.frame
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tencentpretrain
from tencentpretrain.api.frames import split_off_rows
from tencentpretrain.data.table import read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files import json_list
from tencentpretrain.files import text as text_files
from tencentpretrain.files.compression import zstd
from tencentpretrain.objectives import str2objective
from tencentpretrain.tasks import str2task
from tencentpretrain.workflows import preflight
from tests.support import documents, table, takes_long

pyarrow, parquet, pandas, polars, datasets, xlsxwriter = map(
    pytest.importorskip, ("pyarrow", "pyarrow.parquet", "pandas", "polars", "datasets", "xlsxwriter")
)

TEXTS = documents(8).strip().split("\n\n")
CORPUS = [{"id": number, "content": text} for number, text in enumerate(TEXTS)]
TICKETS = [
    {"Ticket": number, "Category": int(line[0]), "Text": line[2:].replace(" .", ', "." ')}
    for number, line in enumerate(table(12).splitlines()[1:])
]
PREPROCESS = "preprocess --vocab_path vocab.txt --data_processor"
TUNE = {"config_path": "config.json", "vocab_path": "vocab.txt", "epochs_num": 1}


@pytest.fixture
def space(space):
    space.vocabulary()
    space.config(layers_num=1)
    return space


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue().encode()


def as_parquet(rows, **options):
    parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), **{"row_group_size": 3} | options)
    return file.getvalue()


def as_arrow(rows, writer=pyarrow.ipc.new_file):
    whole, file = pyarrow.Table.from_pylist(rows), io.BytesIO()
    with writer(file, whole.schema) as own:
        own.write_table(whole, max_chunksize=3)
    return file.getvalue()


def as_workbook(rows):
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        book.add_worksheet("empty")
        sheet = book.add_worksheet()
        sheet.write(0, 1, "Exported on Monday")
        for number, row in enumerate([list(rows[0]), *(row.values() for row in rows)], 2):
            sheet.write_row(number, 1, row)
    return file.getvalue()


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("rows.csv", content)
    return file.getvalue()


def in_two_frames(compress):
    return lambda rows: compress(json_lines(rows[:3])) + compress(json_lines(rows[3:]))


FILES = {
    "jsonl.zst": in_two_frames(zstd.compress),
    "jsonl.gz": in_two_frames(gzip.compress),
    "jsonl.bz2": in_two_frames(bz2.compress),
    "jsonl.xz": in_two_frames(lzma.compress),
    "jsonl.lz4": in_two_frames(lz4.frame.compress),
    "json": lambda rows: json.dumps(rows, indent=1).encode(),
    "csv": as_csv,
    "csv.zip": lambda rows: zipped(as_csv(rows)),
    "parquet": as_parquet,
    "feather": as_arrow,
    "arrow": lambda rows: as_arrow(rows, pyarrow.ipc.new_stream),
    "xlsx": as_workbook,
}
FRAMES = [
    list,
    lambda rows: pandas.DataFrame(rows, index=range(len(rows), 0, -1)),
    polars.DataFrame,
    pyarrow.Table.from_pylist,
    lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows) - 1, -1, -1)).with_format("numpy"),
    lambda rows: datasets.IterableDataset.from_generator(lambda: iter(rows)),
]


def dataset_of(space, corpus, processor="bert", **flags):
    tencentpretrain.preprocess(corpus_path=corpus, vocab_path="vocab.txt", data_processor=processor, **flags)
    return (space.folder / "dataset.pt").read_bytes()


@pytest.mark.parametrize("processor", ["bert", "llm_pretrain"])
def test_one_corpus_gives_the_same_examples_from_anywhere(space, processor):
    clean = dataset_of(space, space.write("clean.jsonl", json_lines({"text": text} for text in TEXTS)), processor)
    for suffix, write in FILES.items():
        for name in (f"corpus.{suffix}", "nameless"):
            assert dataset_of(space, [space.write(name, write(CORPUS)).name], processor) == clean, suffix
    for rows in (*(frame(CORPUS) for frame in FRAMES), TEXTS, space.write("texts.json", json.dumps(TEXTS))):
        assert dataset_of(space, rows, processor) == clean, type(rows)
    assert dataset_of(space, FRAMES[-1](CORPUS), processor, processes_num=2) == clean


def test_one_table_trains_the_same_weights_and_predicts_alike_from_anywhere(space):
    ours = [{"label": row["Category"], "text_a": row["Text"]} for row in TICKETS]
    tencentpretrain.finetune(**TUNE, train_path=space.write("clean", json_lines(ours)), output_model_path="first")
    files = [space.write(f"train.{suffix}", FILES[suffix](TICKETS)) for suffix in ("csv", "xlsx", "parquet")]
    for source in (*files, FRAMES[1](TICKETS), FRAMES[4](TICKETS)):
        tencentpretrain.finetune(**TUNE, train_path=source, output_model_path="other", overwrite=True)
        space.assert_same_weights("first", "other")
    tencentpretrain.finetune("regression", **TUNE, train_path=TICKETS, output_model_path="scorer")
    model, texts = tencentpretrain.load("scorer"), [row["Text"] for row in TICKETS]
    scores, vectors = model.predict(texts), model.embed(texts)
    assert len(set(scores)) > 2
    for frame in FRAMES:
        assert model.predict(frame(TICKETS)) == scores
        assert model.embed(frame(TICKETS)).equal(vectors)
    with pytest.raises(InputError, match=r"input 1.*null"):
        model.predict(pandas.DataFrame({"text": ["red", None]}))
    with pytest.raises(InputError, match="give train_path again"):
        tencentpretrain.finetune("regression", output_model_path="scorer", resume=True, epochs_num=2)


def test_rows_in_memory_pickle_for_spawned_ranks():
    for frame in FRAMES:
        (rows,) = pickle.loads(pickle.dumps(split_off_rows({"train_path": frame(TICKETS)})[1])).values()
        assert [row for _, row in rows.read()] == TICKETS


@takes_long
def test_two_ranks_train_on_a_stream_as_one_does_on_a_list(space):
    flags = TUNE | {"dropout": 0, "dev_fraction": 0.3}
    tencentpretrain.finetune(**flags, train_path=TICKETS, output_model_path="one", batch_size=4)
    ranks = {"world_size": 2, "gpu_ranks": [0, 1], "backend": "gloo", "batch_size": 2}
    tencentpretrain.finetune(**flags, train_path=FRAMES[-1](TICKETS), output_model_path="two", **ranks)
    space.assert_same_weights("one", "two", atol=1e-5)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"text": TEXTS}, "type dict"),
        (iter(TEXTS), "type list_iterator"),
        (7, "type int"),
        ([], "empty"),
        ([{"text": "red"}, 7], "<corpus_path>:2: expected an object"),
        (["corpus.txt", "my other corpus.txt"], "corpus.txt: no such file"),
        (["ACGT", "TTGA"], "ACGT: no such file; if these are texts"),
        (pandas.DataFrame({"text": ["red", float("nan")]}), "<corpus_path>:2: the key 'text' holds null"),
        (pandas.DataFrame({"body": ["red"], 3: [1]}), "it has: body, 3; name yours with --text_column"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(CORPUS)), "splits train"),
    ],
    ids=range(10),
)
def test_anything_else_is_an_input_error(space, given, cause):
    with pytest.raises(InputError, match=cause):
        dataset_of(space, given, "lm")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("c.parquet", as_parquet(CORPUS)[:-20], "c.parquet:1: cannot be read as Parquet"),
        ("c.parquet", b"version https://git-lfs.github.com/spec/v1\n", "cannot be read as Parquet"),
        ("c.arrow", FILES["arrow"](CORPUS)[:-60], "c.arrow:7: cannot be read as Arrow"),
        ("c.xlsx", as_workbook(CORPUS)[:-60], "c.xlsx: cannot be read as a workbook"),
        ("c.zst", FILES["jsonl.zst"](CORPUS)[:-9], "c.zst: cannot be read"),
        ("c.lz4", FILES["jsonl.lz4"](CORPUS)[:-9], "c.lz4: cannot be read"),
        ("c.parquet", as_parquet([*CORPUS[:4], {"content": None}]), "c.parquet:5: the key 'content' holds null"),
        ("c.parquet", as_parquet([{"text": ["red"]}]), "c.parquet:1: the key 'text' holds a list"),
        ("c.json", '[{"text": "red"},\n{"text": NaN}]', "c.json:2: item 2: the key 'text' holds null"),
        ("c.json", '[{"text": "red"},\n\n{"text": red}]', "c.json:3: not valid JSON"),
        ("c.json", '[{"text": "red"}', "found the end of the file"),
        ("c.json", '[{"text": "red"}]\n[]', "c.json:2: not valid JSON: more follows"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named_with_its_row(space, name, content, cause):
    space.write(name, content)
    assert cause in space.error(f"{PREPROCESS} lm --corpus_path {name}")


@pytest.mark.parametrize("suffix", ["parquet", "feather", "arrow", "xlsx", "csv.zip", "jsonl.zst", "json"])
def test_a_damaged_file_is_read_or_refused(space, suffix):
    whole, refused = FILES[suffix](CORPUS), 0
    for seed in range(40):
        rng, content = random.Random(seed), bytearray(whole)
        content[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        path = space.write(f"c.{suffix}", bytes(content[: rng.randrange(len(whole))] if seed % 4 == 0 else content))
        try:
            list(read_table(str(path), ["text"], [], Tally()))
        except InputError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 5


@pytest.mark.parametrize(("opening", "flag"), [(b"", ""), (b'["', ""), (b"", "--file_as_document")])
def test_a_bomb_is_refused_at_the_line_limit(space, opening, flag):
    space.write("bomb.zst", zstd.compress(opening) + zstd.compress(b"a" * 2**24) * 10_000)  # It holds 168 GB.
    assert "over the limit of 64,000,000" in space.error(f"{PREPROCESS} lm --corpus_path bomb.zst {flag}")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\\n],红🙂', max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a}", max_size=2), inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=40)
@given(items=st.lists(JSON, max_size=6), block=st.integers(1, 40), indent=st.sampled_from([None, 1]))
def test_a_json_list_streams_whatever_its_blocks_cut(tmp_path_factory, items, block, indent):
    path = tmp_path_factory.mktemp("list") / "list.json"
    path.write_text(json.dumps(items, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        for module in (text_files, json_list):
            patch.setattr(module, "BLOCK_CHARACTERS", block)
        assert [json.loads(text) for _, text in json_list.list_items(text_files.TextFile(path))] == items


def test_instructions_come_as_a_json_list_or_under_other_names(space):
    rows = [{"instruction": "red", "input": "green" * (number % 2), "output": "cat dog"} for number in range(3)]
    clean = dataset_of(space, space.write("clean.jsonl", json_lines(rows)), "llm_sft")
    assert dataset_of(space, space.write("data.json", json.dumps(rows, indent=2)), "llm_sft") == clean
    theirs = space.write("data.csv", as_csv([dict(zip("qca", row.values(), strict=True)) for row in rows]))
    assert dataset_of(space, theirs, "llm_sft", text_column="q", text_b_column="c", label_column="a") == clean


def test_a_downloaded_folder_is_read_without_its_cards(space):
    clean = dataset_of(space, TEXTS)
    space.write("set/data/part-2.parquet", as_parquet(CORPUS[:3]))
    space.write("set/data/part-10.parquet", as_parquet(CORPUS[3:5]))
    space.write("set/license_plates.txt", "\n\n".join(TEXTS[5:]))
    others = ("README.md", "LICENSE", "LICENSE-MIT.txt", "dataset_infos.json", ".gitattributes", ".cache")
    for name in (*others[:-1], ".cache/lock"):
        space.write(f"set/{name}", "red\ngreen\n")
    log = space.run(f"{PREPROCESS} bert --corpus_path set").log
    assert all(name in next(line for line in log.splitlines() if "skipped" in line) for name in others)
    assert (space.folder / "dataset.pt").read_bytes() == clean
    datasets.Dataset.from_list(CORPUS).save_to_disk(space.folder / "saved")
    assert dataset_of(space, "saved") == clean


@pytest.mark.parametrize("text", ['["red", "cat"] is a list\ndog\n', '{\n "red": 1\n}\ndog\n'], ids=["list", "object"])
def test_a_text_may_open_with_a_piece_of_json(space, text):
    clean = dataset_of(space, [{"text": line} for line in text.splitlines()], "lm")
    space.write("notes.txt", text)
    assert "read as plain text" in space.run(f"{PREPROCESS} lm --corpus_path notes.txt").log
    assert (space.folder / "dataset.pt").read_bytes() == clean


def test_a_table_comes_in_shards(space):
    tencentpretrain.finetune(**TUNE, train_path=TICKETS, output_model_path="first")
    space.write("set [1]/README.md", "red\n")
    space.write("set [1]/data/train-2.parquet", as_parquet(TICKETS[:5]))
    space.write("set [1]/data/train-10.csv", as_csv(TICKETS[5:]))
    tencentpretrain.finetune(**TUNE, train_path="set [1]", output_model_path="folder")
    space.assert_same_weights("first", "folder")
    predict = "infer classifier --load_model_path folder --keep_columns Ticket"
    space.run(f"{predict} --test_path 'set [1]' --prediction_path 'set [1]/p.csv'")
    assert list(pandas.read_csv("set [1]/p.csv")["Ticket"]) == list(range(len(TICKETS)))
    (space.folder / "set [1]/p.csv").unlink()
    space.write("set [1]/data/test-1.parquet", as_parquet(TICKETS[:2]))
    advice = "holds the splits test, train; name one, as 'set [1]/data/train*'"
    assert advice in space.error(f"{predict} --test_path 'set [1]' --prediction_path p.csv")
    assert advice in space.run(f"{PREPROCESS} lm --corpus_path 'set [1]'").log
    tencentpretrain.finetune(**TUNE, train_path="set [1]/data/train*", output_model_path="pattern")
    space.assert_same_weights("first", "pattern")
    assert dataset_of(space, ["set [1]/data/train*"], "lm") == dataset_of(space, TICKETS, "lm")
    with pytest.raises(InputError, match="typo: no such file"):
        dataset_of(space, ["set [1]/typo"], "lm")
    assert "dev*: no such file" in space.error(f"{predict} --test_path dev* --prediction_path p.csv")


def test_a_list_of_files_is_not_trained_on_as_texts(space):
    names = [space.write(name, as_csv(TICKETS)).name for name in ("a.csv", "b.csv")]
    with pytest.raises(InputError, match="not a list of files"):
        tencentpretrain.finetune("simcse", **TUNE, train_path=names, output_model_path="out")


def test_long_texts_with_no_space_are_no_file_names(space):
    assert dataset_of(space, ["red." * 99], "lm") == dataset_of(space, [{"text": "red." * 99}], "lm")


def test_class_labels_give_their_names(space):
    classes, rows = datasets.ClassLabel(names=["pos", "neg"]), {"label": [1, 0, -1], "tags": [[0, 1], [1], []]}
    own = datasets.Dataset.from_dict(rows, datasets.Features(label=classes, tags=datasets.List(classes)))
    own.to_parquet("rows.parquet")
    own.save_to_disk("saved", num_shards=2)
    frames = (own, own.to_iterable_dataset(), parquet.read_table("rows.parquet"))
    in_memory = [split_off_rows({"train_path": frame})[1]["<train_path>"] for frame in frames]
    for source in ("rows.parquet", "saved", *in_memory, *pickle.loads(pickle.dumps(in_memory))):
        cells = [row.cells for row in read_table(source, ["tags"], ["label"], Tally(), lists=["tags"])]
        assert cells == [{"tags": "pos neg", "label": "neg"}, {"tags": "neg", "label": "pos"}, {"tags": ""}]


def test_a_tagger_trains_on_a_saved_data_set(space):
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-PET"]))
    own = datasets.Dataset.from_dict({"tokens": [["red", "cat"]] * 4, "ner_tags": [[0, 1]] * 4})
    own.cast_column("ner_tags", tags).save_to_disk("saved", num_shards=2)
    columns = {"text_column": "tokens", "label_column": "ner_tags"}
    tencentpretrain.finetune("ner", **TUNE, **columns, train_path="saved", output_model_path="out")
    assert set(tencentpretrain.load("out").predict(own)[0]) <= {"O", "B-PET"}


def test_true_and_false_are_the_same_labels_in_every_format(space):
    rows = [row | {"Category": bool(row["Category"])} for row in TICKETS]
    train, scores = space.write("train.csv", as_csv(rows)), []
    for dev in (train, space.write("dev.parquet", as_parquet(rows))):
        metrics = tencentpretrain.finetune(**TUNE, train_path=train, dev_path=dev, output_model_path=dev.stem)
        scores.append([row["loss"] for row in metrics if row["split"] == "dev"])
    assert scores[0] == scores[1] != []


def test_a_frame_where_no_rows_are_taken_is_an_input_error(space):
    for frame in FRAMES[1:]:
        with pytest.raises(InputError, match="dataset_path must be"):
            tencentpretrain.pretrain(dataset_path=frame(CORPUS), output_model_path="out")


def test_a_file_as_a_document_keeps_its_line_ends(space):
    texts = {"README.md": "# Red\n\ngreen\n", "a.py": "def f():\r\n\treturn 1\r\n\r\n", "b.json": '[{"text": 1}]'}
    for name, text in {**texts, "__init__.py": "", "logo.png": b"\x89PNG", ".git/HEAD": "cat"}.items():
        space.write(f"code/{name}", text)
    space.run("build_vocab --corpus_path code --file_as_document --delimiter bpe --output_path vocab.txt")
    log = space.run(f"{PREPROCESS} lm --corpus_path code --file_as_document").log
    assert "not text: logo.png" in log
    assert (space.folder / "dataset.pt").read_bytes() == dataset_of(
        space, [{"text": one} for one in texts.values()], "lm"
    )
    assert "single texts" in space.error(f"{PREPROCESS} prefixlm --corpus_path code --file_as_document")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{PREPROCESS} lm --corpus_path rows.parquet", "rows.parquet:2: the key 'body' holds null"),
        ("finetune classifier --train_path rows.parquet", "lacks the column 'label'"),
        ("finetune ner --train_path rows.* --dev_path absent", "absent: no such file"),
        ("infer classifier --test_path rows.parquet --prediction_path p --keep_columns id", "lacks the column 'id'"),
    ],
    ids=range(4),
)
def test_a_data_error_comes_before_torch_is_loaded(space, command, cause):
    space.write("rows.parquet", as_parquet([{"body": "red"}, {"body": None}]))
    script = "import sys; from tencentpretrain import cli; print(cli.run(sys.argv[1:]), 'torch' in sys.modules)"
    output = space.start(f"{command} --text_column body", ("-c", script)).communicate()[0]
    assert cause in output
    assert output.splitlines()[-1] == "2 False"


def test_the_early_checks_know_the_columns_as_the_objectives_and_tasks_do():
    for name, format in preflight.CORPUS_FORMATS.items():
        own = str2objective[name].dataset.format
        assert (own.columns, own.optional, own.has_documents) == (format.columns, (), format.has_documents)
    for name, inputs in preflight.TASK_INPUTS.items():
        task = str2task[name.removesuffix("_cv").removesuffix("_grid")]
        assert (task.inputs, task.label_column) == (inputs, "label")
        assert (*task.inputs, *task.optional_inputs) == ("text_a", "text_b")
