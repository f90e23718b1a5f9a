"""No command changes a file that it reads, and none deletes an earlier result unasked."""

import random
import shutil

import pytest
import torch

import tencentpretrain
from tencentpretrain.commands import COMMANDS
from tencentpretrain.config.options import merged_options
from tencentpretrain.errors import InputError
from tests import media
from tests.support import Workspace, documents, long_except, table

PRETRAIN = "pretrain --config_path config.json --batch_size 4 --total_steps 4 --save_checkpoint_steps 2"
TUNE = "finetune classifier --train_path train.tsv --dev_path dev.tsv --epochs_num 1 --seq_length 16 --warmup 0"
INDEX = "build_index --load_model_path base-4 --evidence_path passages.tsv --seq_length 16"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("made"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(space.folder)
        space.dataset()
        space.config()
        space.write("train.tsv", table(16))
        space.write("dev.tsv", table(8, 1))
        space.write("lines.txt", "red [MASK] blue\n")
        space.write("texts/a.txt", documents())
        space.write("passages.tsv", "text\nred green\ncat dog\n")
        space.run(f"{PRETRAIN} --output_model_path base --split 8,2")
        space.run(f"{TUNE} --pretrained_model_path base-4 --output_model_path tuned")
        space.run(f"{TUNE} --pretrained_model_path base-4 --output_model_path adapter --use_lora")
        space.run(f"{INDEX} --index_path index")
    return space.folder


@pytest.fixture
def space(space, made):
    shutil.copytree(made, space.folder, dirs_exist_ok=True)
    adapter = space.weights("adapter")  # Its base must be the copy.
    adapter._metadata["tencentpretrain"]["base"]["path"] = str(space.folder / "base-4")
    torch.save(adapter, space.folder / "adapter")
    return space


def contents(folder, pattern="*"):
    files = (path for path in folder.rglob(pattern) if path.is_file() and path.name != "lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


# Each command, its flag for an output, and every file that it reads.
USES = [
    ("build_vocab --corpus_path texts --delimiter space", "output_path", "texts/a.txt"),
    ("preprocess --corpus_path texts --vocab_path vocab.txt", "dataset_path", "texts/a.txt vocab.txt"),
    (PRETRAIN, None, "dataset.pt config.json"),
    (f"{TUNE} --pretrained_model_path base-4 --use_lora", "output_model_path", "base-4 train.tsv dev.tsv"),
    ("infer classifier --load_model_path adapter --test_path dev.tsv", "prediction_path", "adapter base-4 dev.tsv"),
    ("extract_features --load_model_path adapter --test_path lines.txt", "prediction_path", "base-4 lines.txt"),
    ("cloze_test --load_model_path base-4 --test_path lines.txt", "prediction_path", "base-4 lines.txt"),
    ("extract_embeddings --load_model_path base-4", "word_embedding_path", "base-4"),
    ("merge_lora --load_model_path adapter", "output_model_path", "adapter base-4"),
    ("average_models --model_list_path base-2 base-4", "output_model_path", "base-2 base-4"),
    ("dynamic_vocab_adapter --old_model_path base-4 --new_vocab_path vocab.txt", "new_model_path", "base-4 vocab.txt"),
    (INDEX, "index_path", "base-4 passages.tsv"),
    ("search --load_model_path base-4 --index_path index --query red --seq_length 16", "output_path", "base-4 index"),
    ("diff_vocab --vocab_1 vocab.txt --vocab_2 lines.txt", None, "vocab.txt lines.txt"),
    ("report base", None, "base.metrics.jsonl base.state/state.pt"),
]


@pytest.mark.parametrize(("command", "output", "inputs"), USES, ids=[use[0].split(" --")[0] for use in USES])
def test_no_command_changes_a_file_that_it_reads_however_it_is_spelled(space, command, output, inputs):
    rng = random.Random(command)
    elsewhere = f"--{output} new" if output else "--output_model_path new" if command == PRETRAIN else ""
    for number, name in enumerate(inputs.split()):
        (space.folder / f"soft{number}").symlink_to(name)
        (space.folder / f"hard{number}").hardlink_to(space.folder / name)
        spellings = [name, f"texts/../{name}", space.folder / name, f"soft{number}", f"hard{number}"]
        before = contents(space.folder)
        assert "--log_path" in space.error(f"{command} {elsewhere} --log_path {rng.choice(spellings)}")
        if output:
            assert "also an input" in space.error(f"{command} --{output} {rng.choice(spellings)}")
        assert contents(space.folder) == before


def test_every_flag_that_names_an_output_says_so():
    for name, command in COMMANDS.items():
        for option in merged_options(command.kinds).values():
            if option.name.endswith("_path") and option.name.startswith(("output", "prediction", "new_model")):
                assert option.writes, (name, option.name)


@pytest.mark.parametrize("ranks", long_except(["", "--world_size 2"], ""))
def test_a_log_is_withdrawn_from_a_text_that_turns_out_to_be_an_input(space, ranks):
    space.run(f"{TUNE} --pretrained_model_path base-4 --output_model_path m --batch_size 4 --stop_at_step 1")
    before = contents(space.folder)
    assert "also an input" in space.error(
        f"finetune classifier --output_model_path m --resume --log_path dev.tsv {ranks}"
    )
    assert contents(space.folder) == before


def test_a_log_is_no_other_output_and_joins_no_corpus(space):
    before = contents(space.folder)
    assert "also an output" in space.error(f"{PRETRAIN} --output_model_path m --log_path m.metrics.jsonl")
    assert "no text file" in space.error("info dataset.pt --log_path tuned")
    assert "also an input" in space.error(
        "preprocess --corpus_path texts --vocab_path vocab.txt --log_path texts/b.txt"
    )
    assert contents(space.folder) == before


def test_an_image_that_a_table_lists_is_an_input_even_if_bad_rows_are_skipped(space):
    space.write("images.tsv", media.table(space, ("label", "path")))
    before = contents(space.folder)
    flags = "--corpus_path images.tsv --data_processor vit --skip_bad_rows --dataset_path media/3.png"
    assert "also an input" in space.error(f"preprocess {flags}")
    assert contents(space.folder) == before


def test_a_run_does_not_save_over_its_dataset_or_its_start(space):
    shutil.copy("dataset.pt", "ds-4")
    before = contents(space.folder)
    assert "ds-4: is also an input" in space.error(f"{PRETRAIN} --dataset_path ds-4 --output_model_path ds")
    for flags in ("base-2 --keep_checkpoints 1", "base-2 --overwrite", "base-best --split 8,2"):
        assert "also an input" in space.error(f"{PRETRAIN} --output_model_path base --pretrained_model_path {flags}")
    with pytest.raises(InputError, match="also an input"):
        tencentpretrain.pretrain(config_path="config.json", dataset_path="ds-4", output_model_path="ds", total_steps=4)
    assert contents(space.folder) == before


def test_a_run_may_start_from_a_checkpoint_of_its_own_name_that_it_does_not_write(space):
    before = contents(space.folder, "base-4")
    flags = "--output_model_path base --pretrained_model_path base-4 --keep_checkpoints 1 --total_steps 3"
    space.run(f"{PRETRAIN} {flags}")
    assert contents(space.folder, "base-4") == before | {"base.earlier-1/base-4": before["base-4"]}


def test_a_finished_run_is_moved_aside_whole_and_can_go_on_there(space):
    space.write("base-2024", "notes of another kind")
    before = {name: data for name, data in contents(space.folder).items() if name.startswith("base")}
    notes = before.pop("base-2024")
    assert "is now in base.earlier-1" in space.run(f"{PRETRAIN} --output_model_path base --total_steps 1").log
    assert contents(space.folder / "base.earlier-1") == before
    assert (space.folder / "base-2024").read_bytes() == notes
    assert "is now in base.earlier-2" in space.run(f"{PRETRAIN} --output_model_path base").log
    assert "at step 4" in space.run("pretrain --output_model_path base.earlier-1/base --resume --total_steps 5").log
    space.run(f"{PRETRAIN} --output_model_path base --overwrite")
    assert not (space.folder / "base.earlier-3").exists()


@pytest.mark.parametrize("start", ["base-4", "tuned"])
def test_fine_tuning_keeps_the_model_that_it_replaces(space, start):
    before = {name: data for name, data in contents(space.folder).items() if name.startswith("tuned")}
    space.run(f"{TUNE} --pretrained_model_path {start} --output_model_path tuned --seed 1")
    assert contents(space.folder / "tuned.earlier-1") == before
    assert (space.folder / "tuned").read_bytes() != before["tuned"]


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("build_index --evidence_path passages.tsv --seq_length 16 --load_model_path {} --index_path", "index"),
        ("average_models --model_list_path {} base-best --output_model_path", "tuned"),
    ],
)
def test_another_result_is_moved_aside_unless_it_is_the_same_or_overwritten(space, command, output):
    before = (space.folder / output).read_bytes()
    assert f"{output}.earlier-1" in space.run(f"{command.format('base-2')} {output}").log
    space.run(f"{command.format('base-2')} {output}")
    space.run(f"{command.format('base-4')} {output} --overwrite")
    assert [path.read_bytes() for path in space.folder.glob(f"{output}.earlier-*/*")] == [before]


def test_one_output_does_not_replace_another(space):
    folds = "finetune classifier_cv --pretrained_model_path base-4 --train_path train.tsv --output_model_path cv"
    assert "is a fold's model" in space.error(f"{folds} --train_features_path cv-fold_1")
    infer = "infer classifier_cv --load_model_path cv --test_path dev.tsv --test_features_path same"
    assert "two outputs" in space.error(f"{infer} --prediction_path texts/../same")


def test_the_demo_keeps_a_run_that_it_finds_in_its_folder(space):
    space.run(f"{PRETRAIN} --output_model_path mine/model --split 8,2")
    before = contents(space.folder / "mine")
    space.run("demo --output_dir mine --total_steps 2")
    kept = contents(space.folder / "mine") | contents(space.folder / "mine/model.earlier-1")
    assert [name for name, content in before.items() if kept[name] != content] == []


def test_an_earlier_export_is_moved_aside_whole(space):
    space.run("convert_to_huggingface --input_model_path tuned --output_model_path export")
    before = contents(space.folder / "export")
    space.run("convert_to_huggingface --input_model_path base-4 --output_model_path export")
    assert contents(space.folder / "export.earlier-1" / "export") == before


@pytest.mark.parametrize("stop", ["", "--stop_at_step 5"])
def test_resuming_ends_with_a_model_although_the_best_was_removed(space, stop):
    tune = (
        f"{TUNE} --pretrained_model_path base-4 --output_model_path m --epochs_num 2 --batch_size 4 --learning_rate 0"
    )
    space.run(f"{tune} {stop}")
    space.write("m", (space.folder / "m").read_bytes()[:-100])
    assert "m: cannot be read" in space.error(f"{tune} --resume")
    (space.folder / "m").unlink()
    assert "m is gone" in space.run(f"{tune} --resume").log
    assert len(tencentpretrain.load("m").predict(["red green ."])) == 1


def test_resuming_a_finished_run_saves_its_last_checkpoint_again(space):
    (space.folder / "base-4").rename("moved")
    assert "base-4 is gone" in space.run("pretrain --output_model_path base --resume").log
    space.assert_same_weights("base-4", "moved")


def test_a_log_on_a_full_disk_costs_one_warning_and_not_the_run(space):
    log = space.run(f"{PRETRAIN} --output_model_path m --log_path /dev/full").log
    assert log.count("No space left") == 1 and "Traceback" not in log
    assert (space.folder / "m-4").exists()
