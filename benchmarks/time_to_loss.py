"""Seconds of training to a fixed validation loss: the `fast` configs beside transformers' GPT-2 and BERT.

Both sides share the tokenizer, the rows of 128 tokens, the validation batches (15% masked) and fp32. The baseline
has our parameter count within 10%, no dropout, and AdamW with 10% warm-up and linear decay, on batches of 32, at the
best of four rates on the first seed. Its final loss is the target. Ours gets the shortest run, on a ladder of lengths,
that ends at or below it.

Counting the steps is the slow part, and any device gives the same counts. So `--gpu --json steps.json` can count, and
`--steps_from steps.json` then times each side's steps on this machine, in turns, and multiplies.
"""

import functools
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from common import CHINESE, ENGLISH, ROOT, Row, command, new_parser, padded_inputs, report, run

sys.path.insert(0, str(ROOT))

import tencentpretrain
from tencentpretrain.config import groups
from tencentpretrain.config.settings import Settings
from tencentpretrain.workflows.pretrain.plan import PretrainPlan

CONFIGS = {"lm": "fast/gpt_tiny", "mlm": "fast/bert_tiny"}
CORPORA = {"wikitext": ENGLISH[0], "zh_corpus": CHINESE[0]}
RATES = (1e-3, 2e-3, 4e-3, 8e-3)
RUNG = 2**0.25  # Of the ladder.
TIMED_STEPS, WARM_UP_STEPS, TURNS = 10, 3, 3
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


def train_baseline(flags: Flags, seed: int, rate: float, steps: int, validates: bool = True) -> tuple[float, float]:
    """The final validation loss, and the seconds that the steps after the first few took."""
    import transformers

    transformers.logging.set_verbosity_error()
    device = torch.device("cuda" if "gpu_ranks" in flags else "cpu")
    given = Settings(
        groups.PRETRAIN, flags | {"output_model_path": "unused", "seed": seed, "batch_size": 32, "mask_prob": 0.15}
    )
    plan = PretrainPlan(given, device)
    ours, sizes = sum(one.numel() for one in plan.model().parameters()), plan.model_config
    shape = {"vocab_size": sizes.vocab_size, "num_hidden_layers": sizes.layers_num, "hidden_size": sizes.hidden_size}
    shape |= {"num_attention_heads": sizes.heads_num, "max_position_embeddings": 128}
    if "lm" in sizes.target:
        options = {
            "activation_function": "gelu_pytorch_tanh",
            "use_cache": False,
            "resid_pdrop": 0,
            "embd_pdrop": 0,
            "attn_pdrop": 0,
        }
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **options))
    else:
        options = {
            "intermediate_size": 4 * sizes.hidden_size,
            "hidden_dropout_prob": 0,
            "attention_probs_dropout_prob": 0,
        }
        model = transformers.BertForMaskedLM(transformers.BertConfig(**shape, **options))
    if not 0.9 <= model.num_parameters() / ours <= 1.1:
        sys.exit(f"the baseline has {model.num_parameters()} parameters, and ours {ours}")

    def summed_loss(batch: Any) -> torch.Tensor:
        inputs = padded_inputs(batch.to(device))
        labels = inputs.pop("labels")
        return torch.nn.functional.cross_entropy(
            model(**inputs).logits.flatten(0, 1), labels.flatten(), reduction="sum"
        )

    optimizer = torch.optim.AdamW(model.to(device).parameters(), rate, betas=(0.9, 0.95), fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for step in range(steps):
        if step == WARM_UP_STEPS:
            started = time.perf_counter()
        batch = plan.loaders["train"].batch(plan.order.draws(step), seed)
        (summed_loss(batch) / len(*batch.labels.values())).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    seconds, batches = time.perf_counter() - started, list(plan.loaders["valid"].in_order(32)) if validates else []
    with torch.no_grad():
        total = sum(summed_loss(batch).item() for batch in batches)
    return total / max(1, sum(len(*batch.labels.values()) for batch in batches)), seconds


def train_ours(flags: Flags, seed: int, steps: int, **more: Any) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        output = {"output_model_path": Path(folder, "model"), "log_level": "ERROR", "loader_workers": 0}
        return tencentpretrain.pretrain(**flags | output | more, seed=seed, total_steps=steps)


def steps_to_reach(flags: Flags, seed: int, target: float, guess: int) -> tuple[int, float]:
    """The lowest rung that reaches the target, and its loss."""
    loss_at = functools.cache(lambda rung: train_ours(flags, seed, round(guess * RUNG**rung))[-1]["loss"])
    rung = 0
    while loss_at(rung) > target and rung < 16:
        rung += 2
    while guess * RUNG**rung > 8 and loss_at(rung - 2) <= target:
        rung -= 2
    rung -= loss_at(rung - 1) <= target
    return round(guess * RUNG**rung), loss_at(rung)


def count_steps(flags: Flags, arguments: Any, pool: ProcessPoolExecutor) -> Iterator[Row]:
    first, steps = arguments.seeds[0], arguments.baseline_steps
    sweep = {rate: pool.submit(train_baseline, flags, first, rate, steps) for rate in arguments.rates}
    best = min(sweep, key=lambda rate: sweep[rate].result()[0])
    runs = [sweep[best], *(pool.submit(train_baseline, flags, seed, best, steps) for seed in arguments.seeds[1:])]
    targets = [one.result()[0] for one in runs]
    guess = steps // 6 * 32 // Settings(groups.PRETRAIN, flags)["batch_size"]
    found = [
        pool.submit(steps_to_reach, flags, seed, target, guess)
        for seed, target in zip(arguments.seeds, targets, strict=True)
    ]
    losses = " ".join(f"{rate}:{one.result()[0]:.3f}" for rate, one in sweep.items())
    for seed, target, own in zip(arguments.seeds, targets, found, strict=True):
        row = {"seed": seed, "sweep": losses, "rate": f"{best:g}", "target": target, "baseline_steps": steps}
        yield row | dict(zip(("our_steps", "our_loss"), own.result(), strict=True))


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


def seconds_per_step(flags: Flags) -> tuple[float, float]:
    """Of the baseline and of ours, with the loading of data; the medians of turns."""
    theirs, ours, steps = [], [], WARM_UP_STEPS + TIMED_STEPS
    for _ in range(TURNS):
        theirs.append(train_baseline(flags, 0, RATES[0], steps, validates=False)[1] / TIMED_STEPS)
        rows = train_ours(flags, 0, steps + TIMED_STEPS, report_steps=1, split=None)
        ours.append((rows[-1]["seconds"] - rows[WARM_UP_STEPS - 1]["seconds"]) / (2 * TIMED_STEPS))
    return statistics.median(theirs), statistics.median(ours)


def main() -> None:
    parser = new_parser(__doc__, text=None)
    parser.add_argument("--corpora", nargs="+", default=list(CORPORA), help="those names, or files")
    parser.add_argument("--objectives", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--rates", nargs="+", type=float, default=RATES)
    parser.add_argument("--baseline_steps", type=int, default=800)
    parser.add_argument("--gpu", action="store_true", help="count the steps on a GPU, and time nothing")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, while counting")
    parser.add_argument("--steps_from", type=Path, help="the --json of a run that counted")
    parser.add_argument("--ablations", action="store_true", help="print the ablation table instead")
    arguments = parser.parse_args()
    cases = [(corpus, objective) for corpus in arguments.corpora for objective in arguments.objectives]
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool,
    ):
        flags = {case: prepare(CORPORA.get(case[0], Path(case[0])), case[1], Path(folder)) for case in cases}

        def count(case: tuple[str, str]) -> list[Row]:
            own = flags[case] | ({"gpu_ranks": [0]} if arguments.gpu else {})
            found = ablate(own, arguments.seeds, pool) if arguments.ablations else count_steps(own, arguments, pool)
            return [{"corpus": case[0], "objective": case[1], **row} for row in found]

        if arguments.steps_from:
            rows = [
                row
                for row in json.loads(arguments.steps_from.read_text())["results"]
                if (row["corpus"], row["objective"]) in cases
            ]
        else:
            with ThreadPoolExecutor(len(cases)) as threads:
                rows = [row for own in threads.map(count, cases) for row in own]
        timings = (
            {} if arguments.gpu or arguments.ablations else {case: seconds_per_step(flags[case]) for case in cases}
        )
    for row in rows if timings else ():
        theirs, ours = timings[row["corpus"], row["objective"]]
        row |= {"baseline_seconds": row["baseline_steps"] * theirs, "our_seconds": row["our_steps"] * ours}
        row["ratio"] = row["baseline_seconds"] / row["our_seconds"]
    report({"results": rows}, {name: version(name) for name in ("torch", "transformers")}, arguments.json)


if __name__ == "__main__":
    main()
