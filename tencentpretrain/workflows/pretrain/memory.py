"""Estimate the memory of a process, and find a layout in which that fits a device."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from tencentpretrain.arithmetic import ceil_div
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.engines import choose_engine
from tencentpretrain.engines.mesh.parts import scheduled_batches
from tencentpretrain.engines.prepare import EnginePlan
from tencentpretrain.layers.attention import cpu_trains_plainly
from tencentpretrain.model import Model
from tencentpretrain.workflows.pretrain.plan import PretrainPlan

GIB = 2**30
_SAMPLED_EXAMPLES = 256
_USABLE_SHARE = 0.85  # The allocator and the libraries take the rest of a device.
_MOST_RANKS = 4096
_TENSOR_SIZES = (1, 2, 4, 8)  # Past one machine's devices, the traffic is too slow.
_PIPELINE_SIZES = (1, 2, 4, 8, 16)


class MemoryEstimate:
    """Knows a run's model, on the meta device, and its largest batch."""

    def __init__(self, plan: PretrainPlan, model: Model) -> None:
        self._plan, self._model = plan, model
        config, loader, start = plan.config, plan.loaders["train"], int(plan.length.done.examples)
        sample = loader.batch(plan.order.between(start, start + min(len(loader), _SAMPLED_EXAMPLES)), config.seed)
        longest_example = sum(stream.layout.longest for stream in sample.streams.values())
        self._tokens = config.batch_tokens or config.batch_size * longest_example

    def of(self, engine: EnginePlan) -> dict[str, float]:
        """Return the bytes of the fullest process, by their use."""
        memory = choose_engine(engine.parallel).memory(engine, self._model)
        return memory | {"activations": self._tokens * self._bytes_per_token(engine)}

    def suggest_layout(self, device_bytes: float) -> str:
        """Spell the flags of the simplest layout that fits, on the run's processes or else the fewest more."""
        own = self._plan.run.engine_plan
        ranks = own.shape.ranks
        while ranks <= _MOST_RANKS:
            for flags in _layouts(ranks):
                recomputes = flags.get("checkpoint_activations", False)
                parallel = ParallelConfig(**{name: flags[name] for name in flags.keys() - {"checkpoint_activations"}})
                tuning = dataclasses.replace(own.tuning, recomputes=recomputes)
                plan = dataclasses.replace(own, parallel=parallel, tuning=tuning, deepspeed_file=None)
                engine = choose_engine(parallel)
                if engine.refusal(plan) or engine.model_refusal(plan, self._model.config):
                    continue
                if (size := sum(self.of(plan).values())) <= _USABLE_SHARE * device_bytes:
                    words = (f"--{name}" if value is True else f"--{name} {value}" for name, value in flags.items())
                    return f"{' '.join(words)}, at {size / GIB:.2f} GiB per process"
            ranks *= 2
        return "none; try a smaller --batch_size, with more --accumulation_steps"

    def _bytes_per_token(self, engine: EnginePlan) -> float:
        """What a token leaves for the backward pass, counting every layer as a transformer's."""
        config, shape, keys = self._model.config, engine.shape, self._plan.recipe.config.seq_length
        hidden, dtype = config.hidden_size or 0, engine.hardware.dtype(training=True)
        in_blocks = 4 * hidden + (config.feedforward_size or hidden) * (4 if config.feed_forward == "gated" else 2)
        is_plain = engine.hardware.device.type == "cpu" and cpu_trains_plainly(config.dropout, dtype, keys)
        if config.has_residual_attention or is_plain:
            in_blocks += 2 * (config.heads_num or 0) * keys
        per_layer, stages = 6 * hidden + in_blocks / shape.tensor, engine.parallel.stages
        layers, buffers = config.layers_num or 0, 0
        if stages > 1:  # The first rank runs ahead by so many stages, and each batch has its buffers for the traffic.
            batches, own_stages = (
                scheduled_batches(engine.run.accumulation_steps, engine.parallel),
                stages // shape.pipeline,
            )
            ahead = min(stages + (shape.pipeline - 1 if own_stages > 1 else 0), batches * own_stages)
            layers, buffers = ahead * ceil_div(layers, stages), 2 * batches * own_stages * hidden * 4
        values = layers * hidden + per_layer if engine.tuning.recomputes else layers * per_layer
        return values * dtype.itemsize + buffers


def _layouts(ranks: int) -> Iterator[dict[str, Any]]:
    """Yield flags, from the fastest and simplest on."""
    splits: list[dict[str, Any]] = [{}]
    for pipeline in _PIPELINE_SIZES:
        for tensor in (size for size in _TENSOR_SIZES if ranks % (size * pipeline) == 0 and ranks > 1):
            sizes = {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline}
            sharded = {"fsdp": True} if ranks > tensor * pipeline else {}
            splits.append(sharded | {name: size for name, size in sizes.items() if size > 1})
    for recomputed in ({}, {"checkpoint_activations": True}):
        yield from ({"world_size": ranks, **split, **recomputed} for split in splits[:2])
    for split in splits[2:]:
        yield from ({"world_size": ranks, **split, **own} for own in ({}, {"checkpoint_activations": True}))
