"""Images and speech, through the commands."""

import json
import re
import shutil

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from PIL import Image

from tencentpretrain.checkpoint.image_tokenizer import ImageTokenizer
from tencentpretrain.config import read_model_config
from tencentpretrain.data.example import Example, collate
from tencentpretrain.data.media import audio
from tencentpretrain.data.media.audio import SpecAugment, speech_text
from tencentpretrain.data.media.augment import SUB_POLICIES, auto_augment
from tencentpretrain.data.media.images import read_image
from tencentpretrain.errors import InputError
from tencentpretrain.model_builder import build_model
from tests import media
from tests.support import manual_commands, plain, plan_for, takes_long, untimed

TRAIN = "pretrain --config_path config.json --batch_size 8 --learning_rate 1e-3"
EVERY_STEP = "--image_preprocess crop horizontal_flip color_jitter autoaugment center_crop normalize"


def lines(space, name):
    return (space.folder / name).read_text().splitlines()


def test_workers_change_nothing_and_validation_never_augments(space):
    space.dataset("vit")
    space.config_for("vit")
    train = f"{TRAIN} {EVERY_STEP} --total_steps 8 --split 3,1"
    space.run(f"{train} --output_model_path alone --loader_workers 0")
    space.run(f"{train} --output_model_path helped --loader_workers 2 --stop_at_step 3")
    space.run(f"{train} --output_model_path helped --loader_workers 1 --resume")
    space.assert_same_weights("alone-8", "helped-8")
    assert untimed(space.metrics("alone")) == untimed(space.metrics("helped"))
    loaders = plan_for(f"--config_path config.json {EVERY_STEP} --split 3,1").loaders
    for split in ("train", "valid"):
        first, second = (plain(loaders[split].example(0, np.random.default_rng(seed))) for seed in (0, 1))
        assert (first == second) == (split == "valid")


def test_megatrons_folders_and_flags(space):
    for split, count in (("train", 12), ("val", 3)):
        for number in range(2 * count):
            path = space.write(f"root/{split}/{media.WORDS[number % 2]}/deep/{number}.JPG", b"")
            media.picture(number % 2, number).save(path, "JPEG")
    space.write("root/train/red/Thumbs.db", "junk")
    space.config("vit/megatron", layers_num=1, max_seq_length=None)
    train = f"{TRAIN} --img-dim 16 --patch-dim 4 --num-classes 2 --hidden-dropout 0 --head-lr-mult 2 --total_steps 30"
    train += " --image_preprocess horizontal_flip center_crop normalize"  # The two classes differ in colour.
    log = space.run(f"{train} --data-path root --output_model_path direct").log
    assert "24 train examples" in log
    assert "6 valid examples" in log
    assert "patches/s" in log
    assert space.metrics("direct", "valid")[-1]["acc"] == 1
    space.run("preprocess --data_processor vit --corpus_path root")
    space.run(f"{train} --output_model_path listed")
    space.assert_same_weights("direct-30", "listed-30")
    assert (
        "12 train examples"
        in space.run(f"{train} --data-path root --data-per-class-fraction 0.5 --output_model_path o --dry_run").log
    )
    space.run("infer image_classifier --load_model_path direct-30 --test_path root/val --prediction_path labels.tsv")
    assert lines(space, "labels.tsv") == ["label", *["cat"] * 3, *["red"] * 3]
    tune = "finetune image_classifier --pretrained_model_path direct-30 --output_model_path o"
    assert "holds splits" in space.error(f"{tune} --train_path root --dev_path root")
    assert (
        not plan_for("--pretrained_model_path direct-30 --data-path root --cls_head affine")
        .model()
        .target.cls.linear_2.weight.any()
    )
    (space.folder / "root/val/red").rename("root/val/train")
    assert "6 rows read" in space.run("preprocess --data_processor beit --corpus_path root/val").log


def test_positions_follow_a_new_resolution(space):
    space.dataset("vit")
    space.config_for("vit", max_seq_length=17)
    space.run(f"{TRAIN} --total_steps 2 --output_model_path small")
    table = space.weights("small-2")["embedding.pos.embedding.weight"]
    grid = F.interpolate(table[1:].T.reshape(1, -1, 4, 4), size=(6, 6), mode="bilinear", align_corners=False)
    torch.save(dict(space.weights("small-2")), "bare")
    for flags in ("--pretrained_model_path small-2", "--pretrained_model_path bare --config_path config.json"):
        resized = plan_for(f"{flags} --img_dim 24").model().embedding.pos.embedding.weight
        torch.testing.assert_close(resized, torch.cat([table[:1], grid[0].flatten(1).T]))


@pytest.mark.parametrize("form", ["grey", "16 bits", "rgba", "cmyk", "palette", "rotated"])
def test_an_image_saved_another_way(space, form):
    clean = media.picture(0, 0).convert("L").convert("RGB")
    clean.save("clean.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter clockwise.
    {
        "grey": lambda: clean.convert("L").save("other", "PNG"),
        "16 bits": lambda: Image.fromarray(np.asarray(clean)[..., 0].astype(np.uint16) * 257).save("other", "PNG"),
        "rgba": lambda: clean.convert("RGBA").save("other", "PNG"),
        "cmyk": lambda: clean.convert("CMYK").save("other", "TIFF"),
        "palette": lambda: clean.convert("L").convert("P").save("other", "GIF"),
        "rotated": lambda: clean.transpose(Image.Transpose.ROTATE_90).save("other", "PNG", exif=exif),
    }[form]()
    config = read_model_config("vit/tiny")
    assert np.array_equal(read_image("other", config, None), read_image("clean.png", config, None))


def test_a_recording_saved_another_way(space):
    config, noise = read_model_config("s2t/tiny"), np.random.default_rng(0).normal(0, 0.1, 4000)
    soundfile.write("clean.wav", noise, 8000)
    soundfile.write("stereo.flac", np.stack([noise, noise], axis=1), 8000)
    soundfile.write("fast.wav", np.fft.irfft(np.fft.rfft(noise), 22050) * 22050 / 4000, 44100)
    clean, stereo, fast = (speech_text(name, config, None).media for name in ("clean.wav", "stereo.flac", "fast.wav"))
    np.testing.assert_allclose(stereo, clean, atol=1e-2)
    assert np.abs(fast - clean)[:, :-1].mean() < 0.02  # The top bin is where the resampler's filter falls off.


def test_a_flac_file_with_no_length_in_its_header(space, monkeypatch):
    soundfile.write("whole.flac", np.random.default_rng(0).normal(0, 0.1, (80000, 2)), 8000)
    piped = bytearray((space.folder / "whole.flac").read_bytes())
    piped[22:26] = bytes(4)
    space.write("piped.flac", bytes(piped))
    space.write("cut.flac", bytes(piped[:-500]))
    np.testing.assert_array_equal(audio.open_audio("piped.flac")[0], audio.open_audio("whole.flac")[0])
    with pytest.raises(InputError, match="damaged"):
        audio.open_audio("cut.flac")
    monkeypatch.setattr(audio, "_LONGEST_SECONDS", 9)
    for name in ("piped.flac", "whole.flac"):
        with pytest.raises(InputError, match="over the limit"):
            audio.open_audio(name)


@pytest.mark.parametrize("processor", ["vit", "s2t"])
def test_bad_files_are_named_by_line_or_skipped(space, processor):
    space.dataset(processor)
    suffix = "wav" if processor == "s2t" else "png"
    space.write(f"media/1.{suffix}", (space.folder / f"media/1.{suffix}").read_bytes()[:30])
    (space.folder / f"media/4.{suffix}").unlink()
    line = f"preprocess --data_processor {processor} --corpus_path corpus.txt --vocab_path vocab.txt --processes_num 2"
    assert f"corpus.txt:3: media/1.{suffix}: is damaged" in space.error(line)
    log = space.run(f"{line} --skip_bad_rows").log
    assert f"corpus.txt:6: media/4.{suffix}: no such file" in log
    assert "40 rows read, 38 kept" in log


def test_paths_are_found_beside_the_table_and_after_a_move(space, monkeypatch):
    space.dataset("vit")
    space.config_for("vit")
    (space.folder / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    space.run("preprocess --data_processor vit --corpus_path ../corpus.txt --dataset_path ../far.pt")
    monkeypatch.chdir(space.folder)
    space.run(f"{TRAIN} --dataset_path far.pt --output_model_path far --total_steps 2")
    shutil.move("media", "elsewhere/media")
    shutil.move("dataset.pt", "elsewhere/dataset.pt")
    space.run(f"{TRAIN} --dataset_path elsewhere/dataset.pt --output_model_path moved --total_steps 2")
    space.assert_same_weights("far-2", "moved-2")


def test_every_sub_policy_of_autoaugment_runs():
    image = media.picture(0, 0)
    results = {auto_augment(image, np.random.default_rng(seed)).tobytes() for seed in range(400)}
    assert len(SUB_POLICIES) == 25 < len(results)


def test_specaugment_hides_bands_and_stretches_within_their_limits():
    features = np.random.default_rng(0).normal(size=(50, 20)).astype(np.float32)
    masks = SpecAugment(freq_mask_N=1, freq_mask_F=5, time_mask_N=1, time_mask_T=30, time_mask_p=0.2, mask_value=9)
    hidden = [masks(features, np.random.default_rng(seed)) == 9 for seed in range(200)]
    assert {one.all(0).sum() for one in hidden} == set(range(5))
    assert {one.all(1).sum() for one in hidden} == set(range(10))
    warped = SpecAugment(time_warp_W=8)(np.arange(50.0)[:, None], np.random.default_rng(3))[:, 0]
    assert (warped[0], warped[-1]) == (0, 49)
    assert 0 < np.abs(warped - np.arange(50)).max() < 8


def test_a_short_batch_of_speech_equals_padding_to_max_audio_frames(space):
    config = read_model_config("s2t/tiny", vocab_size=9, exact_speech_length=False, max_audio_frames=200)
    soundfile.write("a.wav", media.sound(0, 1), 8000)
    part, text = build_model(config).embedding.speech, speech_text("a.wav", config, None)
    plainly = F.pad(torch.from_numpy(text.media).T, (0, 200 - len(text.media)))
    for (layer,) in part.conv["conv_layers"]:
        plainly = F.glu(layer(plainly), dim=0)
    fast = part(collate([Example({"src": text}, {})]).streams["src"])
    torch.testing.assert_close(fast, plainly.T[: len(text.media) // 4] * 128**0.5)


def test_long_recordings_are_dropped_with_a_word(space):
    space.dataset("s2t")
    space.config_for("s2t")
    log = space.run(f"{TRAIN} --max_audio_frames 25 --output_model_path out --dry_run").log
    long = sum(soundfile.info(path).duration > 0.27 for path in space.folder.glob("media/*.wav"))
    assert f"{long} recordings are longer than max_audio_frames 25" in log
    assert f"{40 - long} train examples" in log


def test_vilt_shows_another_image_only_under_label_0(space):
    space.dataset("vilt")
    space.config_for("vilt", image_preprocess=["normalize"])
    plan = plan_for("--config_path config.json")
    own = read_image("media/0.png", plan.model_config, None)
    examples = [plan.loaders["train"].example(0, np.random.default_rng(seed)) for seed in range(200)]
    labels = [example.labels["sp"].values[0] for example in examples]
    assert labels == [np.array_equal(example.streams["src"].media, own) for example in examples]
    assert np.mean(labels) == pytest.approx(0.5, abs=0.1)
    assert examples[0].streams["src"].positions.tolist() == [0, 1, 2, 32, 33]


def test_vilt_takes_no_copy_of_the_image_or_the_caption_for_a_wrong_pair(space):
    space.dataset("vilt")
    space.write("copy.png", (space.folder / "media/0.png").read_bytes())
    space.write("pairs.tsv", "text\tpath\nred\tmedia/0.png\nred\tmedia/1.png\ncat\tcopy.png\n")
    space.run("preprocess --corpus_path pairs.tsv --vocab_path vocab.txt --data_processor vilt --seq_length 32")
    space.config_for("vilt")
    loader = plan_for("--config_path config.json").loaders["train"]
    draws = [[loader.example(row, np.random.default_rng(seed)) for seed in range(20)] for row in (0, 1)]
    assert [{example.labels["sp"].values[0] for example in own} for own in draws] == [{1}, {0, 1}]


def test_zero_shot_classification(space):
    space.dataset("clip")
    space.config_for("clip")
    space.run(f"{TRAIN} --output_model_path clip --total_steps 40")
    space.write("test.tsv", media.table(space, ["label", "path"], first=100, count=10))
    flags = "--load_model_path clip-40 --test_path test.tsv --prediction_path labels.tsv --class_names red cat"
    assert "1.0000 (10/10)" in space.run(f"infer zero_shot {flags} --templates '{{}}' '{{}} .'").log
    assert lines(space, "labels.tsv") == ["label", *media.WORDS * 5]
    space.write("test.tsv", "\n".join(lines(space, "test.tsv")[1:]))
    assert "1.0000 (10/10)" in space.run(f"infer zero_shot {flags} --templates '{{}}'").log
    assert "are the same" in space.error(f"infer zero_shot {flags} --class_names zebra giraffe")


@takes_long
def test_from_images_to_a_tokenizer_to_pictures(space):
    space.dataset("dalle")
    space.config_for("dalle", vqgan_model_path=None, dropout=0)
    flags = "--train_path corpus.txt --dev_path media --img_dim 16 --batch_size 4 --epochs_num 10 --learning_rate 5e-4"
    space.run(f"train_image_tokenizer {flags} --output_model_path codes --image_vocab_size 16")
    first, *_, last = space.metrics("codes", "dev")
    assert last["loss"] < first["loss"] / 2
    assert "--vqgan_model_path" in space.error(f"{TRAIN} --output_model_path out")
    space.run(f"{TRAIN} --output_model_path out --total_steps 200 --vqgan_model_path codes")
    space.write("captions.txt", "red\ncat .\n")
    space.run(
        "generate_image --load_model_path out-200 --test_path captions.txt --samples_num 2 --top_k 3 --output_dir pics"
    )
    colours = [np.asarray(Image.open(f"pics/output-{number}.png")).mean((0, 1)) for number in range(4)]
    assert [red > blue for red, _, blue in colours] == [True, True, False, False]
    assert "not the image tokenizer" in space.error(
        "generate_image --load_model_path out-200 --text red --vqgan_model_path vq"
    )
    faces = "generate_talk2face --load_model_path out-200 --samples_num 2"
    space.run(f"{faces} --prompt to_image --text_prefix_path captions.txt")
    assert Image.open("output-1.jpg").size == (16, 16)
    assert len(space.run(f"{faces} --image_prefix_path media/0.png").out.splitlines()) == 2


class Taming:
    """The formulas of taming-transformers' VQGAN with two levels, which draws each weight as it is first asked for."""

    def __init__(self):
        self.weights = {}

    def weight(self, name, *shape):
        return self.weights.setdefault(name, torch.randn(shape) / np.prod(shape[1:]) ** 0.5)

    def conv(self, name, x, width, size=3, **options):
        kernel, bias = self.weight(f"{name}.weight", width, x.shape[1], size, size), self.weight(f"{name}.bias", width)
        return F.conv2d(x, kernel, bias, **{"padding": size // 2} | options)

    def norm(self, name, x):
        return F.group_norm(x, 32, *(self.weight(f"{name}.{part}", x.shape[1]) for part in ("weight", "bias")), 1e-6)

    def block(self, name, x, width):
        inner = self.conv(f"{name}.conv1", F.silu(self.norm(f"{name}.norm1", x)), width)
        inner = self.conv(f"{name}.conv2", F.silu(self.norm(f"{name}.norm2", inner)), width)
        return inner + (x if x.shape[1] == width else self.conv(f"{name}.nin_shortcut", x, width, 1))

    def attend(self, name, x):
        q, k, v = (self.conv(f"{name}.{part}", self.norm(f"{name}.norm", x), 64, 1).flatten(2) for part in "qkv")
        return x + self.conv(f"{name}.proj_out", (v @ (q.mT @ k / 8).softmax(2).mT).view_as(x), 64, 1)

    def middle(self, name, x):
        return self.block(
            f"{name}.mid.block_2", self.attend(f"{name}.mid.attn_1", self.block(f"{name}.mid.block_1", x, 64)), 64
        )

    def encode(self, x):
        x = self.block("encoder.down.0.block.0", self.conv("encoder.conv_in", x, 32), 32)
        x = self.conv("encoder.down.0.downsample.conv", F.pad(x, (0, 1, 0, 1)), 32, stride=2, padding=0)
        x = self.middle("encoder", self.attend("encoder.down.1.attn.0", self.block("encoder.down.1.block.0", x, 64)))
        x = self.conv("quant_conv", self.conv("encoder.conv_out", F.silu(self.norm("encoder.norm_out", x)), 5), 4, 1)
        return torch.cdist(x.flatten(2).mT, self.weight("quantize.embedding.weight", 50, 4)[None]).argmin(2)

    def decode(self, codes):
        x = self.conv("post_quant_conv", self.weights["quantize.embedding.weight"][codes].permute(0, 3, 1, 2), 5, 1)
        x = self.middle("decoder", self.conv("decoder.conv_in", x, 64))
        for number in (0, 1):
            x = self.attend(f"decoder.up.1.attn.{number}", self.block(f"decoder.up.1.block.{number}", x, 64))
        x = self.conv("decoder.up.1.upsample.conv", F.interpolate(x, scale_factor=2), 64)
        x = self.block("decoder.up.0.block.1", self.block("decoder.up.0.block.0", x, 32), 32)
        return self.conv("decoder.conv_out", F.silu(self.norm("decoder.norm_out", x)), 3)


@pytest.mark.parametrize("prefix", ["", "first_stage_model."])
def test_a_taming_transformers_checkpoint(space, prefix):
    import argparse

    torch.manual_seed(0)
    reference, pixels = Taming(), torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8)
    codes = reference.encode(pixels / 127.5 - 1)
    restored = ((reference.decode(codes.view(2, 4, 4)) + 1) * 127.5).clamp(0, 255)
    weights = {prefix + name: tensor for name, tensor in reference.weights.items()} | {"loss.logvar": torch.zeros(1)}
    torch.save({"state_dict": weights, "hyper_parameters": argparse.Namespace(rate=1)}, "last.ckpt")
    shape = {"ch": 32, "ch_mult": [1, 2], "num_res_blocks": 1, "attn_resolutions": [4], "resolution": 8}
    params = {"embed_dim": 4, "n_embed": 50, "ddconfig": shape | {"z_channels": 5, "in_channels": 3, "out_ch": 3}}
    space.write(
        "model.yaml",
        json.dumps({"model": {"params": {"first_stage_config": {"params": params}} if prefix else params}}),
    )
    ours = ImageTokenizer("last.ckpt", "model.yaml")
    assert codes.unique().numel() > 2
    assert torch.equal(ours.encode(pixels), codes)
    torch.testing.assert_close(ours.decode(codes.view(2, 4, 4)).float(), restored, atol=0.6, rtol=0)


def test_librispeech(space):
    for number in range(4):
        soundfile.write(space.write(f"libri/19/198/19-198-{number}.flac", b""), media.sound(0, number), 8000)
    space.write("libri/19/198/19-198.trans.txt", "".join(f"19-198-{number} RED CAT\r\n" for number in range(4)))
    space.run("prepare_librispeech_data --input_path libri --output_file half.tsv --sample_ratio 0.5")
    assert re.fullmatch(r"wav_path(\n\S+\.flac){2}\n", (space.folder / "half.tsv").read_text())
    space.run("prepare_librispeech_data --input_path libri --output_file all.tsv --add_column")
    assert lines(space, "all.tsv")[1].startswith("red cat\t")
    space.vocabulary()
    assert "4 examples" in space.run("preprocess --data_processor s2t --corpus_path all.tsv --vocab_path vocab.txt").log


@pytest.mark.parametrize(
    ("processor", "config", "cause"), [("vit", "bert/tiny --target cls", "patch"), ("cls", "vit/tiny", "word")]
)
def test_a_model_of_another_modality_is_refused(space, processor, config, cause):
    space.dataset(processor)
    assert f"needs the embedding {cause}" in space.error(f"pretrain --output_model_path out --config_path {config}")


def test_the_manuals_commands(space):
    space.vocabulary()
    for name, columns in (
        ("images", ["label", "path"]),
        ("captions", ["text", "path"]),
        ("speech", ["text", "wav_path"]),
    ):
        space.write(f"{name}.tsv", media.table(space, columns, sounds=name == "speech", count=4))
    for line in manual_commands("docs/media.md"):
        space.run(re.sub(r"\b(2500|800|300|64)\b", "2", line))
    assert len(lines(space, "out/heard.txt")) == 4
    assert (space.folder / "out/pictures/output-3.png").exists()
