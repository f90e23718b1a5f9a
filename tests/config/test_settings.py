"""Which source of a setting wins, and what a declaration decides."""

import itertools
import pickle

import pytest

from tencentpretrain.config import groups
from tencentpretrain.config.options import options_of
from tencentpretrain.config.run import FinetuneConfig, PretrainConfig
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.config.tasks import FoldsConfig
from tencentpretrain.errors import InputError
from tencentpretrain.workflows.resume import inheritable

ADDED = (Source.DEEPSPEED_FILE, Source.DATASET, Source.STORED, Source.DERIVED)


@pytest.mark.parametrize("sources", list(itertools.permutations(ADDED, 2)))
def test_the_stronger_source_wins_whichever_comes_first(sources):
    settings = Settings(groups.PRETRAIN, {})
    for source in sources:
        settings.add(source, {"seed": ADDED.index(source)}, "file")
    assert settings["seed"] == max(map(ADDED.index, sources)) and not settings.is_given("seed")


def test_a_flag_beats_the_config_file_which_beats_what_is_stored(space):
    space.write("config.json", '{"seed": 1, "batch_size": 1}')
    settings = Settings(groups.PRETRAIN, {"config_path": "config.json", "seed": 2})
    settings.add(Source.DERIVED, {"seed": 3, "batch_size": 3}, "file")
    assert (settings["seed"], settings["batch_size"]) == (2, 1)


@pytest.mark.parametrize(("source", "kept"), [(Source.DATASET, 1), (Source.STORED, 2)])
def test_only_among_datasets_does_the_first_value_stay(source, kept):
    settings = Settings(groups.PRETRAIN, {})
    settings.add(source, {"seed": 1}, "first")
    settings.add(source, {"seed": 2}, "second")
    assert settings["seed"] == kept


def test_a_name_that_no_command_has_is_a_fault():
    settings = Settings(groups.PRETRAIN, {})
    for use in (settings.__getitem__, settings.is_given, lambda name: settings.mark_needless([name], "why")):
        with pytest.raises(KeyError, match="batch_sise"):
            use("batch_sise")


def test_a_spawned_rank_still_knows_which_flags_are_required():
    settings = pickle.loads(pickle.dumps(Settings(groups.FINETUNE, {})))
    with pytest.raises(InputError, match="--train_path is required"):
        settings.build(FinetuneConfig)


def test_a_redeclared_flag_keeps_its_rule():
    assert {options_of(kind)["output_model_path"].on_resume for kind in (FinetuneConfig, FoldsConfig)} == {"forget"}
    kept = inheritable(PretrainConfig(output_model_path="out", stop_at_step=3, seed=5))
    assert kept["seed"] == 5 and not {"output_model_path", "stop_at_step"} & kept.keys()
