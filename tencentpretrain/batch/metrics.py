"""From loss terms to the numbers that are reported."""

from typing import Any

from tencentpretrain.batch import Terms

Metrics = dict[str, Any]  # Numbers, but for a classifier's confusion matrix.


def metrics_of(terms: Terms) -> Metrics:
    """Return `loss` and `acc`; for several terms, their summed `loss`, and `loss_<term>` and `acc_<term>`."""
    losses = {name: term.total.item() / max(1, term.count) for name, term in terms.items()}
    accuracies = {name: term.correct.flatten()[0].item() / max(1, term.count) for name, term in terms.items()}
    if len(terms) == 1:
        return {"loss": sum(losses.values()), "acc": sum(accuracies.values())}
    named_losses = {f"loss_{name}": loss for name, loss in losses.items()}
    named_accuracies = {f"acc_{name}": accuracy for name, accuracy in accuracies.items()}
    return {"loss": sum(losses.values()), **named_losses, **named_accuracies}
