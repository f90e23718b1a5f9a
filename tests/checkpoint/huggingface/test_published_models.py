"""Real models from the Hugging Face hub. The two smallest run wherever they can be had; ALL_MODELS=1 adds the rest."""

import os

import pytest
import torch
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from PIL import Image

import tencentpretrain
from tencentpretrain.config import TokenizerConfig
from tencentpretrain.errors import InputError
from tencentpretrain.files.hub import fetch
from tencentpretrain.tokenizers import load_tokenizer
from tests import media
from tests.huggingface_models import load_whole, our_model, our_outputs, their_outputs, transformers

SMALLEST = ["sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"]
LARGER = ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "distilbert/distilgpt2", "google/flan-t5-small"]
LARGER += ["HuggingFaceTB/SmolLM2-135M-Instruct"]
TEXTS = ["translate English to German: The house is wonderful.", "Hello", "In 1999, Zoë's café cost $3.50 (中文)!  Why"]


def is_hub_unreachable(error):
    """Whether the network or the hub's servers failed, as opposed to a wrong name, a refusal or a fault of ours."""
    while error is not None:
        if isinstance(error, HfHubHTTPError):
            return error.response.status_code >= 500
        # By name, because the releases of huggingface_hub use different HTTP libraries.
        is_network_error = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
        if is_network_error or isinstance(error, OfflineModeIsEnabled):
            return True
        error = error.__cause__
    return False


@pytest.mark.parametrize("name", SMALLEST + LARGER)
def test_ids_logits_export_and_greedy_text_equal_transformers(space, name):
    if name in LARGER and not os.environ.get("ALL_MODELS"):
        pytest.skip("a large download; set ALL_MODELS=1")
    try:
        fetch(f"hf:{name}")
    except InputError as error:
        if is_hub_unreachable(error):
            pytest.skip(str(error))
        raise
    architecture = transformers.AutoConfig.from_pretrained(name).architectures[0]
    theirs = getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32).eval()
    their_tokenizer, tokenizer = (
        transformers.AutoTokenizer.from_pretrained(name),
        load_tokenizer(TokenizerConfig(vocab_path=f"hf:{name}")),
    )
    ids = [tokenizer.frame([tokenizer.encode(text)], 99).ids for text in TEXTS]
    assert ids == their_tokenizer(TEXTS).input_ids
    assert tokenizer.frame(list(map(tokenizer.encode, TEXTS[:2])), 99).ids == their_tokenizer(*TEXTS[:2]).input_ids

    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, ids)), batch_first=True, padding_value=-1)
    inputs = {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}
    if theirs.config.is_encoder_decoder:
        inputs |= {f"decoder_{key}": value.flip(0) for key, value in inputs.items()}
    expected = their_outputs(theirs, inputs)[0]
    torch.testing.assert_close(our_outputs(our_model(f"hf:{name}"), inputs)[0], expected, atol=1e-3, rtol=0)
    space.run(f"convert_to_huggingface --input_model_path hf:{name} --output_model_path exported")
    torch.testing.assert_close(their_outputs(load_whole("exported"), inputs)[0], expected, atol=1e-3, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained("exported")(TEXTS).input_ids == ids

    if architecture.endswith(("Generation", "CausalLM", "LMHeadModel")):
        space.write("prompts.txt", "\n".join(TEXTS))
        script = "generate_seq2seq" if theirs.config.is_encoder_decoder else "generate_lm"
        flags = "--test_path prompts.txt --prediction_path p --greedy --max_new_tokens 20"
        space.run(f"{script} --load_model_path hf:{name} {flags}")
        outputs = (theirs.generate(torch.tensor([one]), do_sample=False, max_new_tokens=20)[0] for one in ids)
        framing = {their_tokenizer.pad_token_id, their_tokenizer.eos_token_id}
        kept = ([number for number in output.tolist() if number not in framing] for output in outputs)
        texts = [their_tokenizer.decode(one).replace("\n", "\\n") for one in kept]
        assert (space.folder / "p").read_text().split("\n")[1::2] == texts


def test_vit_gives_the_same_logits_from_the_same_file(space):
    name = "google/vit-base-patch16-224"
    if not os.environ.get("ALL_MODELS"):
        pytest.skip("a large download; set ALL_MODELS=1")
    space.write("test.tsv", "path\nphoto.jpg\n")
    media.picture(0, 0, size=(300, 417)).save("photo.jpg")
    space.run(
        f"infer image_classifier --load_model_path hf:{name} --test_path test.tsv --prediction_path p --output_logits"
    )
    label, logits = (space.folder / "p").read_text().splitlines()[1].split("\t")
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    theirs = model(
        **transformers.AutoImageProcessor.from_pretrained(name)(Image.open("photo.jpg"), return_tensors="pt")
    ).logits[0]
    assert list(map(float, logits.split())) == pytest.approx(theirs.tolist(), abs=1e-3)
    assert label == model.config.id2label[int(theirs.argmax())]


def test_a_cross_encoder_gives_the_scores_of_its_source():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    if not os.environ.get("ALL_MODELS"):
        pytest.skip("a large download; set ALL_MODELS=1")
    pairs = [("How many live in Berlin?", text) for text in ("Berlin has 3.5 million people.", *TEXTS, "Oh. " * 400)]
    theirs = pytest.importorskip("sentence_transformers").CrossEncoder(name).predict(pairs)
    assert tencentpretrain.load(f"hf:{name}").predict(pairs) == pytest.approx(theirs.tolist(), abs=1e-4)


def test_a_summarizer_whose_tokenizer_is_larger_than_its_table_writes_the_same_text(space):
    name = "facebook/bart-large-cnn"
    if not os.environ.get("ALL_MODELS"):
        pytest.skip("a large download; set ALL_MODELS=1")
    space.write("text.txt", TEXTS[2])
    flags = "--test_path text.txt --prediction_path p --greedy --max_new_tokens 8"
    space.run(f"generate_seq2seq --load_model_path hf:{name} {flags}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    plain = {"num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0, "forced_eos_token_id": None}
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    (ids,) = model.generate(**tokenizer(TEXTS[2], return_tensors="pt"), **plain, max_new_tokens=9)  # With its BOS.
    assert (space.folder / "p").read_text().splitlines()[1] == tokenizer.decode(ids, skip_special_tokens=True)
