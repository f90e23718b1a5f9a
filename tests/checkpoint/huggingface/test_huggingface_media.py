"""ViT, CLIP and Speech2Text against transformers, from the same file to the same logits, in and out."""

import json

import pytest
import soundfile
import torch
from PIL import Image

from tencentpretrain.checkpoint import load_weights, read_checkpoint
from tencentpretrain.config import ModelConfig, TokenizerConfig
from tencentpretrain.data.example import collate, join, seq2seq_example
from tencentpretrain.data.media.audio import speech_text
from tencentpretrain.model_builder import build_model
from tencentpretrain.tokenizers import load_tokenizer
from tests import media
from tests.support import documents

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGES = [f"media/{number}.png" for number in range(4)]
TRAIN = "pretrain --config_path config.json --total_steps 10 --batch_size 8 --output_model_path ours"


def saved(model, folder, *others):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name and "weight" in name), std=0.2)
    for part in (model, *others):
        part.save_pretrained(folder)
    return folder


def our_logits(space, command):
    space.write("test.tsv", media.table(space, ["path"], count=4))
    space.run(f"infer {command} --test_path test.tsv --prediction_path logits.tsv --output_logits")
    rows = (space.folder / "logits.tsv").read_text().splitlines()[1:]
    return torch.tensor([list(map(float, row.split("\t")[1].split())) for row in rows])


def loaded(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model.eval().requires_grad_(False)


def pixels(folder):
    return transformers.AutoImageProcessor.from_pretrained(folder)(list(map(Image.open, IMAGES)), return_tensors="pt")


@pytest.mark.parametrize("origin", ["theirs", "ours"])
def test_vit(space, origin):
    if origin == "theirs":
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(**SIZES, image_size=(8, 12), patch_size=4)
        )
        source = saved(
            model, "theirs", transformers.ViTImageProcessor(size={"height": 8, "width": 12}, image_mean=[0.4, 0.5, 0.6])
        )
    else:
        space.dataset("vit")
        space.config_for("vit")
        space.run(TRAIN)
        source = "ours-10"
    ours = our_logits(space, f"image_classifier --load_model_path {source}")
    space.run(f"convert_to_huggingface --input_model_path {source} --output_model_path exported")
    for folder in {"exported", source} - {"ours-10"}:
        theirs = loaded(transformers.AutoModelForImageClassification, folder)(**pixels(folder)).logits
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("origin", ["theirs", "ours"])
def test_clip(space, origin):
    space.dataset("clip")
    space.config_for("clip")
    space.run(TRAIN)
    space.run("convert_to_huggingface --input_model_path ours-10 --output_model_path exported")
    source, tokenizer = "ours-10", transformers.AutoTokenizer.from_pretrained("exported")
    if origin == "theirs":
        text = SIZES | {"vocab_size": len(tokenizer), "eos_token_id": 3, "bos_token_id": 2}
        config = transformers.CLIPConfig(
            text_config=text, vision_config=SIZES | {"image_size": 8, "patch_size": 4}, projection_dim=6
        )
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
        source = saved(transformers.CLIPModel(config), "theirs", processor, tokenizer)
        space.run("convert_to_huggingface --input_model_path theirs --output_model_path exported")
    ours = our_logits(space, f"zero_shot --load_model_path {source} --class_names red 'cat dog' --templates '{{}} .'")
    for folder in {"exported", source} - {"ours-10"}:
        captions = tokenizer(["red .", "cat dog ."], padding=True, return_tensors="pt")
        theirs = loaded(transformers.CLIPModel, folder)(**captions, **pixels(folder)).logits_per_image
        torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("origin", ["theirs", "ours"])
def test_speech2text(space, origin):
    space.dataset("s2t")
    space.config_for("s2t", sampling_rate=16000)
    source = "ours-10"
    if origin == "theirs":
        stacks = {
            f"{stack}_{name}": size
            for stack in ("encoder", "decoder")
            for name, size in (("layers", 2), ("ffn_dim", 24))
        }
        config = transformers.Speech2TextConfig(
            vocab_size=30, d_model=16, conv_channels=12, input_feat_per_channel=40, **stacks
        )
        source = saved(
            transformers.Speech2TextForConditionalGeneration(config),
            "theirs",
            transformers.Speech2TextFeatureExtractor(40, num_mel_bins=40),
        )
    else:
        space.run(TRAIN)
    space.run(f"convert_to_huggingface --input_model_path {source} --output_model_path exported")
    checkpoint = read_checkpoint(source)
    model = build_model(ModelConfig(**checkpoint.about["config"]), initialize=False).eval()
    load_weights(model, checkpoint)
    recordings = [
        torch.randn(length, generator=torch.Generator().manual_seed(0)).numpy() / 10 for length in (4100, 2900)
    ]
    for number, samples in enumerate(recordings):
        soundfile.write(f"{number}.wav", samples, 16000, "FLOAT")
    texts = [speech_text(f"{number}.wav", model.config, None) for number in (0, 1)]
    ours = model(collate([seq2seq_example(text, join(2, 7, 9, 3)) for text in texts]), predict=True)["lm"].view(
        2, 3, -1
    )
    for folder in {"exported", source} - {"ours-10"}:
        theirs, extractor = (
            loaded(transformers.AutoModelForSpeechSeq2Seq, folder),
            transformers.AutoFeatureExtractor.from_pretrained(folder),
        )
        for samples, text, logits in zip(recordings, texts, ours, strict=True):
            features = torch.from_numpy(text.media)[None]
            torch.testing.assert_close(
                features, extractor(samples, sampling_rate=16000, return_tensors="pt").input_features, atol=2e-3, rtol=0
            )
            torch.testing.assert_close(
                logits, theirs(features, decoder_input_ids=torch.tensor([[2, 7, 9]])).logits[0], atol=1e-4, rtol=1e-4
            )


def test_a_speech2text_tokenizer_comes_along(space):
    space.write("corpus.txt", documents())
    space.run(
        "build_vocab --corpus_path corpus.txt --delimiter sentencepiece --vocab_size 40 --output_path pieces.model"
    )
    pieces = load_tokenizer(TokenizerConfig(spm_model_path="pieces.model")).tokens
    ordered = dict.fromkeys(["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces)])
    space.write("vocab.json", json.dumps({piece: number for number, piece in enumerate(ordered)}))
    theirs = transformers.Speech2TextTokenizer("vocab.json", "pieces.model")
    theirs.save_pretrained("theirs")
    ours = load_tokenizer(TokenizerConfig(vocab_path="theirs"))
    assert [*ours.opening, *ours.encode("red fox."), ours.special("sep")] == theirs("red fox.").input_ids
    assert ours.readable(theirs("red fox.").input_ids) == "red fox."
    speech = transformers.Speech2TextConfig(vocab_size=len(theirs), d_model=16, conv_channels=12, encoder_layers=1)
    transformers.Speech2TextForConditionalGeneration(speech).save_pretrained("theirs")
    space.run("convert_to_huggingface --input_model_path theirs --output_model_path exported")
    assert transformers.AutoTokenizer.from_pretrained("exported")("red fox.") == theirs("red fox.")


def save_vit_with_processor(space, keys):
    saved(transformers.ViTForImageClassification(transformers.ViTConfig(**SIZES, image_size=8, patch_size=4)), "theirs")
    stated = {"image_processor_type": "ViTImageProcessor", "size": 8} | keys
    space.write("theirs/preprocessor_config.json", json.dumps(stated))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"do_rescale": False},
        {"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": [1, 2, 3]},
        {"rescale_factor": 0.01, "do_normalize": False},
        {"resample": 1},
        {"image_processor_type": "DeiTImageProcessor", "size": 11, "crop_size": 8},
        {"image_processor_type": "DeiTImageProcessor", "crop_size": 8},
        {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 11}, "crop_size": 8},
    ],
    ids=str,
)
def test_a_key_of_an_image_processor_is_honoured_and_exported(space, keys):
    save_vit_with_processor(space, keys)
    ours = our_logits(space, "image_classifier --load_model_path theirs")
    space.run("convert_to_huggingface --input_model_path theirs --output_model_path exported")
    for folder in ("theirs", "exported"):
        theirs = loaded(transformers.AutoModelForImageClassification, folder)(**pixels(folder)).logits
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "keys",
    [
        {"do_pad": True},
        {"resample": 9},
        {"image_processor_type": "ConvNextImageProcessor"},
        {"crop_size": 6, "do_center_crop": True},
        {"size": 6, "crop_size": 8, "do_center_crop": True},
    ],
    ids=str,
)
def test_any_other_key_of_an_image_processor_is_refused_by_name(space, keys):
    save_vit_with_processor(space, keys)
    assert next(iter(keys)) in space.error("convert_from_huggingface --input_model_path theirs --output_model_path o")
