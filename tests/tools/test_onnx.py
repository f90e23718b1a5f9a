"""convert_to_onnx: the folder alone, with onnxruntime, gives what the checkpoint gives."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tencentpretrain
from tests import media
from tests.huggingface_models import random_model, transformers
from tests.support import VOCABULARY, table, takes_long

onnxruntime = pytest.importorskip("onnxruntime")

TEXTS = ["red green blue", "cat", "red cat green dog blue fox pink owl grey bee .", "hen ant"]
CONVERT = "convert_to_onnx --output_model_path served --input_model_path"


def save(name):
    random_model(name).save_pretrained("theirs")
    transformers.BertTokenizer(vocab={token: at for at, token in enumerate(VOCABULARY)}).save_pretrained("theirs")


def serve(inputs):
    session = onnxruntime.InferenceSession("served/model.onnx")
    return torch.tensor(session.run(None, {one.name: np.asarray(inputs[one.name]) for one in session.get_inputs()})[0])


def serve_texts(*columns):
    return serve(transformers.AutoTokenizer.from_pretrained("served")(*columns, padding=True, truncation=True))


def assert_same_chances(logits, predicted, atol=1e-5):
    labels = json.loads(Path("served/labels.json").read_text())
    expected = torch.tensor([[row[label] for label in labels] for row in predicted])
    torch.testing.assert_close(logits.softmax(-1), expected, atol=atol, rtol=0)


def test_a_classifier_that_was_trained_here_is_served_in_fp32_and_int8(space):
    space.vocabulary()
    space.write("table.tsv", table(labels=("colour", "животное")))
    flags = f"--config_path {space.config(layers_num=1)} --vocab_path vocab.txt --seq_length 16 --learning_rate 3e-3"
    space.run(f"finetune classifier {flags} --train_path table.tsv --output_model_path model")
    texts = [*TEXTS, "red " * 40]
    predicted = tencentpretrain.load("model").predict(texts, scores=True)
    assert "within" in space.run(f"{CONVERT} model").log
    for count in (1, 2, 5):
        assert_same_chances(serve_texts(texts[:count]), predicted[:count])
    assert str(space.folder).encode() not in (graph := Path("served/model.onnx").read_bytes())
    assert b"site-packages" not in graph
    space.run(f"{CONVERT} model --int8")
    assert_same_chances(serve_texts(texts), predicted, atol=0.03)
    assert b"MatMulInteger" in Path("served/model.onnx").read_bytes()
    assert Path("served.earlier-1/served/model.onnx").read_bytes() == graph


@takes_long
def test_sentence_vectors_are_served_with_their_dense_layer(space):
    library = pytest.importorskip("sentence_transformers")
    save("mpnet_bare")
    tokens = ["[UNK]", "[PAD]", *VOCABULARY[2:]]  # MPNet's PAD is 1.
    transformers.BertTokenizer(vocab={token: at for at, token in enumerate(tokens)}).save_pretrained("theirs")
    modules = library.sentence_transformer.modules
    parts = [*library.SentenceTransformer("theirs"), modules.Dense(32, 8), modules.Normalize()]
    library.SentenceTransformer(modules=parts).save("sentence", create_model_card=False)
    space.run(f"{CONVERT} sentence")
    torch.testing.assert_close(serve_texts(TEXTS), tencentpretrain.load("sentence").embed(TEXTS), atol=1e-5, rtol=0)


@takes_long
@pytest.mark.parametrize(
    "name",
    [f"{family}_classifier" for family in ("roberta", "albert", "modernbert", "distilbert", "electra", "deberta")],
)
def test_a_family_is_served_with_pairs(space, name):
    save(name)
    if name.startswith("roberta"):
        tokens = ["[UNK]", "[PAD]", *VOCABULARY[2:]]
        transformers.BertTokenizer(vocab={token: at for at, token in enumerate(tokens)}).save_pretrained("theirs")
    space.run(f"{CONVERT} theirs")
    predicted = tencentpretrain.load("theirs").predict(list(zip(TEXTS, TEXTS[::-1], strict=True)), scores=True)
    assert_same_chances(serve_texts(TEXTS, TEXTS[::-1]), predicted)


@takes_long
def test_a_tagger_and_a_reader_are_served(space):
    save("bert_tags")
    space.run(f"{CONVERT} theirs")
    (predicted,) = tencentpretrain.load("theirs").predict(TEXTS[2:3], scores=True)
    assert_same_chances(serve_texts(TEXTS)[2, 1:-1], predicted)
    save("distilbert_answers")
    assert "start_logits, end_logits" in space.run(f"{CONVERT} theirs").log


@takes_long
@pytest.mark.parametrize("family", ["ViT", "Dinov2"])
def test_an_image_classifier_is_served(space, family):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    config = getattr(transformers, f"{family}Config")(**sizes, initializer_range=0.3)
    getattr(transformers, f"{family}ForImageClassification")(config).save_pretrained("theirs")
    media.picture(0, 0, size=(30, 41)).save("photo.png")
    space.run(f"{CONVERT} theirs")
    pixels = transformers.AutoImageProcessor.from_pretrained("served")([Image.open("photo.png")] * 3)
    assert_same_chances(serve(pixels), tencentpretrain.load("theirs").predict(["photo.png"] * 3, scores=True))


def test_what_cannot_be_served_is_refused_and_nothing_is_lost(space):
    save("bert")
    assert "--pooling" in space.error(f"{CONVERT} theirs")
    save("t5")
    assert "is no classifier" in space.error(f"{CONVERT} theirs")
    save("bert_classifier")
    assert 'pooling "max"' in space.error(f"{CONVERT} theirs --pooling max")
    assert not Path("served").exists()
    assert "another model" in space.error(f"{CONVERT} theirs --output_model_path theirs")
