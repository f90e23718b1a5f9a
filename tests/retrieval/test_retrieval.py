"""From documents to search results."""

import csv
import io
import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tencentpretrain.batch import Batch
from tencentpretrain.data.prose import split_sentences
from tencentpretrain.retrieval import index as index_file
from tencentpretrain.retrieval.answers import Question, matcher
from tests.support import SPECIALS, Workspace, long_except, manual_commands, plain, plan_for

WORDS = [f"w{number}" for number in range(120)]
rng = random.Random(0)
# Each document has three words of its own.
DOCUMENTS = [
    (
        f"W{3 * at}",
        [" ".join(rng.choices(WORDS[3 * at : 3 * at + 3], k=rng.randint(3, 6))).capitalize() + "!" for _ in range(6)],
    )
    for at in range(40)
]
EVIDENCE = "id\ttext\ttitle\n" + "".join(
    f"{7 + at}\t{' '.join(text)}\t{title}\n" for at, (title, text) in enumerate(DOCUMENTS)
)
QUESTIONS = [(f"w{3 * at + 1} w{3 * at}?", [f"w{3 * at + 2}"]) for at in range(40)]
PREPROCESS = "preprocess --vocab_path vocab.txt --data_processor ict --seq_length 16"
TRAIN = "pretrain --config_path config.json --batch_size 16 --learning_rate 1e-3"
SEARCH = "search --load_model_path ict-80 --index_path index"
EVALUATE = "evaluate_retriever --load_model_path ict-80 --index_path index --questions_path questions.tsv"


def prepare(space):
    space.write("vocab.txt", "\n".join([*SPECIALS, *WORDS, "!", "?"]))
    space.write("evidence.tsv", EVIDENCE)
    space.write("questions.tsv", "".join(f"{question}\t{answers}\n" for question, answers in QUESTIONS))
    space.config("ict/tiny")
    space.run(f"{PREPROCESS} --corpus_path evidence.tsv")
    return space


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("retrieval"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(space.folder)
        prepare(space).run(f"{TRAIN} --output_model_path ict --total_steps 80 --split 9,1")
        whole = "--index_path index --faiss --no_cut_documents"
        space.run(f"build_index --load_model_path ict-80 --evidence_path evidence.tsv {whole}")
    return space.folder


@pytest.fixture
def space(space, trained):
    for name in ("ict-80", "index", "ict.metrics.jsonl"):
        space.write(name, (trained / name).read_bytes())
    return prepare(space)


def hits(result):
    return list(map(json.loads, result.out.splitlines()))


def scores(result):
    return json.loads(result.out.splitlines()[-1])


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


CORPORA = {
    "lines": ("\n\n".join("\n".join([title, *text]) for title, text in DOCUMENTS), "--titles"),
    "paragraphs": (
        "\n\n".join(f"{title}\n{' '.join(text)}" for title, text in DOCUMENTS),
        "--titles --processes_num 2",
    ),
    "title above the header": (f"My passages\n\n{EVIDENCE}", ""),
    "json": ("\n".join(json.dumps({"text": " ".join(text), "title": title}) for title, text in DOCUMENTS), ""),
    "json lists": ("\n".join(json.dumps({"text": text, "title": title}) for title, text in DOCUMENTS), ""),
    "csv": (
        as_csv([("Title", "Text"), *((title, " ".join(text)) for title, text in DOCUMENTS)], quoting=csv.QUOTE_ALL),
        "",
    ),
}


@pytest.mark.parametrize("form", CORPORA)
def test_every_form_of_corpus_gives_the_same_dataset(space, form):
    space.write("corpus", CORPORA[form][0])
    space.run(f"{PREPROCESS} --corpus_path corpus {CORPORA[form][1]} --dataset_path other.pt")
    assert (space.folder / "other.pt").read_bytes() == (space.folder / "dataset.pt").read_bytes()


def test_sentences_are_split_in_english_and_chinese():
    english, chinese = (
        ["Dr. Li left the U.S. in 1999. ", "He paid 3.5 yuan."],
        ["今天天气很好。", "他说：“走吧！”", "去哪儿？"],
    )
    for sentences in (english, chinese, [f"This is number {number} here. " for number in range(900)]):
        assert list(split_sentences("".join(sentences))) == sentences


@pytest.mark.parametrize("chance", [0, 0.3, 1])
def test_the_query_is_a_sentence_that_stays_by_chance(space, chance):
    sentences = [[5 + at, 125] for at in range(4)]
    space.write("two.jsonl", f"{json.dumps({'title': 'w9', 'text': 'W0! W1! W2! W3!'})}\n" * 2)
    space.run(f"{PREPROCESS} --corpus_path two.jsonl")
    loader, stayed = plan_for(f"--config_path config.json --query-in-block-prob {chance}").loaders["train"], []
    for seed in range(300):
        streams, _ = plain(loader.example(0, np.random.default_rng(seed)))
        ((query, _),), ((context, segments),) = streams.values()
        stayed.append(len(context) == 12)
        assert query in [[2, *sentence, 3] for sentence in sentences]
        assert context == [2, 14, 3, *(id for one in sentences if stayed[-1] or one != query[1:-1] for id in one), 3]
        assert set(segments) == {1}
    assert np.mean(stayed) == pytest.approx(chance, abs=0.08 * (0 < chance < 1))


def test_a_lone_sentence_stays_and_a_long_title_leaves_room(space):
    space.write("two.jsonl", f"{json.dumps({'title': 'w9 ' * 30, 'text': 'W0!'})}\n" * 2)
    assert "two sentences" in space.error(f"{PREPROCESS} --corpus_path two.jsonl")
    space.run(f"{PREPROCESS} --corpus_path two.jsonl --use_one_sent_docs")
    example = (
        plan_for("--config_path config.json --query_in_block_prob 0")
        .loaders["train"]
        .example(0, np.random.default_rng(0))
    )
    assert example.texts("src_1")[0].ids.tolist() == [2, *[14] * 6, 3, 5, 125, 3]


@pytest.mark.parametrize("chunk", [None, 5])
@pytest.mark.parametrize(
    "changes",
    [
        {"mask_same_document": True},
        {"retriever_temperature": None, "retriever_score_scaling": True, "biencoder_projection_dim": 6},
        {"retriever_temperature": None, "tie_weights": False, "pooling": "first", "biencoder_projection_dim": 6},
    ],
)
def test_loss_and_gradients_are_the_plain_formulas(space, changes, chunk):
    space.config("ict/tiny", **changes)
    plan = plan_for("--config_path config.json")
    model, loader, draws = plan.model(), plan.loaders["train"], plan.order.draws(0)
    model.chunk_size, batch = chunk, loader.batch(draws, 0)
    term, head = model(batch)["ict"], model.targets["ict"]

    def vectors(name, projection):
        states = [model.states(Batch({name: one}, {}), name) for one in batch.streams[name].split(1)]
        return projection(torch.stack([one[0] if "pooling" in changes else one.mean(0) for one in states]))

    queries, blocks = vectors("src_0", head.query_projection), vectors("src_1", head.context_projection)
    logits = queries @ blocks.T / (32**0.5 if "retriever_score_scaling" in changes else 1)
    if "mask_same_document" in changes:
        owners = torch.tensor([loader.dataset.document_of(draw.example) for draw in draws])
        hidden = (owners[:, None] == owners).fill_diagonal_(False)
        assert hidden.any()
        logits = (F.normalize(queries) @ F.normalize(blocks).T / 0.1).masked_fill(hidden, -torch.inf)
    expected = F.cross_entropy(logits, torch.arange(32))
    torch.testing.assert_close(term.total / term.count, expected, atol=1e-5, rtol=0)
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (term.total / term.count, expected))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)
    assert term.correct.tolist() == [(logits.topk(k).indices == torch.arange(32)[:, None]).sum() for k in (1, 1, 5, 20)]


def test_chunks_replay_their_dropout(space):
    plan = plan_for("--config_path config.json --dropout 0.3")
    model, batch = plan.model(), plan.loaders["train"].batch(plan.order.draws(0), 0)
    stream, results = batch.streams["src_1"], []
    for chunk, parts in ((8, [stream]), (None, stream.split(8))):
        model.chunk_size = chunk
        torch.manual_seed(0)
        loss = torch.cat([model.pooled(part, "src_1", "mean") for part in parts]).sin().sum()
        results.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_search_and_evaluation(space):
    first, last = space.metrics("ict", "valid")
    assert {"top1_acc", "top5_acc", "top20_acc"} < first.keys()
    assert last["top1_acc"] == pytest.approx(100 * last["acc"])
    best, *others = hits(space.run(f"{SEARCH} --query 'w16 w17' --top_k 3"))
    assert (best["rank"], best["id"], best["title"], best["text"]) == (1, "12", "W15", " ".join(DOCUMENTS[5][1]))
    assert best["score"] > others[0]["score"] > others[1]["score"]
    space.run(f"{SEARCH} --queries_path questions.tsv --top_k 99 --output_path found.jsonl")
    found = list(map(json.loads, (space.folder / "found.jsonl").read_text().splitlines()))
    assert len(found) == 40 * 40
    result = scores(space.run(EVALUATE))
    for k in (1, 5, 20, 100):
        tops = [
            [hit["text"].lower().replace("!", "").split() for hit in found[40 * at :][: min(k, 40)]] for at in range(40)
        ]
        answered = [any(answer in words for words in top) for (_, (answer,)), top in zip(QUESTIONS, tops, strict=True)]
        assert result[f"top{k}_acc"] == pytest.approx(100 * np.mean(answered))
    assert result["top1_acc"] >= 90
    assert result["bm25"]["top1_acc"] == result["hybrid"]["top5_acc"] == 100


def test_blocks_and_faiss_find_what_one_product_finds(space, monkeypatch):
    line = f"{SEARCH} --queries_path questions.tsv --top_k 4"
    whole = [(hit["id"], pytest.approx(hit["score"], abs=1e-5)) for hit in hits(space.run(line))]
    assert len(whole) == 4 * len(QUESTIONS)
    monkeypatch.setattr(index_file, "_BLOCK_ROWS", 3)
    for flags in ("", "--faiss"):
        assert [(hit["id"], hit["score"]) for hit in hits(space.run(f"{line} {flags}"))] == whole


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffQuestion\tAnswers\r\n" + "".join(f"{one}\t{json.dumps(answers)}\r\n" for one, answers in QUESTIONS),
        as_csv([(one, json.dumps(answers)) for one, answers in QUESTIONS], delimiter="\t"),
        as_csv([(one, json.dumps([*answers, "x"])) for one, answers in QUESTIONS]),
        "\n".join(json.dumps({"question": one, "answer": answers}) for one, answers in QUESTIONS),
        "query\tanswer\n" + "".join(f"{one}\t{answers[0]}\n" for one, answers in QUESTIONS),
        "".join(f"{at}\t{one}\t{answers}\n" for at, (one, answers) in enumerate(QUESTIONS)),
    ],
    ids=["header", "quoted", "csv", "json", "bare answers", "ids"],
)
def test_questions_saved_another_way(space, text):
    lines = EVALUATE, f"{SEARCH} --queries_path questions.tsv"
    expected = [space.run(line).out for line in lines]
    space.write("questions.tsv", text)
    assert [space.run(line).out for line in lines] == expected


def test_a_list_of_queries_is_read_as_it_stands(space):
    queries = ["w1, w2", "w3, w4", "question"]
    for count in (2, 3):
        space.write("queries.txt", "\n".join(queries[:count]))
        assert [hit["query"] for hit in hits(space.run(f"{SEARCH} --queries_path queries.txt --top_k 1"))] == queries[
            :count
        ]


@pytest.mark.parametrize(
    ("answer", "text", "kind", "expected"),
    [
        ("cat", "Two cats.", "string", False),
        ("US", "the U.S. army", "string", False),
        ("u. s.", "the U.S. army", "string", True),
        ("caf\u00e9", "a cafe\u0301 here", "string", True),
        ("cafe", "a caf\u00e9 here", "string", False),
        ("the cat", "a cat", "string", False),
        ("", "anything", "string", True),
        ("^ca+ts?$", "dogs\nCAATS", "regex", True),
        ("(", "(", "regex", False),
    ],
)
def test_answer_matching(answer, text, kind, expected):
    assert matcher(Question("", "", [answer]), kind)(text) == expected


def test_bad_input_is_named(space):
    space.write("questions.tsv", "w1\t['w1']\nw2\t[open('ran', 'w')]\n")
    assert "questions.tsv:2" in space.error(EVALUATE)
    assert not (space.folder / "ran").exists()
    space.write("evidence.tsv", f"{EVIDENCE}7\tw1\tw2\n")
    before = (space.folder / "index").read_bytes()
    assert "evidence.tsv:42" in space.error(
        "build_index --load_model_path ict-80 --evidence_path evidence.tsv --index_path index"
    )
    assert (space.folder / "index").read_bytes() == before
    assert "expected a list of answers" in space.error(f"{EVALUATE} --questions_path evidence.tsv")
    assert "no negatives" in space.error(f"{TRAIN} --output_model_path out --batch_size 1")
    assert "is no index" in space.error(f"{SEARCH} --query w1 --index_path dataset.pt")


def test_an_index_takes_its_own_model_under_any_name_and_no_other(space):
    (space.folder / "ict-80").rename("moved")
    space.run(f"{SEARCH} --query w1 --load_model_path moved")
    space.run(f"{TRAIN} --pretrained_model_path moved --output_model_path more --total_steps 2")
    for flags in ("--load_model_path more-2", "--load_model_path moved --pooling first"):
        assert "another model" in space.error(f"{SEARCH} --query w1 {flags}")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(st.integers(0, 10**6), st.booleans())
def test_a_damaged_index_is_an_error_or_unharmed(space, place, truncates):
    line, data = f"{SEARCH} --query w1 --faiss", (space.folder / "index").read_bytes()
    place %= len(data)
    space.write("damaged", data[:place] + (b"" if truncates else bytes([data[place] ^ 16]) + data[place + 1 :]))
    result = space.attempt(f"{line} --index_path damaged")
    if truncates or result.code:
        assert result.code == 2, result.log
        assert result.log.splitlines()[-1].startswith("error: damaged: ")
    else:
        assert result.out == space.run(line).out


@pytest.mark.parametrize("flags", ["", "--biencoder-shared-query-context-model", "--config_path config.json"])
def test_both_towers_start_from_one_bert(space, flags):
    space.run(f"{PREPROCESS} --corpus_path evidence.tsv --data_processor mlm --dataset_path mlm.pt")
    space.config("bert/tiny", "bert.json", target="mlm")
    # Another seed, or a tower made from scratch could draw the same weights.
    space.run(
        "pretrain --config_path bert.json --dataset_path mlm.pt --output_model_path bert --total_steps 1 --seed 1"
    )
    model = plan_for(f"--bert-load bert-1 --biencoder-projection-dim 5 {flags}").model()
    weights, shared = model.state_dict(), model.encoder.encoder_0 is model.encoder.encoder_1
    assert shared == bool(flags)
    for name, tensor in space.weights("bert-1").items():
        part, _, rest = name.partition(".")
        tower = {"embedding": "embedding.dual.embedding", "encoder": "encoder.encoder"}.get(part)
        assert tower is None or all(torch.equal(weights[f"{tower}_{side}.{rest}"], tensor) for side in (0, 1))
    assert torch.equal(*(weights[f"target.ict.{side}_projection.weight"] for side in ("query", "context")))


def squad(documents):
    def paragraph(at):
        answers = [{"text": QUESTIONS[at][1][0], "answer_start": 0}]
        return {
            "context": " ".join(DOCUMENTS[at][1]),
            "qas": [{"id": at, "question": f"w{3 * (39 - at)}?", "answers": answers}] * 2,
        }

    return {"data": [{"title": "w0", "paragraphs": list(map(paragraph, documents))}]}


def dpr(documents):
    def context(at):
        return {"title": "w0", "text": " ".join(DOCUMENTS[at % 40][1])}

    return [
        {
            "question": f"w{3 * (39 - at)}?",
            "positive_ctxs": [context(at)],
            "hard_negative_ctxs": [context(at + 1)] * (at % 2),
            "negative_ctxs": [context(at + 2)] * (at % 3),
        }
        for at in documents
    ]


@pytest.mark.parametrize("form", long_except([squad, dpr], dpr))
def test_fine_tuning_learns_new_pairs_and_resumes_exactly(space, form):
    space.write("train.json", json.dumps(form(range(12)), indent=1))
    tune = "finetune retriever --pretrained_model_path ict-80 --train_path train.json --dev_path train.json"
    tune += " --batch_size 8 --learning_rate 1e-3 --epochs_num 20 --train_with_neg --train_hard_neg 2"
    space.run(f"{tune} --output_model_path whole")
    first, *_, last = space.metrics("whole", "dev")
    assert first["top1_acc"] < 50 < 90 < last["top1_acc"]
    space.run(f"{tune} --output_model_path parts --stop_at_step 7")
    space.run(f"{tune} --output_model_path parts --resume")
    space.assert_same_weights("whole", "parts")
    space.run("build_index --load_model_path whole --evidence_path evidence.tsv --index_path index")


def test_a_bad_record_is_named(space):
    space.write("train.json", json.dumps([*dpr(range(2)), {"question": "w1", "positive_ctxs": [{"title": "w1"}]}]))
    tune = "finetune retriever --pretrained_model_path ict-80 --train_path train.json --output_model_path out"
    assert "train.json: $[2].positive_ctxs[0]: expected an object with the key 'text'" in space.error(tune)
    assert "3 rows read, 2 kept" in space.run(f"{tune} --skip_bad_rows").log
    assert space.weights("out")


@pytest.mark.parametrize("flags", ["", "--biencoder_projection_dim 7"])
def test_sentence_transformers_loads_the_export_and_gives_our_scores(space, flags):
    library = pytest.importorskip("sentence_transformers")
    space.run(f"{TRAIN} --pretrained_model_path ict-80 --output_model_path ict --total_steps 2 {flags}")
    space.run("convert_to_huggingface --input_model_path ict-2 --output_model_path exported")
    space.run("build_index --load_model_path ict-2 --evidence_path evidence.tsv --index_path index")
    found = hits(space.run(f"{SEARCH} --query 'w4 w50' --load_model_path ict-2"))
    model = library.SentenceTransformer(str(space.folder / "exported"), device="cpu")
    theirs = model.similarity(
        model.encode(["w4 w50"]), model.encode([f"{hit['title']} [SEP] {hit['text']}" for hit in found])
    )
    assert theirs[0].tolist() == pytest.approx([hit["score"] for hit in found], abs=1e-3)


def test_separate_towers_do_not_export(space):
    space.run(f"{TRAIN} --no_tie_weights --output_model_path two --total_steps 1")
    assert "two towers" in space.error("convert_to_huggingface --input_model_path two-1 --output_model_path exported")


def test_the_manuals_commands(space):
    space.write("corpus.txt", CORPORA["lines"][0])
    space.write("train.json", json.dumps(squad(range(12))))
    for line in manual_commands("docs/retrieval.md"):
        result = space.run(line.replace("600", "2"))
    assert scores(result)["top100_acc"] == 100
