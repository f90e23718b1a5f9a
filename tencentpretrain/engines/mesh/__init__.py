"""The engine that splits a model over a DeviceMesh, with torch's FSDP2, tensor parallelism and pipelining."""

from tencentpretrain.engines.mesh.engine import MeshEngine

__all__ = ["MeshEngine"]
