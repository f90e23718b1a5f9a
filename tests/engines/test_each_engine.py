"""One objective on every engine. `make test-long` adds the whole tables of test_engines.py and test_mesh.py."""

import json

import pytest
import torch

from tests.engines.cases import MODELS, assert_same_run, gradients, prepare_models, pretrain

pytest.importorskip("deepspeed")

# The flags of each engine, and the batch of each of its two ranks.
ENGINES = {
    "ddp": ("", 4),
    **{f"zero{stage}": (f"--deepspeed --deepspeed_config zero{stage}.json", 4) for stage in (2, 3)},
    "fsdp": ("--fsdp", 4),
    "tensor": ("--tensor_model_parallel_size 2", 8),
    "pipeline": ("--pipeline_model_parallel_size 2", 8),
}


def test_two_ranks_give_the_gradient_and_the_resumed_run_of_one_process(space):
    prepare_models(space, {"bert": MODELS["bert"]})
    for stage in (2, 3):
        zero = {"stage": stage, "reduce_bucket_size": 1e4, "stage3_param_persistence_threshold": 0}
        space.write(f"zero{stage}.json", json.dumps({"zero_optimization": zero}))
    space.run(pretrain("bert", 8, "--output_model_path alone"))
    space.run(pretrain("bert", 8, "--output_model_path first --stop_at_step 1"))
    lines = {}
    for name, (flags, batch_size) in ENGINES.items():
        lines[f"{name}_first"] = pretrain("bert", batch_size, f"{flags} --stop_at_step 1")
        lines[name] = pretrain("bert", batch_size, f"{flags} --resume_from_checkpoint {name}_first.state")
    space.results = space.run_on_ranks({name: f"{line} --output_model_path {name}" for name, line in lines.items()}, 2)
    for name in ENGINES:
        assert_same_run(space, name, "alone")
        torch.testing.assert_close(gradients(space, f"{name}_first"), gradients(space, "first"), atol=1e-6, rtol=1e-4)
