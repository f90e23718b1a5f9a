"""One epoch of chat tuning and of DPO, beside TRL's trainers: the same model, rows, precision and rows per update.

Each contender is a process of its own, for its peak heap. Its seconds are those of training, with the reference's
scores and without start-up or saving. TRL is tried at several settings, and the ratios are to its best in each respect.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import ROOT, Row, new_parser, report, watch

sys.path.insert(0, str(ROOT))

DATA = ROOT.parent / "shared/data"
# Padding-free batches and packing need FlashAttention, so without a GPU only a batch of one row has no padding.
TRL_SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "chat": {
        "a row at a time": {"per_device_train_batch_size": 1},
        "padded": {},
    },
    "dpo": {
        "a pair at a time, reference first": {"per_device_train_batch_size": 1, "precompute_ref_log_probs": True},
        "padded, with a reference model": {},
    },
}


def run_trl(job: Row) -> float:
    import datasets
    import torch
    import transformers
    import trl

    own = TRL_SETTINGS[job["task"]][job["settings"]]
    batch = own.get("per_device_train_batch_size", job["batch_size"])
    settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": job["batch_size"] // batch} | own
    settings |= {"output_dir": job["output"], "num_train_epochs": 1, "save_strategy": "no", "report_to": "none"}
    settings |= {"max_length": None, "activation_checkpointing": False, "bf16": job["precision"] == "bf16"}
    settings |= {"use_cpu": not torch.cuda.is_available()}
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    given = {
        "train_dataset": datasets.Dataset.from_list(list(map(json.loads, Path(job["rows"]).read_text().splitlines())))
    }
    if job["task"] == "chat":
        trainer = trl.SFTTrainer(model, trl.SFTConfig(**settings, assistant_only_loss=True), **given)
        started = time.perf_counter()
    else:
        started = time.perf_counter()  # It scores the reference as it is made.
        trainer = trl.DPOTrainer(model, args=trl.DPOConfig(**settings), **given)
    trainer.train()
    return time.perf_counter() - started


def run_ours(job: Row) -> float:
    import tencentpretrain
    from tencentpretrain.workflows.finetune import TaskTrainer

    prepare, reference_seconds = TaskTrainer.prepare, []

    def timed(trainer: TaskTrainer) -> None:
        started = time.perf_counter()
        prepare(trainer)
        reference_seconds.append(time.perf_counter() - started)

    TaskTrainer.prepare = timed  # type: ignore[method-assign]
    model = job["model"] if Path(job["model"]).is_dir() else f"hf:{job['model']}"
    flags = {"pretrained_model_path": model, "train_path": job["rows"], "output_model_path": job["output"]}
    flags |= {"epochs_num": 1, "dev_fraction": 0, "precision": job["precision"], "overwrite": True}
    if job["settings"] == "a row at a time":
        flags |= {"batch_size": 1, "accumulation_steps": job["batch_size"]}
    else:
        flags |= {"batch_size": job["batch_size"]}
    return tencentpretrain.finetune(job["task"], **flags)[-1]["seconds"] + sum(reference_seconds)


def measure(job: Row, folder: Path) -> Row:
    job = job | {"output": str(folder / job["side"]), "result": str(folder / "seconds")}
    heap = max(watch([sys.executable, __file__, "--job", json.dumps(job)])["heaps"])
    row = {name: job[name] for name in ("task", "side", "settings")}
    print(row := row | {"seconds": float(Path(job["result"]).read_text()), "heap_mib": heap}, flush=True)
    return row


def main() -> None:
    parser = new_parser(__doc__, text=None)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat_path", type=Path, default=DATA / "chat/train.jsonl")
    parser.add_argument("--dpo_path", type=Path, default=DATA / "preferences/train.jsonl")
    parser.add_argument("--tasks", nargs="+", choices=TRL_SETTINGS, default=list(TRL_SETTINGS))
    parser.add_argument("--rows", type=int, default=8, help="from the start of each file")
    parser.add_argument("--longest_line", type=int, default=4000, help="in characters; padding more may not fit")
    parser.add_argument("--batch_size", type=int, default=4, help="rows per update")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--job", type=json.loads, help="run one contender")
    arguments = parser.parse_args()
    if job := arguments.job:
        Path(job["result"]).write_text(str(run_trl(job) if job["side"] == "TRL" else run_ours(job)))
        return
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for task in arguments.tasks:
            lines = getattr(arguments, f"{task}_path").read_text().splitlines(keepends=True)
            lines = [line for line in lines if len(line) <= arguments.longest_line]
            Path(folder, "rows.jsonl").write_text("".join(lines[: arguments.rows]))
            job = {name: getattr(arguments, name) for name in ("model", "batch_size", "precision")}
            job |= {"task": task, "rows": f"{folder}/rows.jsonl"}
            sides = [("TRL", name) for name in TRL_SETTINGS[task]] + [("ours", "whole"), ("ours", "a row at a time")]
            own = [measure(job | {"side": side, "settings": settings}, Path(folder)) for side, settings in sides]
            best = {name: min(row[name] for row in own if row["side"] == "TRL") for name in ("seconds", "heap_mib")}
            for row in own:
                ratios = {"speed": best["seconds"] / row["seconds"], "memory": row["heap_mib"] / best["heap_mib"]}
                rows.append(row | ratios)
    report({"results": rows}, {"model": arguments.model, "precision": arguments.precision}, arguments.json)


if __name__ == "__main__":
    main()
