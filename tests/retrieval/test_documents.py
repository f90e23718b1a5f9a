"""One's own documents: folders, passages, the three kinds of search, appending and judgements."""

import gzip
import json
import math
import random
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tencentpretrain
from tencentpretrain.config import TokenizerConfig, groups
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.collection import Document
from tencentpretrain.data.cutting import Cutter
from tencentpretrain.data.example import Example, Text, join
from tencentpretrain.data.passages import encode_passage
from tencentpretrain.data.prose import markdown_sections
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import try_lock
from tencentpretrain.retrieval import bm25
from tencentpretrain.retrieval.index import Index, searched_text
from tencentpretrain.retrieval.towers import PASSAGE, Towers
from tencentpretrain.tasks.mining import hardest_negatives
from tencentpretrain.tokenizers import load_tokenizer
from tests.retrieval.collection import BUILD, GUIDE, WORDS, beir, prepare, prose, spelled
from tests.retrieval.test_retrieval import hits, scores
from tests.support import DATA, needs_shared, plan_for


@pytest.fixture
def space(space, retriever):
    shutil.copy(retriever, space.folder / "model")
    return prepare(space)


def passages(path="index"):
    index = Index(path)
    return [index.passage(row) for row in range(len(index))]


def by_passage(path):
    index = Index(path)
    return {one: index.vectors(row, row + 1) for row, one in enumerate(passages(path))}


def assert_same_index(first, second):
    torch.testing.assert_close(by_passage(first), by_passage(second), atol=2e-3, rtol=0)
    found = [
        tencentpretrain.load_index(path).search(["w1 w40 w77"], mode="bm25", top_k=999) for path in (first, second)
    ]
    assert len({frozenset((hit["id"], hit["start"], hit["score"]) for hit in own) for (own,) in found}) == 1


def test_a_folder_is_indexed_whole_and_offsets_point_into_its_files(space):
    log = space.run(f"{BUILD} --corpus_path docs").log
    assert "skipped as they are not text: logo.png, noise.bin" in log
    assert "0 truncated, 0 dropped" in log
    names = {"docs/README.md", "docs/guide.md", *(f"docs/books/{number}.txt" for number in range(6))}
    assert {one.id for one in passages()} == names
    for name in names:
        text, own = (space.folder / name).read_text(), [one for one in passages() if one.id == name]
        assert all(text[one.start : one.end] == one.text for one in own)
        covered = {at for one in own for at in range(one.start, one.end)}
        assert all(at in covered for at, character in enumerate(text) if not character.isspace())
    titles = [one.title for one in passages() if one.id == "docs/guide.md"]
    assert list(dict.fromkeys(titles)) == ["", "W1 > W2", "W1 > W3", "W4"]


@pytest.mark.parametrize(
    "save",
    [lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), lambda text: text.encode("utf-16")],
    ids=["windows", "utf-16"],
)
def test_files_saved_another_way_give_the_same_passages(space, save):
    space.run(f"{BUILD} --corpus_path docs")
    expected = passages()
    for name in {one.id for one in expected}:
        space.write(name, save((space.folder / name).read_text()))
    space.run(f"{BUILD} --corpus_path docs --overwrite")
    assert passages() == expected


def test_tables_in_every_form_keep_their_ids(space):
    rows = [{"_id": f"d{number}", "title": "w1", "text": prose(number, 4)} for number in range(4)]
    frame = pd.DataFrame(rows)
    space.write("rows.jsonl.gz", gzip.compress("".join(f"{json.dumps(row)}\n" for row in rows).encode()))
    frame.to_csv("rows.csv", index=False)
    space.write("shards/README.md", "About these rows.")
    frame[:2].to_parquet("shards/1.parquet")
    frame[2:].to_parquet("shards/2.parquet")
    tencentpretrain.build_index(load_model_path="model", corpus_path=frame, index_path="expected")
    assert {one.id for one in passages("expected")} == {"d0", "d1", "d2", "d3"}
    for source in ("rows.jsonl.gz", "rows.csv", "shards", "'shards/*.parquet'"):
        space.run(f"{BUILD} --corpus_path {source} --overwrite")
        assert passages() == passages("expected")


def test_among_texts_a_table_without_texts_is_one_more_document(space):
    space.write("docs/package.json", '{\n  "name": "w5"\n}\n')
    assert "package.json: is no table with a text column" in space.run(f"{BUILD} --corpus_path docs").log
    assert "docs/package.json" in {one.id for one in passages()}
    space.write("prices.csv", "item,price\nw1,3\n")
    assert "lacks the column 'text'" in space.error(f"{BUILD} --corpus_path prices.csv")


@pytest.fixture(scope="module")
def tokenizer(retriever):
    return load_tokenizer(TokenizerConfig(vocab_path=str(retriever.parent / "vocab.txt")))


PIECES = st.sampled_from([*WORDS[:5], " ", " ", ". ", "\n", "\n\n", "# ", "```", "中文", "x" * 150, "!" * 40, "\t"])


@settings(max_examples=150)
@given(st.lists(PIECES, max_size=150), st.booleans(), st.integers(8, 40), st.floats(0, 0.5), st.integers(0, 50))
def test_passages_fit_and_hold_everything(tokenizer, pieces, is_markdown, limit, overlap, title_words):
    text, tally = "w0" + "".join(pieces), Tally()
    document = Document("id", "w1 " * title_words, text, is_markdown)
    found = list(Cutter(tokenizer, limit, "", overlap).passages(document))
    covered = {at for one in found for at in range(one.start, one.end)}
    assert all(at in covered for at, character in enumerate(text) if not character.isspace())
    for one in found:
        assert one.text == text[one.start : one.end] != ""
        encode_passage(tokenizer, one.title, one.text, limit, tally)
    assert tally.truncated == 0


def test_passages_overlap_also_across_paragraphs(tokenizer):
    document = Document("id", "", prose(0, 30))
    found = list(Cutter(tokenizer, 64, "", 0.2).passages(document))
    assert len(found) > 5
    assert all(one.start < other.start < one.end for one, other in zip(found, found[1:], strict=False))  # noqa: RUF007
    assert all(document.text[one.end - 1] == "!" for one in found)


def test_only_real_headings_divide_markdown():
    sections = markdown_sections(GUIDE)
    assert [GUIDE[one.start : one.body_start].split() for one in sections] == [
        [],
        ["#", "W1", "##", "W2"],
        ["##", "W3"],
        ["W4", "==="],
    ]


def test_ict_reads_the_same_folder_with_headings_as_titles(space):
    log = space.run("preprocess --vocab_path model --data_processor ict --seq_length 32 --corpus_path docs").log
    assert "0 dropped" in log
    assert "logo.png" in log
    loader = plan_for("--pretrained_model_path model").loaders["train"]
    titles = {loader.recipe.tokenizer.decode(loader.dataset.example(at)[0].tolist()) for at in range(len(loader))}
    assert {"w1 [UNK] w3", "w4"} <= titles


@pytest.mark.parametrize("run_size", [7, 1 << 19])
def test_bm25_is_that_of_bm25s(space, monkeypatch, run_size):
    bm25s, stemmer = pytest.importorskip("bm25s"), pytest.importorskip("Stemmer").Stemmer("english")
    monkeypatch.setattr(bm25, "_POSTINGS_PER_RUN", run_size)
    space.write("docs/english.txt", "The runners were running, and a runner runs.\n\nIt is not raining cats.")
    space.run(f"{BUILD} --corpus_path docs")
    texts, model = list(map(searched_text, passages())), bm25s.BM25()
    model.index(bm25s.tokenize(texts, stemmer=stemmer, show_progress=False), show_progress=False)
    for query in ("w3 w3 w50 unheard", "Run the cat", "W7 w8 w9 w10"):
        (words,) = bm25s.tokenize(query, stemmer=stemmer, return_ids=False, show_progress=False)
        np.testing.assert_allclose(Index("index").bm25(query).scores, model.get_scores(words), rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "query", "language"),
    [
        ("Die Häuser der Stadt sind alt, und wir wohnen in ihnen.", "Haus", "german"),
        ("Мы долго читали эти книги, и они нам понравились.", "книга", "russian"),
        ("今天北京的天气很好。", "北京天气", "english"),
        ("यह किताब अच्छी है", "किताब", "english"),
    ],
)
def test_other_languages(space, text, query, language):
    space.write("two/a.txt", text)
    space.write("two/b.txt", "w1 w2")
    assert f"--language {language}" in space.run(f"{BUILD} --corpus_path two").log
    assert [hit["id"] for hit in hits(space.run(f"search --index_path index --mode bm25 --query {query}"))] == [
        "two/a.txt"
    ]


@pytest.mark.parametrize("faiss", [False, True])
@pytest.mark.parametrize("mode", ["dense", "bm25", "hybrid"])
def test_the_api_gives_the_commands_hits_and_one_per_document(space, mode, faiss):
    space.run(f"{BUILD} --corpus_path docs --faiss")
    line = f"search --index_path index --query 'w3 w44' --mode {mode} {'--faiss' if faiss else ''}"
    index = tencentpretrain.load_index("index", mode=mode, faiss=faiss)
    (every,) = index.search(["w3 w44"], top_k=999)
    assert hits(space.run(f"{line} --top_k 3")) == index.search(["w3 w44"], top_k=3)[0]
    assert [hit["score"] for hit in every] == sorted((hit["score"] for hit in every), reverse=True)
    best = {}
    for hit in every:
        best.setdefault(hit["id"], (hit["id"], hit["start"]))
    found = hits(space.run(f"{line} --top_k 5 --per_document"))
    assert [(hit["id"], hit["start"]) for hit in found] == list(best.values())[:5]


def test_hybrid_scores_are_the_plain_formula(space):
    space.run(f"{BUILD} --corpus_path docs")
    index = tencentpretrain.load_index("index", top_k=999)
    dense, lexical, hybrid = (
        {(hit["id"], hit["start"]): hit["score"] for hit in index.search(["w3 w44"], mode=mode, bm25_weight=0.3)[0]}
        for mode in ("dense", "bm25", "hybrid")
    )
    top, floor = max(dense.values()), sorted(dense.values(), reverse=True)[:100][-1]
    for place, score in dense.items():
        expected = 0.7 * (score - floor) / (top - floor) + 0.3 * lexical.get(place, 0) / max(lexical.values())
        assert hybrid[place] == pytest.approx(expected, abs=1e-4)


def test_a_quoted_phrase_is_found_where_it_stands(space):
    space.run(f"{BUILD} --corpus_path docs")
    index, rng = tencentpretrain.load_index("index", mode="hybrid"), random.Random(0)
    for number in range(6):
        text = (space.folder / f"docs/books/{number}.txt").read_text()
        phrase = " ".join(rng.choice([line for line in text.replace("\n", "").split("!") if line]).split()[:4])
        ((best, *_),) = index.search([phrase])
        assert best["id"] == f"docs/books/{number}.txt"
        assert phrase in text[best["start"] : best["end"]]


def test_a_cross_encoder_reorders_the_best_hits(space):
    space.run(f"{BUILD} --corpus_path docs")
    space.config("bert/tiny")
    rows = "".join(f"{number % 3}\tw{number}\t{spelled(number)}\n" for number in range(12))
    space.write("pairs.tsv", f"label\ttext_a\ttext_b\n{rows}")
    tune = "--config_path config.json --vocab_path model --train_path pairs.tsv --epochs_num 1 --learning_rate 1e-2"
    space.run(f"finetune regression {tune} --output_model_path scorer")
    line = "search --index_path index --query 'w3 w44' --mode hybrid --top_k 6"
    plain, found = hits(space.run(line)), hits(space.run(f"{line} --reranker_path scorer --rerank_top 4"))
    texts = [f"{hit['title']} {hit['text']}".strip() for hit in plain[:4]]
    theirs = tencentpretrain.load("scorer").predict([("w3 w44", text) for text in texts])
    expected = [hit["text"] for _, hit in sorted(zip(theirs, plain, strict=False), key=lambda pair: -pair[0])]
    assert [hit["text"] for hit in found] == [*expected, plain[4]["text"], plain[5]["text"]]
    assert [hit["score"] for hit in found[:4]] == pytest.approx(sorted(theirs, reverse=True), abs=1e-5)
    assert "no cross-encoder" in space.error(f"{line} --reranker_path model")


def test_prefixes_are_applied_and_remembered(space):
    space.write("one.txt", "w5 w6")
    space.run(f"{BUILD} --corpus_path one.txt --query_prefix 'w1 ' --passage_prefix 'w2 '")
    (hit,) = hits(space.run("search --index_path index --query w9"))
    model = tencentpretrain.load("model")
    assert hit["score"] == pytest.approx(float(model.embed(["w1 w9"]) @ model.embed(["w2 w5 w6"], True).T), abs=1e-3)
    assert "prefixes" in space.error("search --index_path index --query w9 --query_prefix w3")
    shutil.copy("model", "e5-small-v2")
    space.run(f"{BUILD} --corpus_path one.txt --load_model_path e5-small-v2 --overwrite")
    assert Index("index").about["flags"] == {"query_prefix": "query: ", "passage_prefix": "passage: "}
    assert len(hits(space.run("search --index_path index --query w9 --load_model_path model"))) == 1


def test_an_index_finds_its_model_after_a_move(space):
    space.run(f"{BUILD} --corpus_path docs")
    expected = hits(space.run("search --index_path index --query w9"))
    (space.folder / "moved").mkdir()
    shutil.move("index", "moved")
    assert hits(space.run("search --index_path moved/index --query w9")) == expected
    shutil.move("model", "moved")
    assert hits(space.run("search --index_path moved/index --query w9")) == expected
    (space.folder / "moved/model").unlink()
    assert "--load_model_path" in space.error("search --index_path moved/index --query w9")
    assert hits(space.run("search --index_path moved/index --query w9 --mode bm25"))


def test_appending_gives_what_building_anew_gives_and_encodes_only_the_new(space, monkeypatch):
    space.run(f"{BUILD} --corpus_path docs --overlap 0.3 --faiss")
    space.write("docs/books/0.txt", "w7 w8 w9!")
    space.write("docs/new.md", "# W7\n\nW70 w71!")
    encoded, vectors = [], Towers.vectors
    monkeypatch.setattr(Towers, "vectors", lambda *given: encoded.extend(given[1]) or vectors(*given))
    log = space.run("build_index --index_path index --append --corpus_path docs/new.md docs/books").log
    assert "1 new, 1 replaced, 5 unchanged; 2 others stay" in log
    assert len(encoded) == 2
    assert Index("index").has_faiss
    assert not list(space.folder.glob("index.earlier*"))
    space.run(f"{BUILD} --corpus_path docs --overlap 0.3 --index_path anew")
    assert_same_index("index", "anew")
    log = space.run(f"build_index --index_path index --append --corpus_path {space.folder / 'docs'}").log
    assert "0 new, 0 replaced, 9 unchanged; 0 others stay" in log


def test_appended_rows_without_ids_replace_nothing(space):
    space.write("first.csv", "text\nw1 w2\nw3 w4\n")
    space.write("second.csv", "text\nw5 w6\nw3 w4\n")
    for name in ("first.csv", "second.csv"):
        space.run(f"{BUILD} --corpus_path {name} --append")
    assert {one.id: one.text for one in passages()} == {"1": "w1 w2", "2": "w3 w4", "3": "w5 w6"}


def test_a_failed_append_leaves_the_index_whole(space, monkeypatch):
    space.run(f"{BUILD} --corpus_path docs")
    before, line = (space.folder / "index").read_bytes(), "build_index --index_path index --append --corpus_path a.txt"
    space.write("a.txt", "w1 w2")
    assert "another model" in space.error(f"{line} --pooling first")
    with (space.folder / "index").open("rb") as held:
        try_lock(held)
        assert "another command is appending" in space.error(line)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("tencentpretrain.data.columns.ColumnWriter.copy_to", interrupt)
    space.error(line, code=130)
    assert (space.folder / "index").read_bytes() == before
    assert not list(space.folder.glob(".index*"))


def test_judged_scores_are_those_of_the_run_file(space):
    beir(space)
    space.run(f"{BUILD} --corpus_path beir")
    for mode, row in (("dense", None), ("bm25", "bm25"), ("hybrid", "hybrid")):
        result = scores(
            space.run(f"evaluate_retriever --index_path index --questions_path beir --run_path run --mode {mode}")
        )
        ranks = {}
        for query, _, document, rank, _, _ in map(str.split, (space.folder / "run").read_text().splitlines()):
            assert ranks.setdefault((query, document), int(rank)) == int(rank)
        own = [ranks.get((f"q{number}", f"d{number}"), math.inf) for number in range(20, 30)]
        expected = {
            "ndcg@10": np.mean([(rank <= 10) / math.log2(1 + rank) for rank in own]),
            "recall@10": np.mean([rank <= 10 for rank in own]),
            "recall@100": np.mean([rank <= 100 for rank in own]),
            "mrr@10": np.mean([(rank <= 10) / rank for rank in own]),
        }
        assert {name: (result[row] if row else result)[name] for name in expected} == pytest.approx(expected)
    assert (result["questions"], result["bm25"]["recall@100"]) == (10, pytest.approx(0.9))  # One shares no word.
    space.write("trec.txt", "".join(f"q{number} 0 d{number} 1\n" for number in range(20, 30)))
    line = "evaluate_retriever --index_path index --queries_path beir/queries.jsonl --qrels_path trec.txt"
    assert scores(space.run(line)) == result


def test_bad_queries_and_judgements_are_named(space):
    beir(space)
    space.run(f"{BUILD} --corpus_path beir")
    line, header = "evaluate_retriever --index_path index --questions_path beir", "query-id\tcorpus-id\tscore\n"
    space.write("beir/qrels/test.tsv", f"{header}q1\td1\t1\nq2\td2\t1\nq3\tgone\t1\n")
    assert "test.tsv:4: names the document 'gone'" in space.run(line).log
    for rows, cause in (
        ("q1\t1\t1\n", "test.tsv:2: names the document '1'"),
        ("q1\td1\t1\nq99\td1\t1\n", "test.tsv:3: names the query 'q99'"),
        ("q1\td1\tyes\n", "test.tsv:2: the score 'yes'"),
        ("q1\td1\t1\nq1\td1\t0\n", "test.tsv:3: judges 'd1'"),
    ):
        space.write("beir/qrels/test.tsv", header + rows)
        assert cause in space.error(line)
    space.write("beir/queries.jsonl", '{"_id": "q1", "text": " "}\n')
    assert "queries.jsonl:1: the query is empty" in space.error(line)
    assert "--query: is empty" in space.error("search --index_path index --query ' '")
    with pytest.raises(InputError, match="input 1: the query is empty"):
        tencentpretrain.load_index("index").search(["w1", ""])
    assert "used twice" in space.error(f"{BUILD} --corpus_path beir beir/corpus.jsonl")
    assert "did you mean 'german'" in space.error(f"{BUILD} --corpus_path beir --language germn")


def test_tables_of_pairs_train_as_beirs_judgements_do(space):
    documents, queries = beir(space)
    tune = "finetune retriever --pretrained_model_path model --epochs_num 1 --batch_size 8"
    space.run(f"{tune} --train_path beir --output_model_path expected")
    pairs = [(queries[number]["text"], documents[number]["text"]) for number in range(20)]
    pd.DataFrame(pairs, columns=["query", "passage"]).to_csv("pairs.csv", index=False)
    pd.DataFrame(pairs, columns=["anchor", "positive"]).to_parquet("pairs.parquet")
    for source in ("beir/qrels/train.tsv", "pairs.csv", "pairs.parquet"):
        space.run(f"{tune} --train_path {source} --output_model_path out --overwrite")
        space.assert_same_weights("expected", "out")


def test_mined_negatives_are_trained_on_and_survive_a_resume(space):
    beir(space)
    tune = "finetune retriever --pretrained_model_path model --epochs_num 2 --batch_size 8 --learning_rate 1e-3"
    tune += " --train_path beir"
    space.run(f"{tune} --output_model_path plain")
    assert "among 30 passages" in space.run(f"{tune} --hard_negatives 2 --output_model_path whole").log
    assert space.metrics("whole")[-1]["tokens"] > 2 * space.metrics("plain")[-1]["tokens"]
    space.run(f"{tune} --hard_negatives 2 --output_model_path parts --stop_at_step 2")
    space.run("finetune retriever --output_model_path parts --resume")
    space.assert_same_weights("whole", "parts")


def test_mining_skips_known_and_likely_positives():
    passages = torch.tensor([[0.8], [0.9], [0.79], [0.7], [0.6], [0.5], [-4.0]])
    assert hardest_negatives(torch.ones(1, 1), passages, [0], [[0, 3]], 2) == [[4, 5]]
    assert hardest_negatives(torch.ones(1, 1), passages, [6], [[6]], 2) == [[]]


@needs_shared
def test_bm25_on_cranfield(space):
    space.run(f"{BUILD} --corpus_path {DATA / 'cranfield'} --no_cut_documents")
    result = scores(space.run(f"evaluate_retriever --index_path index --questions_path {DATA / 'cranfield'}"))
    assert (result["questions"], result["bm25"]["ndcg@10"]) == (225, pytest.approx(0.382, abs=0.005))


def test_a_folder_of_notes_is_no_beir_set_and_no_table(space):
    notes = {
        "queries.sql": "w1",
        "corpus.md": "w2",
        "note.txt": "Text\nw3\nw4",
        "a.csv": "text\nw5\n",
        "b.csv": "id,text\n1,w6\n",
    }
    for name, text in notes.items():
        space.write(f"notes/{name}", text)
    space.run(f"{BUILD} --corpus_path notes")
    assert {one.id for one in passages()} == {
        "notes/queries.sql",
        "notes/corpus.md",
        "notes/note.txt",
        "notes/a.csv:2",
        "1",
    }


def test_appending_replaces_no_stranger_in_silence(space, monkeypatch):
    space.write("first.csv", "text\nw1 w2\n")
    space.write("second.csv", "id,text\n1,w5 w6\n")
    space.run(f"{BUILD} --corpus_path first.csv")
    assert "a row without an id has the number 1" in space.error(f"{BUILD} --corpus_path second.csv --append")
    for name in ("one", "other"):
        monkeypatch.chdir(space.write(f"{name}/README.md", name).parent)
        log = space.run("build_index --index_path ../index --append --corpus_path README.md").log
        assert ("came from other files" in log) == (name == "other")


def test_a_folder_of_files_with_a_document_per_line_keeps_its_documents(space):
    for number in range(2):
        space.write(f"lines/{number}.txt", "\n\n".join(f"{spelled(at)} {spelled(-at)}" for at in range(1, 6)))
    space.run("preprocess --vocab_path model --data_processor ict --seq_length 32 --corpus_path lines")
    assert len(plan_for("--pretrained_model_path model").loaders["train"]) == 10


def test_batches_side_by_side_give_the_vectors_of_each_text_alone(retriever, two_threads):
    towers = Towers(Settings(groups.RETRIEVER, {"load_model_path": retriever, "batch_size": 3}))
    texts = [("", " ".join(WORDS[number : number + 1 + number * 7 % 23])) for number in range(40)]
    alone = torch.cat([towers.vectors([text], PASSAGE, Tally()) for text in texts])
    torch.testing.assert_close(towers.vectors(texts, PASSAGE, Tally()), alone, atol=1e-5, rtol=0)


def test_long_passages_are_encoded_one_at_a_time_by_all_threads(retriever, two_threads):
    stored = Towers(Settings(groups.RETRIEVER, {"load_model_path": retriever, "batch_size": 1})).stored
    lengths = [1025, 10] * 8
    examples = [Example({"src": Text(join([5] * length))}, {}) for length in lengths]
    seen = stored.predict(
        lambda batch: torch.tensor([[len(batch.streams["src"].ids), torch.get_num_threads()]]), examples
    )
    assert seen.tolist() == [[1025, 2], [10, 1]] * 8
