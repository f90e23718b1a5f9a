"""Estimate what the fullest rank holds of a split model, besides activations."""

from collections import defaultdict
from itertools import chain

from tencentpretrain.engines.mesh.parts import Splits, holders_of_weights
from tencentpretrain.engines.prepare import EnginePlan
from tencentpretrain.layers.transformer import TransformerLayer
from tencentpretrain.model import Model


def memory_of_fullest_rank(plan: EnginePlan, model: Model, each: dict[str, float]) -> dict[str, float]:
    """Return bytes by their use. `each` has those of a trained parameter that is not split."""
    shape, width = plan.shape, plan.hardware.dtype(training=True).itemsize
    split = {layer.weight for layer in chain(*Splits.of(model, shape.tensor))}
    sizes = {one: one.numel() / (shape.tensor if one in split else 1) for one in model.parameters()}
    layers = [set(module.parameters()) for module in model.modules() if isinstance(module, TransformerLayer)]
    in_layers = set(chain(*layers))
    ranks = [defaultdict[str, float](float) for _ in range(shape.pipeline)]
    for parameter, holders in holders_of_weights(model, shape.pipeline, plan.parallel.stages).items():
        is_gathered_throughout = plan.gathers_weights and parameter not in in_layers
        for use, size in each.items():
            if use == "weights" or parameter.requires_grad:
                for holder in holders:
                    ranks[holder][use] += size * sizes[parameter] / shape.shard
                    if is_gathered_throughout and use != "optimizer":
                        ranks[holder]["gathered"] += size * sizes[parameter]
    memory = dict(max(ranks, key=lambda own: sum(own.values())))
    if plan.gathers_weights and layers:
        # Going backward, a layer and the next are whole, and the layer's gradient is copied to be sent in fp32.
        largest = max(layers, key=lambda layer: sum(sizes[one] for one in layer))
        whole = sum(sizes[one] * (3 * width + 4 if one.requires_grad else 3 * width) for one in largest)
        memory["gathered"] = memory.get("gathered", 0) + whole
    return memory
