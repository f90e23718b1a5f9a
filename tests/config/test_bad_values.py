"""Whatever a flag, a config key or a keyword holds, a bad value gets one short line."""

import json
import math

import pytest

import tencentpretrain
from tencentpretrain.commands import COMMANDS
from tencentpretrain.config.options import options_of
from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError
from tests.support import Workspace, table

GROUPS = sorted({kind for command in COMMANDS.values() for kind in command.kinds} | {ProcessConfig}, key=repr)
PRETRAIN = "pretrain --config_path config.json --output_model_path new --total_steps 1"


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


NEVER_RIGHT = [math.nan, math.inf, -math.inf, 1e300, -1e300, 10**5000, "a\0b", "\ud800", b"x", nested(5000), [[1]]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("bad_values"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(space.folder)
        space.dataset("mlm")
        space.dataset("lm", name="lm.pt")
        space.write("rows.tsv", table(4))
        common = {"total_steps": 1, "batch_size": 2, "layers_num": 1}
        tencentpretrain.pretrain(
            **common, config_path=space.config_for("lm"), dataset_path="lm.pt", output_model_path="lm"
        )
        tencentpretrain.pretrain(**common, config_path=space.config_for("mlm"), output_model_path="mlm")
        rows = {"train_path": "rows.tsv", "dev_path": "rows.tsv", "epochs_num": 0}
        tencentpretrain.finetune(**rows, pretrained_model_path="mlm-1", output_model_path="classifier")
        yield space


def test_every_declared_option_refuses_bad_values_by_name():
    for kind in GROUPS:
        for name in options_of(kind):
            for value in NEVER_RIGHT:
                with pytest.raises(InputError, match=name) as caught:
                    Settings([kind], {name: value})
                assert len(str(caught.value).encode()) < 500 and "\n" not in str(caught.value)


def test_every_command_refuses_an_empty_output_path():
    for command in COMMANDS.values():
        for option in Settings(command.kinds, {}).options.values():
            if option.writes and not option.is_nullable:
                with pytest.raises(InputError, match=f"{option.name} is empty"):
                    Settings(command.kinds, {option.name: ""})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dataset_path ''", "dataset_path is empty"),
        ("--pretrained_model_path ''", "pretrained_model_path is empty"),
        (f"--output_model_path {'x' * 300}", "output_model_path is too long"),
        ("--total_steps 1e400", "total_steps"),
        ("--learning_rate nan", "learning_rate must be a number"),
        (f"--layers_num {10**22}", "layers_num must be at most"),
        ("--layers_num 1e22", "layers_num"),
        ("--layers_num 4096 --hidden_size 65536 --emb_size 65536", "too many for this machine"),
        ("--encoder lstm --layers_num 4096 --hidden_size 65536", "too many for this machine"),
        ("--plugins ''", "--plugins"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_flag(trained, flags, cause):
    assert cause in trained.error(f"{PRETRAIN} {flags}")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("total_steps", "1e400", "total_steps must be a whole number"),
        ("layers_num", "1e22", "layers_num must be at most"),
        ("seed", "9" * 5000, "digits"),
        ("dataset_path", '"a\\u0000b"', "dataset_path holds a NUL"),
        ("plugin_options", json.dumps(nested(600)), "nested too deeply"),
        ("plugin_options", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda text: text[:16],
)
def test_a_bad_config_key(trained, key, value, cause):
    trained.write("bad.json", f'{{"{key}": {value}}}')
    error = trained.error(f"{PRETRAIN} --config_path bad.json")
    assert "bad.json:1" in error and cause in error


@pytest.mark.parametrize("text", ["", "\0", "a\0b", "\ud800", "red \udcff", "\n", "x" * 5000, "hf:\0"], ids=range(8))
def test_the_api_raises_only_input_errors_whatever_a_string_holds(trained, text):
    classifier, masked, writer = map(tencentpretrain.load, ["classifier", "mlm-1", "lm-1"])
    assert classifier.predict([text]) in (["0"], ["1"])
    assert masked.embed([text]).isfinite().all()
    assert len(masked.fill_mask(f"[MASK] {text}")) == 5
    assert len(writer.generate([f"red {text}"], max_new_tokens=1)) == 1
    for call in [
        lambda: tencentpretrain.load(text),
        lambda: tencentpretrain.load("classifier", task=f"{text}?").predict(["red"]),
        lambda: tencentpretrain.load("classifier", **{text: 1}),
        lambda: tencentpretrain.load("classifier", plugins=[text]),
        lambda: tencentpretrain.finetune(text),
        lambda: tencentpretrain.preprocess(corpus_path=text, vocab_path="vocab.txt", dataset_path="new"),
        lambda: tencentpretrain.preprocess(
            corpus_path="corpus.txt", vocab_path="vocab.txt", dataset_path="new", encoding=f"{text}latin-0"
        ),
        lambda: tencentpretrain.pretrain(config_path=text, output_model_path="new"),
        lambda: tencentpretrain.pretrain(config_path="config.json", output_model_path="new", encoder=text),
        lambda: classifier.predict([{text: "red"}]),
        lambda: writer.generate(["red"], **{text: 1}),
        lambda: masked.fill_mask("[MASK]", topn=text),
        lambda: writer.generate(["red"], temperature=text),
    ]:
        with pytest.raises(InputError) as caught:
            call()
        assert str(caught.value).isprintable() and len(str(caught.value)) < 2000
