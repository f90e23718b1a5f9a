"""Whole training steps in real tokens per second: ours beside transformers, on the same batches.

4 layers x 256, batch 32 x 128, dropout 0.1, fp32, on the CPU. Each contender lives in a process of its own, so that
its peak memory is its own, and they take turns, so that a busy machine slows all alike. `pretrain.py` takes turns too,
as a command that loads its own data.
"""

import functools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import ROOT, Row, command, new_parser, report, run, training_rate

sys.path.insert(0, str(ROOT))

from tencentpretrain.batch import Batch
from tencentpretrain.config import Settings, settings
from tencentpretrain.pretraining.plan import Plan
from tencentpretrain.training.run_files import RunFiles

SHAPE = {"layers_num": 4, "emb_size": 256, "hidden_size": 256, "feedforward_size": 1024, "heads_num": 4}
RATE = 1e-4
WARM_UP_STEPS = 2

Step = Callable[[], Any]


class Workload(NamedTuple):
    processor: str
    preprocessing: dict[str, Any]
    config: str
    peers: tuple[str, ...]


WORKLOADS = {
    "mlm_full": Workload("mlm", {"full_sentences": True}, "bert/mini", ("BertForMaskedLM", "ModernBERT")),
    "mlm_real": Workload("mlm", {}, "bert/mini", ("BertForMaskedLM", "ModernBERT")),
    "lm_full": Workload("lm", {"full_sentences": True}, "gpt2", ("GPT-2",)),
}


def build_peer(name: str, attention: str, vocab_size: int) -> torch.nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    common = {"vocab_size": vocab_size, "attn_implementation": attention}
    sizes = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4}
    if name == "BertForMaskedLM":
        return transformers.BertForMaskedLM(transformers.BertConfig(**common, **sizes, intermediate_size=1024))
    if name == "GPT-2":
        config = transformers.GPT2Config(**common, **sizes, activation_function="gelu_pytorch_tanh", use_cache=False)
        return transformers.GPT2LMHeadModel(config)
    # Its feed-forward block is gated, so two thirds of the width give the same number of weights.
    dropout = dict.fromkeys(("attention_dropout", "embedding_dropout", "mlp_dropout"), 0.1)
    config = transformers.ModernBertConfig(
        **common, **sizes, **dropout, intermediate_size=680, sparse_prediction=True, pad_token_id=0
    )
    return transformers.ModernBertForMaskedLM(config)


def padded_inputs(batch: Batch) -> dict[str, torch.Tensor]:
    """As transformers takes it: padded to the longest row."""
    stream, ((term, labels),) = batch.streams["src"], batch.labels.items()
    inputs = {"input_ids": stream.layout.pad(stream.ids)}
    if inputs["input_ids"].numel() > stream.layout.tokens:
        inputs["attention_mask"] = stream.layout.pad(torch.ones_like(stream.ids))
    targets = stream.layout.pad(torch.full_like(stream.ids, -100).index_copy(0, labels.rows, labels.values), -100)
    return inputs | {"labels": inputs["input_ids"] if term == "lm" else targets}


@functools.cache
def prepare(contender: str, flags: tuple[tuple[str, Any], ...]) -> tuple[Plan, Callable[[Batch], Step]]:
    """Runs once in the contender's process."""
    given = Settings(settings.PRETRAIN, dict(flags))
    plan = Plan(given, RunFiles(given), torch.device("cpu"))
    if contender == "ours":
        engine = plan.job().engine
        return plan, lambda batch: lambda: engine.update([batch], [batch.tokens], lambda one, model: model(one), RATE)
    model = build_peer(*contender.split(), len(plan.recipe.tokenizer)).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def peer_step(inputs: dict[str, torch.Tensor]) -> None:
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return plan, lambda batch: functools.partial(peer_step, padded_inputs(batch))


def take_turn(contender: str, flags: dict[str, Any], updates: range) -> tuple[float, float]:
    """Tokens per second, and the process's peak memory in MiB."""
    plan, make_step = prepare(contender, tuple(flags.items()))
    batches = [plan.loaders["train"].batch(plan.order.draws(update), plan.config.seed) for update in updates]
    steps = list(map(make_step, batches))
    started = time.perf_counter()
    for step in steps:
        step()
    rate = sum(batch.tokens for batch in batches) / (time.perf_counter() - started)
    return rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def command_rate(flags: dict[str, Any], updates: range) -> float:
    run(command("pretrain.py", **flags, total_steps=updates.stop, report_steps=1, learning_rate=RATE))
    return training_rate(flags["output_model_path"], updates.start)


def measure(name: str, arguments: Any, folder: Path) -> list[Row]:
    workload, dataset = WORKLOADS[name], folder / f"{name}.pt"
    text = {"corpus_path": arguments.corpus_path, "vocab_path": arguments.vocab_path}
    run(
        command(
            "preprocess.py", **text, **workload.preprocessing, dataset_path=dataset, data_processor=workload.processor
        )
    )
    flags = {"dataset_path": dataset, "output_model_path": folder / name, "config_path": workload.config}
    flags |= SHAPE | {"target": workload.processor, "precision": "fp32"}
    peers = [f"{peer} {attention}" for peer in workload.peers for attention in ("sdpa", "eager")]
    spawn = multiprocessing.get_context("spawn")
    pools = {contender: ProcessPoolExecutor(1, spawn) for contender in (*peers, "ours")}
    for contender, pool in pools.items():
        pool.submit(take_turn, contender, flags, range(WARM_UP_STEPS)).result()
    rates: dict[str, list[float]] = {contender: [] for contender in (*pools, "pretrain.py")}
    memory = {}
    updates = range(WARM_UP_STEPS, WARM_UP_STEPS + arguments.steps)
    for _ in range(arguments.rounds):
        for contender, pool in pools.items():
            rate, memory[contender] = pool.submit(take_turn, contender, flags, updates).result()
            rates[contender].append(rate)
        rates["pretrain.py"].append(command_rate(flags, updates))
    for pool in pools.values():
        pool.shutdown()
    medians = {contender: statistics.median(own) for contender, own in rates.items()}
    best_peer = max(medians[peer] for peer in peers)
    return [
        {
            "workload": name,
            "contender": contender,
            "tokens_per_second": rate,
            "ratio_to_best_peer": rate / best_peer,
            "peak_mib": memory.get(contender),
        }
        for contender, rate in medians.items()
    ]


def matmul_peak_gflops(size: int = 2048) -> float:
    matrix, result, best = torch.randn(size, size), torch.empty(size, size), float("inf")
    for _ in range(8):
        started = time.perf_counter()
        torch.mm(matrix, matrix, out=result)
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best / 1e9


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="turns per contender; the median counts")
    parser.add_argument("--steps", type=int, default=4, help="steps per turn")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for name in arguments.workloads for row in measure(name, arguments, Path(folder))]
    facts = {"threads": torch.get_num_threads(), "matmul_peak_gflops": matmul_peak_gflops()}
    report({"results": rows}, facts | {name: version(name) for name in ("torch", "transformers")}, arguments.json)


if __name__ == "__main__":
    main()
