"""Give a rank its share of a model that is still on the meta device, one layer at a time."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tencentpretrain.batch import Batch
from tencentpretrain.engines.mesh.deferred import DeferredWeights
from tencentpretrain.engines.mesh.parts import holders_of_weights
from tencentpretrain.engines.mesh.tensor_parallel import split_layers
from tencentpretrain.engines.prepare import EnginePlan
from tencentpretrain.errors import InputError
from tencentpretrain.layers.positions import RelativePositionBias
from tencentpretrain.layers.transformer import TransformerLayer
from tencentpretrain.model import Model
from tencentpretrain.runtime.mesh import Grid
from tencentpretrain.runtime.shards import own_box


class Root(nn.Module):
    """Stands for the model. FSDP gathers the weights outside the transformer layers whenever this is called."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch | None, predict: bool = False, ends_early: bool = False) -> Any:
        """Run the model, or with `ends_early` only the batch's section of the encoder. None runs nothing."""
        if batch is None:
            return None
        return self.model.states(batch, "src") if ends_early else self.model(batch, predict)


class Placement:
    """Makes the weights that this rank holds. Those of other stages stay on the meta device."""

    def __init__(self, model: Model, deferred: DeferredWeights, plan: EnginePlan, grid: Grid) -> None:
        self.root, self._deferred, self._device = Root(model), deferred, plan.hardware.device
        names = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        self._aliases = {own[0]: own for own in names.values()}
        holders = holders_of_weights(model, grid.shape.pipeline, plan.parallel.stages)
        self.holders = {name: holders[parameter] for name, parameter in model.named_parameters()}
        """The ranks of the pipeline that hold each parameter, by its first name."""
        self._unmade = {name: one for name, one in model.named_parameters() if grid.stage in holders[one]}
        if grid.shape.tensor > 1:
            split_layers(model, grid.mesh["tensor"])
            for name in self._aliases:
                self._set(name, model.get_parameter(name))
        for name, parameter in list(model.named_parameters()):
            if name not in self._unmade:  # A builder makes small ones, such as gains, for real.
                self._set(name, nn.Parameter(torch.empty(parameter.shape, device="meta"), parameter.requires_grad))
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, self._value(name, buffer).to(self._device))
        if plan.gathers_weights:
            self._shard(plan, grid)
        self._make("")

    def _shard(self, plan: EnginePlan, grid: Grid) -> None:
        model, mesh = self.root.model, grid.mesh[("replicate", "shard") if grid.shape.replicate > 1 else "shard"]
        narrow = MixedPrecisionPolicy(plan.hardware.dtype(training=True), torch.float32, cast_forward_inputs=False)
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # Nothing writes to one.
        # The layers only list the table of relative positions; their stack uses it.
        tables = [module for module in model.modules() if isinstance(module, RelativePositionBias)]
        listed = {parameter for table in tables for parameter in table.parameters()}
        for prefix, layer in list(model.named_modules()):
            if isinstance(layer, TransformerLayer) and self._make(f"{prefix}."):
                fully_shard(layer, mesh=mesh, mp_policy=narrow, ignored_params=listed)
        self._make("")
        unfit = {one for one in model.parameters() if one.is_meta or one.dim() == 0}
        fully_shard(self.root, mesh=mesh, ignored_params=unfit)

    def _make(self, prefix: str) -> bool:
        """Make this rank's weights whose names begin so, and tell whether there were any."""
        names = [name for name in self._unmade if name.startswith(prefix)]
        for name in names:
            original, outline = self._unmade.pop(name), self.root.model.get_parameter(name)
            value = self._value(name, original)
            share = value[own_box(outline)]
            own = share.to(self._device, copy=share.shape != value.shape, memory_format=torch.contiguous_format)
            self._set(name, nn.Parameter(_placed_like(outline, own), original.requires_grad))
        return bool(names)

    def _value(self, name: str, original: Tensor) -> Tensor:
        if (value := self._deferred.value(original)) is None:
            raise InputError(f"{name} is computed from other weights, so it cannot be built one share at a time")
        return value

    def _set(self, name: str, parameter: nn.Parameter) -> None:
        for alias in self._aliases[name]:
            owner, _, attribute = alias.rpartition(".")
            setattr(self.root.model.get_submodule(owner), attribute, parameter)


def _placed_like(outline: Tensor, own: Tensor) -> Tensor:
    if not isinstance(outline, DTensor):
        return own
    mesh, placements = outline.device_mesh, outline.placements
    return DTensor.from_local(own, mesh, placements, shape=outline.shape, stride=outline.stride())
