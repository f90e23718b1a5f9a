"""Whole training steps in real tokens per second: ours beside transformers, on the same batches.

On the CPU: 4 layers x 256, batch 32 x 128. With --gpu: 12 layers x 768, batch 64 x 512, or 512 sentences. Dropout is
0.1, but for LLaMA and ViT. Each contender lives in a process of its own, for a peak memory of its own. They take turns,
so that a busy machine slows all alike. `pretrain.py` takes turns too, and loads its own data.
"""

import functools
import multiprocessing
import resource
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import DATA, ROOT, Row, new_parser, padded_inputs, report, training_rate

sys.path.insert(0, str(ROOT))

import tencentpretrain
from tencentpretrain.batch import Batch
from tencentpretrain.config import ModelConfig, Settings, settings
from tencentpretrain.pretraining.plan import Plan
from tencentpretrain.training.flops import FlopCounter
from tencentpretrain.training.run_files import RunFiles

RATE = 1e-4
WARM_UP_STEPS = 2
Flags = dict[str, Any]
Step = Callable[[], Any]


class Workload(NamedTuple):
    processor: str
    preprocessing: Flags
    training: Flags
    peers: tuple[str, ...]


FULL, MLM = {"full_sentences": True}, {"config_path": "bert/mini", "target": "mlm"}
WORKLOADS = {
    "mlm_full": Workload("mlm", FULL, MLM, ("BERT", "ModernBERT")),
    "mlm_real": Workload("mlm", {"seq_length": 128}, MLM, ("BERT", "ModernBERT")),
    "lm_full": Workload("lm", FULL, {"config_path": "gpt2"}, ("GPT-2",)),
    "llama": Workload("lm", FULL, {"config_path": "llama2/tiny", "dropout": 0, "max_seq_length": 512}, ("LLaMA",)),
    "t5": Workload("t5", FULL | {"span_masking": True}, {"config_path": "t5/small"}, ("T5",)),
    "vit": Workload("vit", {}, {"config_path": "vit/tiny"}, ("ViT",)),
}


class Turn(NamedTuple):
    tokens_per_second: float
    flops_per_second: float
    peak_mib: float  # On the CPU, above the process as it was before it had a model.


def build_peer(name: str, attention: str, ours: ModelConfig) -> torch.nn.Module:
    import transformers as hf

    hf.logging.set_verbosity_error()
    sizes = {
        "num_hidden_layers": ours.layers_num,
        "hidden_size": ours.hidden_size,
        "num_attention_heads": ours.heads_num,
    }
    sizes |= {
        "vocab_size": ours.vocab_size,
        "attn_implementation": attention,
        "intermediate_size": ours.feedforward_size,
    }
    if name == "BERT":
        return hf.BertForMaskedLM(hf.BertConfig(**sizes))
    if name == "GPT-2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, activation_function="gelu_pytorch_tanh", use_cache=False))
    if name == "LLaMA":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=ours.tie_weights, use_cache=False))
    if name == "ViT":
        return hf.ViTForImageClassification(
            hf.ViTConfig(**sizes, image_size=ours.image_height, patch_size=ours.patch_size, num_labels=ours.labels_num)
        )
    if name == "T5":
        sizes |= {"d_ff": ours.feedforward_size, "num_decoder_layers": ours.decoder_layers_num}
        return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0, use_cache=False))
    # Its feed-forward block is gated, so two thirds of the width give the same number of weights.
    sizes |= dict.fromkeys(("attention_dropout", "embedding_dropout", "mlp_dropout"), 0.1)
    sizes["intermediate_size"] = sizes["intermediate_size"] // 12 * 8
    return hf.ModernBertForMaskedLM(hf.ModernBertConfig(**sizes, sparse_prediction=True, pad_token_id=0))


def peak_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


@functools.cache
def prepare(contender: str, flags: tuple[tuple[str, Any], ...]) -> tuple[Plan, Callable[[Batch], Step], Any, float]:
    """Runs once in the contender's process."""
    name, _, variant = contender.partition(" ")
    given = Settings(
        settings.PRETRAIN, dict(flags) | ({variant: variant == "compile"} if name == "ours" and variant else {})
    )
    plan = Plan(given, RunFiles(given), device := torch.device("cuda:0" if given["gpu_ranks"] else "cpu"))
    with torch.device("meta"):  # This also imports all that either side needs.
        flops = FlopCounter(plan.model())
        torch.optim.AdamW(
            (plan.model() if name == "ours" else build_peer(name, variant, plan.model_config)).parameters()
        )
    idle = peak_mib(device)
    if name == "ours":
        update = plan.job().engine.update
        return (
            plan,
            lambda batch: lambda: update([batch], [batch.tokens], lambda one, model: model(one), RATE, 1),
            flops,
            idle,
        )
    model = build_peer(name, variant, plan.model_config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def peer_step(inputs: dict[str, torch.Tensor]) -> None:
        with plan.engine.hardware.autocast(training=True):
            loss = model(**inputs | ({"labels": inputs["input_ids"]} if name in ("GPT-2", "LLaMA") else {})).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return plan, lambda batch: functools.partial(peer_step, padded_inputs(batch.to(device))), flops, idle


def take_turn(contender: str, flags: Flags, updates: range) -> Turn:
    plan, make_step, flops, idle = prepare(contender, tuple(flags.items()))
    batches = [plan.loaders["train"].batch(plan.order.draws(update), plan.config.seed) for update in updates]
    steps, device = list(map(make_step, batches)), plan.engine.hardware.device
    started = time.perf_counter()
    for step in steps:
        step()
    if device.type == "cuda":
        torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        torch.cuda.empty_cache()  # For the next contender.
    else:
        seconds = time.perf_counter() - started
    return Turn(
        sum(batch.tokens for batch in batches) / seconds, sum(map(flops, batches)) / seconds, peak_mib(device) - idle
    )


def command_turn(flags: Flags, updates: range) -> Turn:
    tencentpretrain.pretrain(
        **flags, total_steps=2 * len(updates), report_steps=len(updates), learning_rate=RATE, log_level="ERROR"
    )
    return Turn(training_rate(flags["output_model_path"], 1), 0, 0)


def make_dataset(name: str, arguments: Any, folder: Path) -> Flags:
    workload, dataset = WORKLOADS[name], folder / f"{name}.pt"
    (special := folder / "special.json").write_text('{"sentinel_token": "[unused1]"}')
    source = {"corpus_path": arguments.corpus_path, "vocab_path": arguments.vocab_path, "special_tokens_map": special}
    source["seq_length"] = 512 if arguments.gpu else 128
    if name == "vit":
        with tarfile.open(arguments.images_path) as archive:
            archive.extractall(folder / "images", filter="data")
        source = {"corpus_path": folder / "images"}
    tencentpretrain.preprocess(
        **source | workload.preprocessing, dataset_path=dataset, data_processor=workload.processor, log_level="ERROR"
    )
    depth, width = (12, 768) if arguments.gpu else (4, 256)
    shape = {
        "layers_num": depth,
        "emb_size": width,
        "hidden_size": width,
        "feedforward_size": 4 * width,
        "heads_num": width // 64,
    }
    shape |= {"decoder_layers_num": depth} if name == "t5" else {"local_kv_heads_num": width // 64}
    device = {"gpu_ranks": (0,), "batch_size": 512 if name in ("mlm_real", "vit") else 64} if arguments.gpu else {}
    return (
        {"dataset_path": dataset, "output_model_path": folder / name, "precision": arguments.precision}
        | shape
        | device
        | workload.training
    )


def measure(name: str, arguments: Any, folder: Path, peak: float) -> list[Row]:
    flags = make_dataset(name, arguments, folder)
    peers = [f"{peer} {kind}" for peer in WORKLOADS[name].peers for kind in arguments.attention]
    ours = ["ours", *(f"ours {variant}" for variant in arguments.variants)]
    pools = {
        contender: ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        for contender in (*peers, *ours, "pretrain.py")
    }
    turns: dict[str, list[Turn]] = {contender: [] for contender in pools}
    updates = range(WARM_UP_STEPS, WARM_UP_STEPS + arguments.steps)
    for warming in [
        pools[contender].submit(take_turn, contender, flags, range(WARM_UP_STEPS)) for contender in (*peers, *ours)
    ]:
        warming.result()
    for round_ in range(arguments.rounds):
        for contender in (*peers, *ours):
            turns[contender].append(pools[contender].submit(take_turn, contender, flags, updates).result())
        if round_ < arguments.command_rounds:
            turns["pretrain.py"].append(pools["pretrain.py"].submit(command_turn, flags, updates).result())
    for pool in pools.values():
        pool.shutdown()
    medians = {
        contender: Turn(*map(statistics.median, zip(*own, strict=True))) for contender, own in turns.items() if own
    }
    best_peer = max(medians[peer].tokens_per_second for peer in peers)
    return [
        {
            "workload": name,
            "contender": contender.replace("ours deterministic", "ours --no_deterministic"),
            "tokens_per_second": turn.tokens_per_second,
            "ratio_to_best_peer": turn.tokens_per_second / best_peer,
            "share_of_matmul_peak": turn.flops_per_second / peak or None,
            "peak_mib": turn.peak_mib or None,
        }
        for contender, turn in medians.items()
    ]


def matmul_peak(device: str, precision: str) -> float:
    """In FLOPs per second."""
    size = 8192 if device == "cuda" else 2048
    matrix, best = (
        torch.randn(size, size, device=device).to(torch.bfloat16 if precision == "bf16" else torch.float32),
        float("inf"),
    )
    for _ in range(8):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--images_path", default=DATA / "images/train.tar.gz", help="an archive with train/<class>/")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--attention", nargs="+", default=["sdpa", "eager"], help="the peers' kinds")
    parser.add_argument(
        "--variants",
        nargs="*",
        default=[],
        choices=("compile", "deterministic"),
        help="ours with that flag turned round",
    )
    parser.add_argument("--rounds", type=int, default=3, help="turns per contender; the median counts")
    parser.add_argument("--command_rounds", type=int, default=3, help="of those, the turns of pretrain.py")
    parser.add_argument("--steps", type=int, default=4, help="steps per turn")
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        peak = matmul_peak("cuda" if arguments.gpu else "cpu", arguments.precision)
        for name in arguments.workloads:
            rows += measure(name, arguments, Path(folder), peak)
            facts = {
                "device": torch.cuda.get_device_name() if arguments.gpu else "cpu",
                "matmul_peak_gflops": peak / 1e9,
            }
            report(
                {"results": rows}, facts | {name: version(name) for name in ("torch", "transformers")}, arguments.json
            )


if __name__ == "__main__":
    main()
