"""Carry a position table over to images of another size."""

import logging
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.checkpoint.weights import Checkpoint
from tencentpretrain.config import ModelConfig

logger = logging.getLogger(__name__)


def resized_positions(config: ModelConfig, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Resize the stored tables of patches whose grid differs from the model's. The class token's row stays."""
    if not any("patch.projection" in name for name in checkpoint.tensors):
        return {}
    stored = ModelConfig(**checkpoint.about["config"]) if "config" in checkpoint.about else None
    sides = {"embedding": (config, stored)}
    if config.encoder == "dual":
        before = [stored.side(at) if stored and stored.encoder == "dual" else None for at in (0, 1)]
        sides = {f"embedding.dual.embedding_{at}": (config.side(at), before[at]) for at in (0, 1)}
    tables = {}
    for prefix, (side, stored_side) in sides.items():
        table = checkpoint.tensors.get(name := f"{prefix}.pos.embedding.weight")
        if table is None or not side.reads_only_patches:
            continue
        if stored_side:
            grid = stored_side.patch_grid
        else:  # The original's files do not say their grid, which shows only if the table has another size.
            edge = math.isqrt(len(table) - 1)
            grid = (edge, edge)
            if len(table) == side.max_seq_length or len(table) != 1 + edge * edge:
                continue
        if grid != side.patch_grid:
            message = "%s: positions are resized from %d x %d patches to %d x %d"
            logger.info(message, checkpoint.path, *grid, *side.patch_grid)
            patches = table[1 : 1 + math.prod(grid)].float().T.unflatten(1, grid)[None]
            resized = F.interpolate(patches, side.patch_grid, mode=side.position_resample)[0].flatten(1).T
            spare_rows = side.max_seq_length - side.patches_num
            tables[name] = F.pad(torch.cat([table[:1].float(), resized]), (0, 0, 0, spare_rows))
    return tables
