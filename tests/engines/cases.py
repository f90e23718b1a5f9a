"""Tiny runs that every engine must repeat, and how they are compared."""

import re

import pytest

from tests.support import untimed

MODELS = {
    "bert": "bert",
    "lm": "llama2",
    "t5": "t5",
    "pairs": "sbert",
    "ict": "ict",
    "clip": "clip",
    "leader_only": "xlm-roberta",
}
OTHER_MODELS = {"albert": "albert", "gsg": "pegasus", "llm_pretrain": "cnn", "llm_sft": "rnn", "vilt": "vilt"}
TUNE = "finetune classifier --config_path bert.json --vocab_path vocab.txt --train_path train.tsv --dev_path dev.tsv"
TUNE += " --test_path dev.tsv --learning_rate 1e-3 --epochs_num 2 --seq_length 32 --precision fp32"


def pretrain(objective, batch_size, flags=""):
    """Five updates of 8 examples."""
    files = f"--dataset_path {objective}.pt --config_path {objective}.json --split 9,1"
    options = "--total_steps 5 --report_steps 1 --learning_rate 3e-4 --warmup 0 --precision fp32"
    return f"pretrain {files} {options} --batch_size {batch_size} {flags}"


def prepare_models(space, families):
    for objective, family in families.items():
        space.dataset(objective, name=f"{objective}.pt")
        changes = {"target": ["clr"], "projection": True, "feature_size": 7} if family == "sbert" else {}
        path = space.config(f"{family}/tiny", f"{objective}.json", dropout=0, data_processor=objective, **changes)
        path.write_text(
            re.sub(r"\b(128|512)\b", "32", path.read_text())
            .replace('"max_seq_length": 32', '"max_seq_length": 64')
            .replace('"dropout": 0.1', '"dropout": 0')
        )


def assert_same_run(runs, name, reference, suffix="-5"):
    assert runs.results[name].code == 0, runs.results[name].log
    runs.assert_same_weights(f"{name}{suffix}", f"{reference}{suffix}", atol=1e-5)
    for row, expected in zip(untimed(runs.metrics(name)), untimed(runs.metrics(reference)), strict=True):
        assert row.pop("split") == expected.pop("split")
        assert row == pytest.approx(expected, rel=1e-4)


def gradients(runs, name):
    """After one update, Adam's first moment is a tenth of the raw gradient."""
    state = runs.optimizer_state(name)
    assert any(moments["exp_avg"].any() for moments in state.values())
    return {parameter: 10 * moments["exp_avg"] for parameter, moments in state.items()}
