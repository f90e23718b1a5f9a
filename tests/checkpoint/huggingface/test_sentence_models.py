"""Folders of sentence-transformers, in and out, against that library."""

import json
from pathlib import Path

import pytest
import torch

import tencentpretrain
from tencentpretrain.errors import InputError
from tests.huggingface_models import random_model, transformers
from tests.support import VOCABULARY, table

library = pytest.importorskip("sentence_transformers")

TEXTS = ["red green blue", "Cat DOG fox .", "owl", "red cat green dog blue fox pink owl grey bee " * 2]
PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
EXPORT = "convert_to_huggingface --output_model_path exported --input_model_path"
MODEL, MODULE, POOLING = "config_sentence_transformers.json", "sentence_bert_config.json", "1_Pooling/config.json"
TOKENIZER = "tokenizer_config.json"
PROMPTS = {"prompts": {"query": "bee ant ", "document": "hen ", "other": "cow . "}, "default_prompt_name": "other"}


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=1e-5, rtol=0)


def save_transformer(model):
    model.save_pretrained("plain")
    vocabulary = {token: at for at, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained("plain")


def change(changes):
    for name, keys in changes.items():
        path = Path("theirs", name)
        path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def save_sentence_model(changes):
    save_transformer(random_model("bert_bare"))
    library.SentenceTransformer("plain").save("theirs", create_model_card=False)
    change(changes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {TOKENIZER: {"model_max_length": 6}},
        {TOKENIZER: {"model_max_length": 6, "truncation_side": "left"}},
        {TOKENIZER: {"model_max_length": 6}, MODULE: {"max_seq_length": 9}},
        {MODULE: {"do_lower_case": True}},
        {MODEL: PROMPTS},
        {MODEL: {"prompts": {"query": "bee "}}},
        *(
            {MODEL: PROMPTS, POOLING: {"pooling_mode": mode, "include_prompt": False}}
            for mode in ("mean", "max", "cls", "lasttoken")
        ),
    ],
    ids=lambda changes: " ".join(key for keys in changes.values() for key in keys),
)
def test_a_key_is_honoured_and_exported(space, changes):
    save_sentence_model(changes)
    space.run(f"{EXPORT} theirs")
    theirs, exported = map(library.SentenceTransformer, ("theirs", "exported"))
    ours = tencentpretrain.load("theirs")
    assert_close(ours.embed(TEXTS), theirs.encode(TEXTS))
    assert_close(ours.embed(TEXTS, passages=True), theirs.encode_document(TEXTS))
    assert_close(exported.encode(TEXTS), theirs.encode(TEXTS))
    assert_close(exported.encode_query(TEXTS), theirs.encode_query(TEXTS))


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (POOLING, "pooling_mode", "weightedmean"),
        (POOLING, "pooling_mode", ["mean", "max"]),
        (MODEL, "truncate_dim", 8),
        (MODULE, "processing_kwargs", {"text": {"add_special_tokens": False}}),
        (MODULE, "key_of_a_later_version", 1),
    ],
)
def test_vectors_that_we_cannot_give_are_refused_by_their_key(space, file, key, value):
    save_sentence_model({file: {key: value}})
    with pytest.raises(InputError, match=key):
        tencentpretrain.load("theirs").embed(TEXTS)
    assert tencentpretrain.load("theirs", pooling="mean").embed(TEXTS).shape == (4, 32)


def build_index(space):
    space.write("passages.tsv", "id\ttext\n" + "".join(f"{at}\t{text}\n" for at, text in enumerate(TEXTS)))
    space.run("build_index --load_model_path theirs --evidence_path passages.tsv --index_path index")


def search(space):
    """The score of each of TEXTS, and the log."""
    result = space.run("search --load_model_path theirs --index_path index --query 'blue fox'")
    scores = {hit["text"]: hit["score"] for hit in map(json.loads, result.out.splitlines())}
    return [scores[text.strip()] for text in TEXTS], result.log


def test_search_uses_the_models_prompts_and_similarity_also_after_tuning(space):
    save_sentence_model({MODEL: PROMPTS})
    theirs = library.SentenceTransformer("theirs")
    queries, passages = theirs.encode_query(["blue fox"]), theirs.encode_document(TEXTS)
    build_index(space)
    assert search(space)[0] == pytest.approx(theirs.similarity(queries, passages)[0].tolist(), abs=1e-3)
    rows = ({"question": question, "positive_ctxs": [{"title": "", "text": text}]} for question, text in PAIRS)
    space.write("train.json", json.dumps(list(rows)))
    flags = "--train_path train.json --epochs_num 1 --learning_rate 1e-9 --output_model_path tuned"
    space.run(f"finetune retriever --pretrained_model_path theirs {flags}")
    tuned = tencentpretrain.load("tuned")
    assert_close(tuned.embed(["blue fox"]), queries)
    assert_close(tuned.embed(TEXTS, passages=True), passages)


def test_an_index_that_was_built_without_the_prompts_is_searched_without_them(space):
    save_sentence_model({MODEL: {"similarity_fn_name": "dot"}})
    build_index(space)
    before, _ = search(space)
    change({MODEL: PROMPTS | {"similarity_fn_name": "cosine"}})
    after, log = search(space)
    assert after == before
    assert "rebuild it" in log


def test_continued_masked_training_keeps_how_vectors_are_made(space):
    save_sentence_model({MODEL: PROMPTS, TOKENIZER: {"model_max_length": 9}})
    space.dataset("mlm", "--vocab_path theirs")
    flags = "--total_steps 2 --batch_size 2 --learning_rate 1e-9"
    space.run(f"pretrain --pretrained_model_path theirs --output_model_path out {flags}")
    expected = library.SentenceTransformer("theirs").encode(TEXTS)
    assert_close(tencentpretrain.load("out-2").embed(TEXTS), expected)
    space.run(f"{EXPORT} out-2")
    assert_close(library.SentenceTransformer("exported").encode(TEXTS), expected)


def test_a_classifier_tuned_from_a_sentence_model_exports_as_a_classifier(space):
    save_sentence_model({MODEL: PROMPTS})
    space.write("table.tsv", table(8))
    tables = "--train_path table.tsv --dev_path table.tsv --epochs_num 1"
    space.run(f"finetune classifier --pretrained_model_path theirs {tables} --output_model_path out")
    space.run(f"{EXPORT} out")
    assert not (space.folder / "exported/modules.json").exists()


def save_cross_encoder(activation):
    config = random_model("bert_classifier").config
    config.num_labels, config.initializer_range = 1, 0.3
    save_transformer(transformers.BertForSequenceClassification(config))
    library.CrossEncoder("plain", activation_fn=activation, max_length=12).save("theirs", create_model_card=False)


@pytest.mark.parametrize("activation", [torch.nn.Identity(), torch.nn.Sigmoid()], ids=str)
def test_a_cross_encoder_scores_pairs_as_its_source(space, activation):
    save_cross_encoder(activation)
    space.run(f"{EXPORT} theirs")
    expected = library.CrossEncoder("theirs").predict(PAIRS)
    assert_close(library.CrossEncoder("exported").predict(PAIRS), expected)
    for folder in ("theirs", "exported"):
        assert_close(tencentpretrain.load(folder).predict(PAIRS), expected)


def test_another_activation_of_a_cross_encoder_is_refused(space):
    save_cross_encoder(torch.nn.Tanh())
    assert "activation_fn" in space.error(f"{EXPORT} theirs")


def save_dense_model(*layers):
    save_transformer(random_model("distilbert"))
    modules = library.sentence_transformer.modules
    dense = [modules.Dense(*sizes, activation_function=act, bias=bias) for *sizes, act, bias in layers]
    model = library.SentenceTransformer(modules=[*library.SentenceTransformer("plain"), *dense, modules.Normalize()])
    model.save("theirs", create_model_card=False)
    return model.encode(TEXTS)


TWO_LAYERS = ((32, 20, torch.nn.Tanh(), True), (20, 8, None, False))


def test_dense_modules_come_in_are_trained_and_go_out(space):
    expected = save_dense_model(*TWO_LAYERS)
    assert_close(tencentpretrain.load("theirs").embed(TEXTS), expected)
    assert_close(tencentpretrain.load("theirs").embed(TEXTS, passages=True), expected)
    space.run(f"{EXPORT} theirs")
    assert_close(library.SentenceTransformer("exported").encode(TEXTS), expected)
    space.write("pairs.tsv", "text_a\ttext_b\n" + "".join(f"{one}\t{other}\n" for one, other in PAIRS[:2]))
    space.write("queries.tsv", "query\tpassage\n" + "".join(f"{one}\t{other}\n" for one, other in PAIRS[:2]))
    for task, rows in (("simcse", "pairs.tsv"), ("retriever", "queries.tsv")):
        flags = f"--train_path {rows} --epochs_num 2 --learning_rate 1e-4 --output_model_path {task}"
        space.run(f"finetune {task} --pretrained_model_path theirs {flags}")
        tuned = tencentpretrain.load(task).embed(TEXTS)
        assert 1e-5 < (tuned - torch.tensor(expected)).abs().max() < 0.2
        space.run(f"{EXPORT} {task} --overwrite")
        assert_close(library.SentenceTransformer("exported").encode(TEXTS), tuned)


def test_dense_modules_are_never_lost_in_silence(space):
    save_dense_model(*TWO_LAYERS)
    assert tencentpretrain.load("theirs", pooling="mean").embed(TEXTS).shape == (4, 32)
    space.write("pairs.csv", "query,passage\nred,blue\ncat,dog\n")
    flags = "--train_path pairs.csv --epochs_num 0 --biencoder_projection_dim 4 --output_model_path wider"
    space.run(f"finetune retriever --pretrained_model_path theirs {flags}")
    assert_close(space.weights("wider")["dense.0.weight"], library.SentenceTransformer("theirs")[2].linear.weight)
    space.dataset("mlm", "--vocab_path theirs")
    space.run("pretrain --pretrained_model_path theirs --output_model_path out --total_steps 1 --batch_size 2")
    with pytest.raises(InputError, match="Dense"):
        tencentpretrain.load("out-1").embed(TEXTS)
    change({"2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Mish"}})
    with pytest.raises(InputError, match="activation_function"):
        tencentpretrain.load("theirs").embed(TEXTS)
