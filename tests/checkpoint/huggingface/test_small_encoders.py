"""The most used small encoders on raw input, against pipelines; and what random ones cannot show in inference."""

import os

import pytest
import torch
from PIL import Image

import tencentpretrain
from tencentpretrain.batch import Batch, Layout, Stream
from tencentpretrain.checkpoint.huggingface import fitting
from tencentpretrain.checkpoint.huggingface.families import str2family
from tencentpretrain.checkpoint.huggingface.standardize import standard_config
from tencentpretrain.config import read_model_config
from tencentpretrain.config.bundled import MODELS_FOLDER
from tencentpretrain.layers.dropout import Dropout
from tests import media
from tests.huggingface_models import load_whole, our_model, random_model, transformers, uneven_inputs
from tests.support import VOCABULARY, table

published = pytest.mark.skipif(not os.environ.get("ALL_MODELS"), reason="a large download; set ALL_MODELS=1")
TINY_CONFIGS = [path for path in sorted(MODELS_FOLDER.glob("*/tiny_config.json")) if path.parent.name != "vqvae"]
TEXTS = [
    'We met (Berlin) and "Siemens".',
    "Angela Merkel's visit to São Paulo, Brazil, was a delight for the U.N. and Coca-Cola!",
    "what a dull, over-long film…\u00a0nobody at Warner Bros liked it",
]


@published
def test_distilbert_classifies_as_the_pipeline():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    theirs = transformers.pipeline("text-classification", name, top_k=None)(TEXTS)
    for ours, own in zip(tencentpretrain.load(f"hf:{name}").predict(TEXTS, scores=True), theirs, strict=True):
        assert ours == pytest.approx({one["label"]: one["score"] for one in own}, abs=1e-5)


@published
def test_distilbert_answers_as_transformers_model():
    """transformers 5 has no pipeline for this, so the test spells out what that of version 4 computed."""
    name = "distilbert/distilbert-base-cased-distilled-squad"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    context = "It rained all week. " * 40 + " ".join(TEXTS)
    for question in ("Which city did Angela Merkel visit?", "Who disliked the film?"):
        inputs = tokenizer(question, context, return_tensors="pt", return_token_type_ids=False)
        is_passage = torch.tensor([side == 1 for side in inputs.sequence_ids()])
        hidden = ~is_passage & (torch.arange(len(is_passage)) > 0)
        starts, ends = (one[0].masked_fill(hidden, -1e4).softmax(0) * is_passage for one in model(**inputs).values())
        spans = torch.outer(starts, ends).triu().tril(14)
        first, last = divmod(int(spans.argmax()), len(ends))
        start, end = inputs.token_to_chars(first).start, inputs.token_to_chars(last).end
        score = pytest.approx(spans.max().item(), abs=1e-4)
        (ours,) = tencentpretrain.load(f"hf:{name}").predict([(question, context)], scores=True)
        assert ours == {"answer": context[start:end], "start": start, "end": end, "score": score}


@published
def test_mpnet_embeds_as_sentence_transformers():
    name, texts = "sentence-transformers/all-mpnet-base-v2", [*TEXTS, " ".join(TEXTS) * 12]
    theirs = pytest.importorskip("sentence_transformers").SentenceTransformer(name).encode(texts)
    torch.testing.assert_close(tencentpretrain.load(f"hf:{name}").embed(texts), torch.tensor(theirs), atol=1e-5, rtol=0)


@published
def test_bert_finds_the_pipelines_entities():
    name = "dslim/bert-base-NER"
    theirs = transformers.pipeline("ner", name, aggregation_strategy="first")(TEXTS)
    ours = tencentpretrain.load(f"hf:{name}").entities(TEXTS)
    assert [one["text"] for one in ours[0]] == ["Berlin", "Siemens"]
    for own, other in zip(ours, theirs, strict=True):
        expected = [
            (one["start"], one["end"], one["entity_group"], pytest.approx(one["score"], abs=1e-4)) for one in other
        ]
        assert [(one["start"], one["end"], one["label"], one["score"]) for one in own] == expected


@published
def test_dinov2_embeds_as_the_pipeline(space):
    name = "facebook/dinov2-small"
    media.picture(0, 0, size=(300, 417)).save("photo.jpg")
    theirs = transformers.pipeline("image-feature-extraction", name, pool=True)("photo.jpg")
    ours = tencentpretrain.load(f"hf:{name}").embed(["photo.jpg"])
    torch.testing.assert_close(ours, torch.tensor(theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("origin", ["theirs", "theirs with SwiGLU"])
@torch.no_grad()
def test_dinov2_runs_at_its_processors_size_and_exports_so(space, origin):
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28, "patch_size": 4}
    model = transformers.Dinov2ForImageClassification(
        transformers.Dinov2Config(**sizes, use_swiglu_ffn="SwiGLU" in origin)
    ).eval()
    for weight in model.parameters():
        weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained("theirs")
    processor = '{"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 20}, "crop_size": 16}'
    space.write("theirs/preprocessor_config.json", processor)
    media.picture(0, 0, size=(30, 41)).save("photo.png")
    space.run("convert_to_huggingface --input_model_path theirs --output_model_path exported")
    (ours,) = tencentpretrain.load("theirs").predict(["photo.png"], scores=True)
    for folder in ("theirs", "exported"):
        pixels = transformers.AutoImageProcessor.from_pretrained(folder)(Image.open("photo.png"), return_tensors="pt")
        assert list(ours.values()) == pytest.approx(
            load_whole(folder)(**pixels).logits.softmax(1)[0].tolist(), abs=1e-5
        )
    vectors = model.dinov2(**pixels).pooler_output
    torch.testing.assert_close(tencentpretrain.load("theirs").embed(["photo.png"]), vectors, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["deberta", "deberta_tags", "mpnet"])
def test_gradients_through_distances_are_transformers(space, name):
    theirs = random_model(name)
    theirs.save_pretrained("theirs")
    ours, inputs = our_model("theirs").train(), uneven_inputs(theirs.config)
    for module in ours.modules():
        if isinstance(module, Dropout):
            module.rate = 0.0
    real = inputs["attention_mask"].bool()
    segments = 1 + inputs.get("token_type_ids", 0 * real)
    stream = Stream(inputs["input_ids"][real], segments[real], Layout.of(real.sum(1).numpy()))
    direction = torch.randn(int(real.sum()), 32)
    (ours.states(Batch({"src": stream}, {}), "src") * direction).sum().backward()
    (theirs.base_model(**inputs).last_hidden_state[real] * direction).sum().backward()
    tables = [(ours.embedding.word.embedding, theirs.get_input_embeddings())]
    if name != "mpnet":
        tables.append((ours.encoder.distances.embedding, theirs.base_model.encoder.rel_embeddings))
    for own, other in tables:
        torch.testing.assert_close(own.weight.grad, other.weight.grad, atol=1e-4, rtol=1e-4)


def test_training_says_at_its_start_that_a_model_will_not_export(space):
    random_model("distilbert").save_pretrained("theirs")
    transformers.BertTokenizer(vocab={token: at for at, token in enumerate(VOCABULARY)}).save_pretrained("theirs")
    space.write("table.tsv", table(8))
    line = (
        "finetune classifier --pretrained_model_path theirs --train_path table.tsv --epochs_num 1 --output_model_path"
    )
    assert "cannot be exported" not in space.run(f"{line} plain").log
    space.run("convert_to_huggingface --input_model_path plain --output_model_path exported")
    before = space.run(f"{line} pooled --pooling mean").log.partition("Training a model")[0]
    assert "WARNING] This model cannot be exported" in before
    assert 'pooling "mean"' in before
    assert 'pooling "mean"' in space.error("convert_to_huggingface --input_model_path pooled --output_model_path other")
    space.dataset("lm")
    flags = f"--config_path {space.config('rnn/tiny')} --total_steps 1 --output_model_path rnn"
    assert "cannot be exported" in space.run(f"pretrain {flags}").log.partition("Training a model")[0]


def test_a_new_head_of_many_classes_learns_faster_unless_a_rate_is_given(space):
    random_model("distilbert").save_pretrained("theirs")
    transformers.BertTokenizer(vocab={token: at for at, token in enumerate(VOCABULARY)}).save_pretrained("theirs")
    space.write("table.tsv", "label\ttext_a\n" + "".join(f"{word}\t{word} .\n" for word in VOCABULARY[5:10] * 2))
    line = (
        "finetune classifier --pretrained_model_path theirs --train_path table.tsv --dev_fraction 0 --output_model_path"
    )
    assert "--head_lr_mult 5" in space.run(f"{line} usual --stop_at_step 1").log
    space.run(f"{line} usual --resume")
    space.run(f"{line} spelled --head_lr_mult 5")
    space.assert_same_weights("usual", "spelled")
    assert "head_lr_mult" not in space.run(f"{line} own --learning_rate 2e-5").log


@pytest.mark.parametrize("path", TINY_CONFIGS, ids=lambda path: path.parent.name)
def test_the_quick_check_passes_no_family_that_the_export_would_refuse(path):
    config = standard_config(read_model_config(str(path), vocab_size=50, labels_num=2))
    fitting_ones = [family for family in str2family.values() if fitting._plainly_fits(family, config)]
    assert not any(fitting._misfits(family, config) for family in fitting_ones)
    assert fitting_ones or path.parent.name not in ("bert", "gpt2")
