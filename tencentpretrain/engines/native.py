"""The engine made of plain torch."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from tencentpretrain.batch import Batch, Terms
from tencentpretrain.config import OptimConfig
from tencentpretrain.engines.hardware import Hardware, keep_freed_memory
from tencentpretrain.errors import Diverged
from tencentpretrain.layers.feed_forward import FeedForward
from tencentpretrain.layers.transformer import TransformerLayer
from tencentpretrain.model import Model
from tencentpretrain.optim import build_optimizer

Forward = Callable[[Batch, nn.Module], Terms]


class NativeEngine:
    def __init__(
        self,
        model: Model,
        config: OptimConfig,
        hardware: Hardware,
        pretraining: bool = True,
        checkpoint_activations: bool = False,
        compile: bool = False,
    ) -> None:
        self.model, self.hardware, self.max_grad_norm = model.to(hardware.device), hardware, config.max_grad_norm
        self.optimizer = build_optimizer(model, config, pretraining)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        if hardware.device.type == "cpu":
            keep_freed_memory()
        else:
            torch.cuda.set_device(hardware.device)
        for module in model.modules():
            if isinstance(module, TransformerLayer):
                module.recompute = checkpoint_activations
            # Attention's shapes change with every batch, and would be compiled over and over.
            if isinstance(module, FeedForward) and compile:
                module.compile(dynamic=True)

    def update(self, batches: Sequence[Batch], seeds: Sequence[int], forward: Forward, rate: float) -> list[Terms]:
        """One optimizer step on `batches`, each with its own dropout seed. Weights change only if all is finite."""
        # Each term is divided by its count over the whole update, so how the update is cut up does not matter.
        counts: Counter[str] = Counter()
        for batch in batches:
            counts.update({name: len(labels) for name, labels in batch.labels.items()})
        self.model.train()
        self.optimizer.zero_grad()
        results, losses = [], []
        for batch, seed in zip(batches, seeds, strict=True):
            self._seed(seed)
            with self.hardware.autocast(training=True):
                terms = forward(batch.to(self.hardware.device), self.model)
            for name, term in terms.items():
                if term.count != len(batch.labels.get(name, ())):
                    raise ValueError(f"the term {name!r} must count as many items as the batch has labels of that name")
            loss = torch.stack([term.total / max(1, counts[name]) for name, term in terms.items()]).sum()
            self.scaler.scale(loss).backward()
            losses.append(loss.detach())
            results.append({name: term.detach() for name, term in terms.items()})
        self._step(torch.stack(losses).sum(), rate)
        return results

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        with torch.no_grad(), self.hardware.autocast(training=False):
            yield self.model.eval()

    def state_dict(self) -> dict[str, Any]:
        """Optimizer state goes by parameter name, so it does not depend on how an engine groups parameters."""
        state = self.optimizer.state
        named = {name: state[parameter] for name, parameter in self.model.named_parameters() if parameter in state}
        return {"optimizer": named, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, state in saved["optimizer"].items():
            self.optimizer.state[self.model.get_parameter(name)] = {
                key: value.to(self.hardware.device, copy=True) if isinstance(value, torch.Tensor) else value
                for key, value in state.items()
            }
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])

    def _seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.hardware.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _step(self, loss: torch.Tensor, rate: float) -> None:
        self.scaler.unscale_(self.optimizer)
        parameters = [parameter for parameter in self.model.parameters() if parameter.grad is not None]
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        loss_is_finite, norm_is_finite = torch.stack([loss, norm]).isfinite().tolist()
        # Under fp16 an overflow is routine: the scaler skips the step and lowers its scale.
        if not loss_is_finite or not (norm_is_finite or (self.scaler.is_enabled() and self.scaler.get_scale() > 1)):
            raise Diverged(f"the {'gradient' if loss_is_finite else 'loss'} is not finite")
        if self.max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.max_grad_norm, norm)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
