"""The dry run's estimate of a rank's memory, beside the peak that torch traces while that rank builds and trains.

The process is rank 0 of a fake process group, and its tensors are fake: they have sizes and no values. So llama2/70b
on 64 ranks runs on a laptop.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from common import ROOT, Row, command, new_parser, report, run
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed._tools.mod_tracker import ModTracker
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

sys.path.insert(0, str(ROOT))

from tencentpretrain.config import groups
from tencentpretrain.config.settings import Settings
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.mesh import arranged, current_grid
from tencentpretrain.workflows.pretrain.memory import GIB, MemoryEstimate
from tencentpretrain.workflows.pretrain.plan import PretrainPlan

CPU = torch.device("cpu")
LAYOUTS = {
    "fsdp": {"fsdp": True, "checkpoint_activations": True},
    "fsdp x tensor 8": {"fsdp": True, "tensor_model_parallel_size": 8},
}


def compare(layout: str, flags: dict[str, Any]) -> Row:
    plan = PretrainPlan(Settings(groups.PRETRAIN, flags | LAYOUTS[layout]), CPU)
    engine_plan = plan.run.engine_plan
    with torch.device("meta"):
        model = plan.model()
    estimated = sum(MemoryEstimate(plan, model).of(engine_plan).values())
    batch = plan.loaders["train"].batch(plan.order.draws(0)[: plan.config.batch_size], 0)
    torch.distributed.init_process_group("fake", rank=0, world_size=flags["world_size"], store=FakeStore())
    # These need values: NumPy's argmax, the sum of the label counts, and the ranks and offsets of a share.
    with (
        arranged(engine_plan.shape, CPU),
        mock.patch("tencentpretrain.layers.logit_chunk._argmax", lambda logits: logits.argmax(1)),
        mock.patch.object(distributed, "add_up", list),
        mock.patch.object(ModTracker, "register_user_hooks"),  # Only the total counts, and a peak per module is slow.
        mock.patch.object(DeviceMesh, "__init__", unset_fake_temporarily()(DeviceMesh.__init__)),
        mock.patch.object(DTensor, "__create_chunk_list__", unset_fake_temporarily()(DTensor.__create_chunk_list__)),
    ):
        _ = current_grid().mesh  # Made of real tensors.
        tracker = MemTracker()
        with FakeTensorMode(allow_non_fake_inputs=True), tracker:
            engine = plan.run.engine_class(engine_plan, plan.model, pretraining=True)
            for number in (1, 2):  # The optimizer's state exists from the second update on.
                engine.update([batch], [0], lambda one, module: module(one), 1e-4, number)
    torch.distributed.destroy_process_group()
    traced = tracker.get_tracker_snapshot("peak")[CPU]["Total"]
    return {"layout": layout, "estimated_gib": estimated / GIB, "traced_gib": traced / GIB, "ratio": estimated / traced}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--config_path", default="llama2/70b")
    parser.add_argument("--world_size", type=int, default=64)
    parser.add_argument("--layers_num", type=int)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        dataset = {"dataset_path": Path(folder, "dataset.pt")}
        text = {"corpus_path": arguments.corpus_path, "vocab_path": arguments.vocab_path}
        run(command("preprocess.py", **text, **dataset, data_processor="lm", full_sentences=True, seq_length=2048))
        given = {name: getattr(arguments, name) for name in ("config_path", "world_size", "layers_num", "precision")}
        flags = {name: value for name, value in given.items() if value is not None}
        flags |= dataset | {"output_model_path": Path(folder, "out"), "batch_size": 1, "total_steps": 2}
        rows = [compare(layout, flags) for layout in arguments.layouts]
    report({"results": rows}, {"model": arguments.config_path, "ranks": arguments.world_size}, arguments.json)


if __name__ == "__main__":
    main()
