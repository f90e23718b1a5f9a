"""Engines own one whole update: device, precision, backward pass, clipping and optimizer."""

from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.engines.base import Engine
from tencentpretrain.engines.deepspeed import DeepSpeedEngine
from tencentpretrain.engines.mesh import MeshEngine
from tencentpretrain.engines.native import NativeEngine

str2engine: dict[str, type[Engine]] = {"native": NativeEngine, "deepspeed": DeepSpeedEngine, "mesh": MeshEngine}


def choose_engine(config: ParallelConfig) -> type[Engine]:
    """Return the last engine in the table that these flags ask for."""
    return next(engine for engine in reversed(str2engine.values()) if engine.is_wanted(config))
