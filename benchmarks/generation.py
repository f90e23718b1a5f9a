"""Greedy generation in new tokens per second: ours beside transformers' `generate`, on the same model and prompts.

Both run in fp32 on the CPU, with their key-value caches, for a fixed number of tokens. They take turns, and the median
counts. `same_tokens` says whether they wrote the same.
"""

import statistics
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
import transformers
from common import ROOT, Row, new_parser, report

sys.path.insert(0, str(ROOT))

from tencentpretrain.config import groups
from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import SamplingConfig
from tencentpretrain.generation import Request, generate
from tencentpretrain.inference.stored_model import StoredModel

TEXT = (
    "The history of printing begins long before the press, with seals and stamps that were pushed into clay, and it "
    "runs through carved blocks, movable type and steam to the machines that stand in every office today."
)


def seconds_and_result(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def measure(name: str, batch_sizes: list[int], new_tokens: int, rounds: int) -> list[Row]:
    runner = StoredModel(Settings(groups.RUN_MODEL, {"load_model_path": f"hf:{name}"}))
    ours = runner.load(["lm"])
    kind = transformers.AutoModelForSeq2SeqLM if ours.decoder else transformers.AutoModelForCausalLM
    theirs, ids = kind.from_pretrained(name, dtype=torch.float32).eval(), runner.tokenizer.encode(TEXT)
    theirs.generation_config.eos_token_id = None
    start = runner.tokenizer.spec.decoder_start

    def compare(batch_size: int) -> Row:
        prompts = [(ids * 2)[number % len(ids) :][:24] for number in range(batch_size)]  # Even, so the peer pads none.
        requests = [Request(start, new_tokens, one) if ours.decoder else Request(one, new_tokens) for one in prompts]
        options = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0}
        contenders = (
            lambda: generate(ours, requests, SamplingConfig(greedy=True), stop_ids=()),
            lambda: theirs.generate(torch.tensor(prompts), **options)[:, -new_tokens:].tolist(),
        )
        first, *turns = [list(map(seconds_and_result, contenders)) for _ in range(rounds + 1)]
        rates = [batch_size * new_tokens / statistics.median(turn[side][0] for turn in turns) for side in (0, 1)]
        speeds = {"ours": rates[0], "transformers": rates[1], "ratio": rates[0] / rates[1]}
        return {"model": name, "batch": batch_size, **speeds, "same_tokens": first[0][1] == first[1][1]}

    return list(map(compare, batch_sizes))


def main() -> None:
    parser = new_parser(__doc__, text=None)
    parser.add_argument("--models", nargs="+", default=["distilbert/distilgpt2", "google-t5/t5-small"])
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--max_new_tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    shape = arguments.batch_sizes, arguments.max_new_tokens, arguments.rounds
    rows = [row for name in arguments.models for row in measure(name, *shape)]
    report({"results": rows}, {name: version(name) for name in ("torch", "transformers")}, arguments.json)


if __name__ == "__main__":
    main()
