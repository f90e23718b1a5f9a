"""FAISS, for collections too large to scan for every query."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.retrieval.index import Index

_POINTS_PER_LIST = 64  # For k-means; FAISS asks for at least 39.
_ADDED_ROWS = 1 << 16
_SPARE = 4  # Its scores are rounded, so more candidates than wanted are scored again.


def new_faiss(width: int, count: int, factory: str | None) -> Any:
    """Make an empty FAISS index for `count` vectors: of the kind `factory`, or else IVF with 8-bit values."""
    faiss = import_extra("faiss", "faiss", "--faiss")
    lists = max(1, min(round(4 * math.sqrt(count)), count // _POINTS_PER_LIST))
    try:
        return faiss.index_factory(width, factory or f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
    except RuntimeError as error:
        raise _refusal(factory, error) from error


def build_faiss(vectors: np.ndarray, factory: str | None) -> np.ndarray:
    """Train and fill a FAISS index with `vectors` [N, D], and return its bytes."""
    count, width = vectors.shape
    index = new_faiss(width, count, factory)
    sample = np.random.default_rng(0).permutation(count)[: max(_ADDED_ROWS, 4 * _POINTS_PER_LIST * math.isqrt(count))]
    try:
        index.train(vectors[np.sort(sample)].astype(np.float32))
        for start in range(0, count, _ADDED_ROWS):
            index.add(vectors[start : start + _ADDED_ROWS].astype(np.float32))
    except RuntimeError as error:
        raise _refusal(factory, error) from error
    return import_extra("faiss", "faiss", "--faiss").serialize_index(index)


class FaissSearch:
    """Finds candidates with an index's FAISS part, and ranks them by their exact scores."""

    def __init__(self, index: Index, probes: int) -> None:
        if not len(stored := index.faiss_bytes):
            raise InputError(f"{index.path}: has no FAISS part; build it with --faiss, or search without")
        faiss = import_extra("faiss", "faiss", "--faiss")
        try:
            self._index, self._faiss = index, faiss.deserialize_index(stored)
        except RuntimeError as error:
            raise InputError(f"{index.path}: this version of FAISS cannot read its FAISS part") from error
        if (lists := faiss.try_extract_index_ivf(self._faiss)) is not None:
            lists.nprobe = probes
        elif hasattr(self._faiss, "hnsw"):
            self._faiss.hnsw.efSearch = probes

    def __call__(self, queries: Tensor, count: int) -> list[list[tuple[int, float]]]:
        _, found = self._faiss.search(queries.numpy(), min(len(self._index), _SPARE * count))
        results = []
        for query, candidates in zip(queries, found.tolist(), strict=True):
            rows = sorted(row for row in candidates if row >= 0)  # The visited lists may hold too few.
            scores = (self._index.vectors_at(rows) @ query).tolist()
            results.append(sorted(zip(rows, scores, strict=True), key=lambda hit: -hit[1])[:count])
        return results


def _refusal(factory: str | None, error: RuntimeError) -> InputError:
    return InputError(f"--faiss_factory {factory}: {str(error).rpartition(': ')[2].strip()}")
