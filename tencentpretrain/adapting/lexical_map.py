"""A linear layer after the model, which brings out what its vectors know of this corpus's words.

A ridge regression A predicts a passage's BM25 weights from a vector. The product of two predictions, p A A' q, is the
model's guess at how many rare words two texts share. The layer adds that to the model's own product. One regression
starts from the passage's own vector, and one from those of its sentences, which are more like queries.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.errors import import_extra
from tencentpretrain.retrieval.bm25 import rarity, saturation
from tencentpretrain.retrieval.terms import Terms

_PASSAGE_RIDGE, _QUERY_RIDGE = 0.3, 1.0
_STRENGTH = 2.0  # Of the added product, against the model's own.
_TERMS_AT_ONCE = 1 << 15


def fit_map(passages: Tensor, weights: Any, queries: Tensor, owners: Sequence[int]) -> Tensor:
    """Return the layer's symmetric matrix. `owners` has the row of the passage that each query is from."""
    passages, queries = F.normalize(passages.double()), F.normalize(queries.double())
    sums = torch.zeros_like(passages).index_add(0, torch.tensor(owners), queries)
    products = (_product(passages, passages, weights, _PASSAGE_RIDGE), _product(queries, sums, weights, _QUERY_RIDGE))
    metric = torch.eye(passages.shape[1], dtype=passages.dtype)
    for product in products:
        metric += _STRENGTH / len(products) * product / ((passages @ product) * passages).sum(1).mean().clamp(min=1e-12)
    values, directions = torch.linalg.eigh(metric / (1 + _STRENGTH))
    return (directions * values.sqrt() @ directions.T).float()


def _product(vectors: Tensor, sums: Tensor, weights: Any, ridge: float) -> Tensor:
    """Return A A', given the sum of the vectors of each passage. A itself would have a row for every term."""
    identity = torch.eye(vectors.shape[1], dtype=vectors.dtype)
    spread = torch.zeros_like(identity)
    for start in range(0, weights.shape[0], _TERMS_AT_ONCE):
        of_terms = torch.from_numpy(weights[start : start + _TERMS_AT_ONCE] @ sums.numpy())
        spread += of_terms.T @ of_terms
    inverse = torch.linalg.inv(vectors.T @ vectors + ridge * identity)
    return inverse @ spread @ inverse


def bm25_weights(texts: Sequence[str], terms: Terms) -> Any:
    """Return a sparse matrix [terms, texts], in which each text has length 1."""
    counted = [Counter(terms.keys(text)) for text in texts]
    _, rows, spread = np.unique([key for own in counted for key in own], return_inverse=True, return_counts=True)
    columns = np.repeat(np.arange(len(texts)), list(map(len, counted)))
    lengths = np.array([own.total() for own in counted])
    weights = saturation(np.array([one for own in counted for one in own.values()]), lengths[columns] / lengths.mean())
    weights *= np.array([rarity(count, len(texts)) for count in spread])[rows]
    weights /= np.sqrt(np.bincount(columns, weights**2))[columns]
    sparse = import_extra("scipy.sparse", "retrieval", "adapt_retriever")
    return sparse.csr_array((weights, (rows, columns)), shape=(len(spread), len(texts)))
