"""The original's flags, configs and tokenizers."""

import json
import re
from pathlib import Path

import pytest
import torch

from tencentpretrain.cli.parser import parse_flags
from tencentpretrain.commands import COMMANDS
from tencentpretrain.config import TokenizerConfig, read_model_config
from tencentpretrain.config.bundled import MODELS_FOLDER, bundled_configs
from tencentpretrain.config.options import REQUIRED, merged_options
from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.model_builder import build_model
from tencentpretrain.tokenizers import load_tokenizer
from tests.support import COMPAT, DATA, ROOT, command_of, long_except, needs_shared

CONFIGS = sorted(COMPAT.glob("configs/*/*.json"))


def reference(name):
    return json.loads((COMPAT / name).read_text()) if COMPAT.is_dir() else {}


@needs_shared
def test_every_script_exists_but_for_the_converters_and_lightgbm():
    missing = [script for script in reference("flags.json") if not (ROOT / script).exists()]
    assert all(re.match(r"scripts/(run_lgb|convert_.*(huggingface|original_tf|llama))", script) for script in missing)


@needs_shared
@pytest.mark.parametrize("script", [script for script in reference("flags.json") if (ROOT / script).exists()])
def test_every_flag_parses_with_the_same_default(script):
    kinds = (*COMMANDS[command_of(script)].kinds, ProcessConfig)
    options = merged_options(kinds)
    for flag, spec in reference("flags.json")[script].items():
        if spec["type"] == "flag":
            assert parse_flags(script, "", kinds, [flag]) in ({flag[2:]: True}, {"precision": "fp16"})
            assert flag == "--fp16" or options[flag[2:]].default is False
            continue
        option = options[flag[2:]]
        for value in spec["choices"] or [1 if spec["default"] in (None, []) else spec["default"]]:
            words = list(map(str, value if isinstance(value, list) else [value]))
            parsed = parse_flags(script, "", kinds, [flag, *words])[option.name]
            assert not option.choices or option.check(parsed), flag
        assert option.is_list or not spec["nargs"], flag
        if spec["required"] or (spec["default"] is None and option.default is REQUIRED):
            continue  # The original cannot run without it either, so there is no default to keep.
        if option.is_list and not isinstance(spec["default"], list):
            assert option.default == (() if spec["default"] is None else (spec["default"],)), flag
        else:
            assert (list(option.default) if option.is_list else option.default) == spec["default"], flag


@needs_shared
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_our_config_of_the_same_name_describes_the_same_model(path):
    ours = MODELS_FOLDER / path.parent.name / path.name
    theirs, mine = (read_model_config(str(file), vocab_size=32000) for file in (path, ours))
    if theirs.encoder == "dual":
        assert [theirs.side(0), theirs.side(1)] == [mine.side(0), mine.side(1)]
    else:
        assert theirs == mine
    assert json.loads(path.read_text()).get("data_processor") == json.loads(ours.read_text()).get("data_processor")


@pytest.mark.parametrize(
    "name", long_except([*bundled_configs(), *map(str, CONFIGS)], *bundled_configs()), ids=lambda name: name[-30:]
)
def test_every_config_builds_on_the_meta_device(name):
    if name == "vqvae/tiny":
        pytest.skip("it describes diffusers' VQModel")
    config = read_model_config(name, vocab_size=32000, labels_num=10)
    if config.encoder == "dual" and config.target == ("mlm",):  # These name no target; their tasks bring one.
        config = read_model_config(name, vocab_size=32000, target="clr")
    with torch.device("meta"):
        parameters = list(build_model(config).parameters())
    assert parameters
    assert all(parameter.is_meta for parameter in parameters)


def test_every_family_has_a_tiny_config():
    families = {name.partition("/")[0] for name in bundled_configs()}
    assert families == {name.partition("/")[0] for name in bundled_configs() if name.endswith("tiny")}


@pytest.mark.parametrize(
    ("name", "vocab_size", "count"), [("gpt2", 50257, 124_439_808), ("llama/7b", 32000, 6_738_415_616)]
)
def test_parameter_counts_are_the_published_ones(name, vocab_size, count):
    with torch.device("meta"):
        model = build_model(read_model_config(name, vocab_size=vocab_size))
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@needs_shared
@pytest.mark.parametrize("name", reference("tokenizers.json").get("tokenizers", ()))
def test_tokenizer(name):
    vectors = reference("tokenizers.json")
    case = vectors["tokenizers"][name]
    files = {key: DATA / "vocab" / Path(path).name for key, path in case["flags"].items() if key.endswith("_path")}
    if not all(path.exists() for path in files.values()):
        pytest.skip("its vocabulary is not among the reference files")
    tokenizer = load_tokenizer(TokenizerConfig(**case["flags"] | files))
    assert len(tokenizer) == case["vocab_size"]
    assert {token: tokenizer.ids[token] for token in case["special_ids"]} == case["special_ids"]
    assert [tokenizer.encode_prompt(text) for text in vectors["strings"]] == case["ids"]
    # The original takes a spelled special token for the token wherever it can, and we do so only in a prompt.
    special = set(case["special_ids"].values()) - {tokenizer.find_special("unk")}
    for text, ids in zip(vectors["strings"], case["ids"], strict=True):
        assert (tokenizer.encode(text) == ids) == special.isdisjoint(ids)


@needs_shared
def test_cased_tokenizer_on_the_pieces_that_the_vectors_show(space):
    """The cased vocabulary is not at hand. Its longest matches are the same in any part of it that holds them."""
    vectors = reference("tokenizers.json")
    expected = vectors["tokenizers"]["bert_en_cased"]["tokens"]
    path = space.write("vocab.txt", "\n".join(sorted({"[UNK]", *(token for row in expected for token in row)})))
    tokenizer = load_tokenizer(TokenizerConfig(vocab_path=path, do_lower_case="false"))
    assert [[tokenizer.tokens[number] for number in tokenizer.encode(text)] for text in vectors["strings"]] == expected
