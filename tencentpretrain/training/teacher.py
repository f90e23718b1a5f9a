"""A frozen model whose distribution the trained one learns."""

import dataclasses

import torch

from tencentpretrain.batch import Batch
from tencentpretrain.config.chat import TeacherConfig
from tencentpretrain.layers.soft_labels import SoftLabels
from tencentpretrain.layers.tuning import product_dtype
from tencentpretrain.model import Model
from tencentpretrain.targets.language_model import TokenTarget


class Teacher:
    """Has one head, of tokens. Every rank holds all of it."""

    def __init__(self, model: Model, config: TeacherConfig) -> None:
        self._model, self._config = model.eval().requires_grad_(False), config
        (head,) = model.targets.values()
        assert isinstance(head, TokenTarget)
        self._head = head

    @torch.no_grad()
    def teach(self, batch: Batch) -> Batch:
        """Return the batch, with a student's loss in place of its token head's own."""
        (read,) = self._head.reads(batch)
        (features,) = self._head.features([self._model.states(batch, read.stream, read.rows)])
        layer, dtype = self._head.vocabulary_layer, product_dtype(features)
        soft = SoftLabels(
            features.to(dtype),
            layer.weight.to(dtype),
            None if layer.bias is None else layer.bias.to(dtype),
            self._model.config.logit_softcap,
            self._config.teacher_weight,
            self._config.teacher_temperature,
        )
        return dataclasses.replace(batch, criterion=lambda loss: {loss.name: loss(soft=soft)})
