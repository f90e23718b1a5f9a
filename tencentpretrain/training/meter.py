"""Averages over a window of batches."""

from collections.abc import Mapping
from typing import Any

import torch

from tencentpretrain.batch import LossTerm, Terms

Metrics = dict[str, float]


class Meter:
    """Sums stay on the device until they are asked for."""

    def __init__(self) -> None:
        self.terms: Terms = {}

    def add(self, terms: Terms) -> None:
        for name, term in terms.items():
            term = LossTerm(term.total.double(), term.count, term.correct)
            self.terms[name] = self.terms[name] + term if name in self.terms else term

    def metrics(self) -> Metrics:
        """`loss` and `acc`; with several terms, their summed `loss`, and `loss_<term>` and `acc_<term>`."""
        losses = {name: term.total.item() / max(1, term.count) for name, term in self.terms.items()}
        accuracies = {name: term.correct.item() / max(1, term.count) for name, term in self.terms.items()}
        metrics = {"loss": sum(losses.values())}
        if len(self.terms) == 1:
            return metrics | {"acc": sum(accuracies.values())}
        metrics |= {f"loss_{name}": loss for name, loss in losses.items()}
        return metrics | {f"acc_{name}": accuracy for name, accuracy in accuracies.items()}

    def state_dict(self) -> dict[str, Any]:
        return {name: [term.total.item(), term.count, term.correct.item()] for name, term in self.terms.items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.terms = {
            name: LossTerm(torch.tensor(total, dtype=torch.float64), count, torch.tensor(correct))
            for name, (total, count, correct) in saved.items()
        }
