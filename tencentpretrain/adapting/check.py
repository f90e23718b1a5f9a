"""The self-check: sentences and titles that are taken out of their passages, and must find them again."""

import random
import time

import torch
from torch import Tensor

from tencentpretrain.adapting.pseudo_queries import Pieces
from tencentpretrain.data.example import in_groups
from tencentpretrain.data.matches import text_key
from tencentpretrain.data.tally import Tally
from tencentpretrain.retrieval.towers import PASSAGE, QUERY, Towers

FEWEST_PASSAGES = 32
_MOST_PASSAGES = 1024
_DEPTH = 10


class Check:
    """Takes a query out of each of the first `passages`, for as long as the starting model can encode them in time."""

    def __init__(self, towers: Towers, passages: list[Pieces], rng: random.Random, deadline: float) -> None:
        self.queries: list[str] = []
        vectors, started = [], time.monotonic()
        for rows in in_groups(range(min(len(passages), _MOST_PASSAGES)), FEWEST_PASSAGES):
            for row in rows:
                query, passages[row] = passages[row].take_query(rng)
                self.queries.append(query)
            vectors.append(towers.vectors([passages[row].title_and_text for row in rows], PASSAGE, Tally()))
            used_up = sum(not one.makes_pairs for one in passages[: len(self)])
            # A short passage that gave a query makes no training pair any more.
            if time.monotonic() > deadline or used_up > len(passages) / 3:
                break
        halfway = time.monotonic()
        self.start_score = self.score(self.query_vectors(towers), torch.cat(vectors))
        self.seconds_per_passage = (halfway - started) / len(self)
        self.seconds_per_query = (time.monotonic() - halfway) / len(self)

    def __len__(self) -> int:
        return len(self.queries)

    def query_vectors(self, towers: Towers) -> Tensor:
        """Encode the queries."""
        return towers.vectors([("", query) for query in self.queries], QUERY, Tally())

    def score(self, queries: Tensor, passages: Tensor) -> float:
        """Return the nDCG@10 among the first passages. Another with the same query is no rival, and a tie is lost."""
        products = queries @ passages[: len(self)].T
        keys = torch.tensor(list(map(text_key, self.queries)))
        ranks = 1 + ((products >= products.diagonal()[:, None]) & (keys != keys[:, None])).sum(1)
        return ((ranks <= _DEPTH) / (1 + ranks).log2()).mean().item()
