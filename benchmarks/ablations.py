"""The validation loss of the `fast` configs after a fixed number of rows, with one choice changed at a time."""

import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

from common import CHINESE, ENGLISH, ROOT, Row, command, new_parser, report, run

sys.path.insert(0, str(ROOT))

import tencentpretrain
from tencentpretrain.config import groups
from tencentpretrain.config.settings import Settings

CONFIGS = {"lm": "fast/gpt_tiny", "mlm": "fast/bert_tiny"}
CORPORA = {"wikitext": ENGLISH[0], "zh_corpus": CHINESE[0]}
Flags = dict[str, Any]

ABLATION_ROWS = 3200
ABLATIONS: dict[str, Flags] = {
    "the config": {},
    "AdamW at 2e-3 for Muon": {"optimizer": "adamw", "adam_bias_correction": True, "learning_rate": 2e-3},
    "AdamW at 6e-3 for Muon": {"optimizer": "adamw", "adam_bias_correction": True, "learning_rate": 6e-3},
    "linear schedule": {"scheduler": "linear", "warmup": 0.1},
    "batch 32": {"batch_size": 32},
    "learned positions": {"rotary_position_embedding": False, "embedding": ["word", "pos"]},
    "no QK-norm": {"qk_norm": False},
    "GELU": {"hidden_act": "gelu"},
    "squared ReLU": {"hidden_act": "relu_squared"},
    "random output projections": {"zero_init_outputs": False},
    "logits capped at 15": {"logit_softcap": 15},
    "logits not capped": {"logit_softcap": None},
    "15% masked": {"mask_prob": 0.15},
}


def prepare(corpus: Path, objective: str, folder: Path) -> Flags:
    vocabulary, dataset = folder / f"{corpus.name}.vocab", folder / f"{corpus.name}.{objective}"
    if not vocabulary.exists():
        run(
            command(
                "scripts/build_vocab.py",
                corpus_path=corpus,
                delimiter="wordpiece",
                vocab_size=8192,
                output_path=vocabulary,
            )
        )
    run(
        command(
            "preprocess.py",
            corpus_path=corpus,
            vocab_path=vocabulary,
            data_processor=objective,
            full_sentences=True,
            dataset_path=dataset,
        )
    )
    split = {"split": "96,4", "hold_out": "last"}  # Lines count as documents here, and whole articles are to be unseen.
    return {"dataset_path": dataset, "config_path": CONFIGS[objective], **split, "precision": "fp32"}


def train_ours(flags: Flags, seed: int, steps: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        output = {"output_model_path": Path(folder, "model"), "log_level": "ERROR", "loader_workers": 0}
        return tencentpretrain.pretrain(**flags | output, seed=seed, total_steps=steps)


def ablate(flags: Flags, seeds: list[int], pool: ProcessPoolExecutor) -> Iterator[Row]:
    """Validation loss after the same number of rows, with one choice changed."""
    own = Settings(groups.PRETRAIN, flags)
    runs = {
        name: [
            pool.submit(train_ours, flags | change, seed, ABLATION_ROWS // change.get("batch_size", own["batch_size"]))
            for seed in seeds
        ]
        for name, change in ABLATIONS.items()
        if not change or any(own[key] != value for key, value in change.items())
    }
    for name, started in runs.items():
        losses = [one.result()[-1]["loss"] for one in started]
        yield {"change": name, "loss": f"{statistics.mean(losses):.3f}", "range": f"{max(losses) - min(losses):.3f}"}


def main() -> None:
    parser = new_parser(__doc__, text=None)
    parser.add_argument("--corpora", nargs="+", default=list(CORPORA), help="those names, or files")
    parser.add_argument("--objectives", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    arguments, rows = parser.parse_args(), []
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool,
    ):
        for corpus in arguments.corpora:
            for objective in arguments.objectives:
                flags = prepare(CORPORA.get(corpus, Path(corpus)), objective, Path(folder))
                if arguments.gpu:
                    flags["gpu_ranks"] = [0]
                rows += [
                    {"corpus": corpus, "objective": objective, **row} for row in ablate(flags, arguments.seeds, pool)
                ]
    report({"results": rows}, {"torch": version("torch")}, arguments.json)


if __name__ == "__main__":
    main()
