"""adapt_retriever: from a folder of documents to a checked model and its export."""

import json
import random
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tencentpretrain
from tencentpretrain.adapting import run
from tencentpretrain.adapting.lexical_map import bm25_weights, fit_map
from tencentpretrain.adapting.pseudo_queries import Pieces, training_pairs
from tencentpretrain.adapting.tuning import Tuning
from tencentpretrain.data.cutting import Passage
from tencentpretrain.retrieval.terms import Terms
from tests.huggingface_models import random_model, transformers
from tests.retrieval.collection import WORDS, prose
from tests.retrieval.test_retrieval import hits
from tests.support import SPECIALS

library = pytest.importorskip("sentence_transformers")

ADAPT = "adapt_retriever --corpus_path docs --budget 10m --output_model_path out --pretrained_model_path"
TEXTS = ["w1 w2 w3", "W50 w52! W51 w53!"]


@pytest.fixture
def space(space):
    for number in range(40):
        space.write(f"docs/{number}.md", prose(number, 3, WORDS[3 * number : 3 * number + 3] + WORDS[:3]))
    random_model("bert_bare", vocab_size=130).save_pretrained("plain")
    transformers.BertTokenizer(vocab={token: at for at, token in enumerate([*SPECIALS, *WORDS, "!"])}).save_pretrained(
        "plain"
    )
    return space


def test_a_model_improves_exports_and_serves_one_index_in_both_forms(space):
    result = space.run(f"{ADAPT} plain --learning_rate 1e-3")
    check = json.loads(result.out)
    assert check["improved"]
    assert check["after"] > check["before"] + 0.1
    assert "ends before its budget" in result.log
    assert sorted(path.name for path in space.folder.iterdir()) == ["docs", "out", "out.hf", "plain"]
    exported = torch.tensor(library.SentenceTransformer("out.hf").encode(TEXTS))
    torch.testing.assert_close(tencentpretrain.load("out").embed(TEXTS), exported, atol=1e-5, rtol=0)
    space.run("build_index --load_model_path out --corpus_path docs --index_path index")
    search = "search --index_path index --query 'w60 w61 w62' --top_k 1"
    assert hits(space.run(search)) == hits(space.run(f"{search} --load_model_path out.hf"))
    space.run(f"{ADAPT} out.hf --output_model_path again --start_weight 1")
    space.run(f"{ADAPT} again --start_weight 1")
    assert Path("out.earlier-1/out.hf/model.safetensors").exists()


def test_a_model_that_got_worse_is_said_to_and_not_kept(space, monkeypatch):
    library.SentenceTransformer("plain").save("sentence", create_model_card=False)
    monkeypatch.setattr(run, "fit_map", lambda passages, *_: torch.ones(32, 32))
    result = space.run(f"{ADAPT} sentence --learning_rate 1e-2")
    assert "WARNING] The model did not improve" in result.log
    assert not json.loads(result.out)["improved"]
    start = F.normalize(tencentpretrain.load("sentence").embed(TEXTS))
    torch.testing.assert_close(tencentpretrain.load("out").embed(TEXTS), start, atol=1e-6, rtol=0)


def test_an_adapter_can_be_the_start_and_two_towers_leave_no_stale_export(space):
    space.write("pairs.csv", "query,passage\nw1,w1 w2\nw3,w3 w4\n")
    tune = "finetune retriever --pretrained_model_path plain --train_path pairs.csv --epochs_num 1 --output_model_path"
    space.run(f"{tune} lora --use_lora --tie_weights")
    space.run(f"{ADAPT} lora --output_model_path out/")
    assert Path("out.hf/config.json").exists()
    space.run(f"{tune} towers")
    log = space.run(f"{ADAPT} towers --overwrite --start_weight 1 --learning_rate 1").log
    assert "out.hf will not be written" in log
    assert "--learning_rate is needless" in log
    assert not Path("out.hf/config.json").exists()


def test_the_check_leaves_short_texts_to_train_on(space):
    rows = (json.dumps({"text": " ".join(WORDS[start : start + 9])}) for start in range(100))
    space.write("short.jsonl", "\n".join(rows))
    result = space.run(f"{ADAPT} plain --corpus_path short.jsonl")
    assert json.loads(result.out)["queries"] == 64
    assert "Training for 40 steps of 9 pairs" in result.log


def test_nothing_is_rehearsed_if_no_training_could_follow(tmp_path, caplog):
    tuning = Tuning({"batch_size": 8}, [Pieces("Title", ["A sentence."])] * 40, random.Random(0), tmp_path)
    assert tuning.run_until(time.monotonic() + 60, seconds_per_query=0.1) is None
    assert "no time to train" in caplog.text
    assert not list(tmp_path.iterdir())


def test_a_heading_is_not_left_in_the_text_that_it_must_find():
    text = "# Tools\n\nExport\n---\n\nIt writes a new folder. # That is all there is."
    assert Pieces.of(Passage("id", "Tools > Export", text, 0, 0)).title_and_text[1] == text.rpartition("\n")[2]


def test_too_little_time_or_text_is_refused(space):
    assert "at least 20s" in space.error(f"{ADAPT} plain --budget 5s")
    assert "must be a time" in space.error(f"{ADAPT} plain --budget 5M")
    assert "adapting needs 32" in space.error(f"{ADAPT} plain --corpus_path docs/1.md")
    assert "inside the corpus" in space.error(f"{ADAPT} plain --output_model_path docs/model")


def test_the_map_is_the_plain_formula():
    torch.manual_seed(0)
    weights = bm25_weights([prose(number, 2) for number in range(20)], Terms("none", ()))
    targets, owners = torch.tensor(weights.toarray()).T, [*range(20), *range(10)]
    passages, queries = (F.normalize(torch.randn(count, 6).double()) for count in (20, 30))
    expected = torch.eye(6).double()
    for vectors, wanted, ridge in ((passages, targets, 0.3), (queries, targets[owners], 1)):
        predict = torch.linalg.solve(vectors.T @ vectors + ridge * torch.eye(6), vectors.T @ wanted)
        expected += predict @ predict.T / (passages @ predict).square().sum(1).mean()
    matrix = fit_map(passages, weights, queries, owners)
    torch.testing.assert_close(3 * matrix @ matrix, expected.float())


@given(st.text(st.sampled_from("ab 中。.\n"), max_size=80), st.sampled_from(["", "Title"]))
def test_pieces_hold_the_text_and_pairs_have_two_sides(text, title):
    pieces = Pieces.of(Passage("id", title, text, 0, len(text)))
    assert "".join(pieces.sentences).replace(" ", "") == "".join(text.split())
    for pair in training_pairs([pieces], 3, random.Random(0)):
        assert pair["question"].strip()
        assert pair["context"].strip()
