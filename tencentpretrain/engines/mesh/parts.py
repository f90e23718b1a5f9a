"""Which parts of a model are split over the tensor axis, and which stage of a pipeline holds each weight."""

import re
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor, nn

from tencentpretrain.arithmetic import ceil_div
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.embeddings.text import WordEmbedding
from tencentpretrain.layers.attention import Attention
from tencentpretrain.layers.feed_forward import FeedForward
from tencentpretrain.layers.positions import RelativePositionBias
from tencentpretrain.model import Model
from tencentpretrain.targets.language_model import TokenTarget


class Splits(NamedTuple):
    """The layers that tensor parallelism splits, by how. Any other runs whole on every rank."""

    by_output: list[nn.Module]
    by_input: list[nn.Module]
    word_tables: list[nn.Module]
    vocabulary_layers: list[nn.Module]

    @classmethod
    def of(cls, model: Model, ranks: int) -> "Splits":
        """Find them in a model."""
        splits = cls([], [], [], [])
        for module in model.modules():
            if isinstance(module, Attention):
                splits.by_output.extend(module.linear_layers)
                splits.by_input.append(module.final_linear)
            elif isinstance(module, FeedForward):
                splits.by_output.extend(filter(None, (module.linear_gate, module.linear_1)))
                splits.by_input.append(module.linear_2)
            elif isinstance(module, RelativePositionBias):
                splits.by_output.append(module.relative_attention_bias)
            elif isinstance(module, WordEmbedding) and _has_rows_for_all(module.embedding.weight, ranks):
                splits.word_tables.append(module.embedding)
            elif isinstance(module, TokenTarget) and _has_rows_for_all(module.vocabulary_layer.weight, ranks):
                splits.vocabulary_layers.append(module.vocabulary_layer)
        return splits


def layers_of_stage(stage: int, stages: int, depth: int) -> range:
    """Deal the layers out evenly. The last stage gets no more than any other, since it also has the heads."""
    return range(ceil_div(stage * depth, stages), ceil_div((stage + 1) * depth, stages))


def holders_of_weights(model: Model, ranks: int, stages: int) -> dict[nn.Parameter, tuple[int, ...]]:
    """Return for each parameter the ranks of a pipeline that use it. Stages go to the ranks in turn."""
    depth, holders = model.config.layers_num or 0, defaultdict(set)
    stage_of_layer = {layer: stage for stage in range(stages) for layer in layers_of_stage(stage, stages, depth)}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if layer := re.match(r"encoder\.transformer\.(\d+)\.", name):
            stage = stage_of_layer[int(layer[1])]
        else:
            stage = stages - 1 if name.startswith(("target.", "encoder.layer_norm.")) else 0
        holders[parameter].add(stage % ranks)
    return {parameter: tuple(sorted(own)) for parameter, own in holders.items()}


def _has_rows_for_all(table: Tensor, ranks: int) -> bool:
    return ceil_div(len(table), ranks) * (ranks - 1) < len(table)


def scheduled_batches(count: int, config: ParallelConfig) -> int:
    """Return how many batches a pipeline runs for an update of `count`. Fillers make up the difference."""
    ranks = config.pipeline_model_parallel_size
    return ceil_div(count, ranks) * ranks if config.stages > ranks else max(count, ranks)
