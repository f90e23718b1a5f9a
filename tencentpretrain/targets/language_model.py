"""Targets that predict tokens."""

import dataclasses
from abc import abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from tencentpretrain.batch import Batch, LossTerm, Terms
from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.cross_entropy import linear_cross_entropy
from tencentpretrain.layers.feed_forward import str2act
from tencentpretrain.layers.linear import Linear
from tencentpretrain.layers.logit_chunk import capped
from tencentpretrain.layers.norms import build_outer_norm, has_head_bias
from tencentpretrain.layers.tuning import Tunable, Tuning
from tencentpretrain.targets.base import Read, Target


@dataclasses.dataclass(frozen=True)
class TokenLoss:
    """The fused loss of one term, ready to be computed."""

    name: str
    features: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    smoothing: float
    free_id: int | None
    cap: float | None
    tuning: Tuning

    def __call__(self, **more: Any) -> LossTerm:
        """Compute it, with any further arguments of `linear_cross_entropy`."""
        scoring = self.smoothing, self.free_id, self.cap, self.tuning
        return linear_cross_entropy(self.features, self.weight, self.bias, self.targets, *scoring, **more)


class TokenTarget(Target, Tunable):
    """Reads the labelled rows only, and in training never materialises their logits."""

    smoothing = 0.0
    free_id: int | None = None

    @property
    @abstractmethod
    def vocabulary_layer(self) -> nn.Linear:
        """Return the last layer, which scores every token and may be tied to the word table."""

    def features(self, states: list[Tensor]) -> list[Tensor]:
        """Return the input of the vocabulary layer, for each term."""
        return states

    def reads(self, batch: Batch) -> list[Read]:
        return [Read(batch.output, batch.labels[term].rows) for term in self.terms]

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        logits = map(self.vocabulary_layer, self.features(states))
        cap = self.config.logit_softcap
        return {term: capped(own, cap) for term, own in zip(self.terms, logits, strict=True)}

    def loss(self, batch: Batch, states: list[Tensor]) -> Terms:
        weight, bias = self.vocabulary_layer.weight, self.vocabulary_layer.bias
        tuning = dataclasses.replace(self.tuning, compiles=self.runs_compiled)
        scoring = self.smoothing, self.free_id, self.config.logit_softcap, tuning
        terms: Terms = {}
        for name, features in zip(self.terms, self.features(states), strict=True):
            loss = TokenLoss(name, features, weight, bias, batch.labels[name].values, *scoring)
            terms |= {name: loss()} if batch.criterion is None else batch.criterion(loss)
        return terms


class MlmTarget(TokenTarget):
    """Predicts the masked tokens through a hidden layer and a norm, as in BERT."""

    terms = ("mlm",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = config.require("emb_size" if config.factorized_embedding_parameterization else "hidden_size")
        self.act = str2act[config.mlm_act or config.require("hidden_act")]
        self.linear_1 = nn.Linear(config.require("hidden_size"), width, has_head_bias(config))
        self.layer_norm = build_outer_norm(config, width)
        self.linear_2 = nn.Linear(width, config.require("vocab_size"))

    @property
    def vocabulary_layer(self) -> nn.Linear:
        return self.linear_2

    def features(self, states: list[Tensor]) -> list[Tensor]:
        return [self.layer_norm(self.act(self.linear_1(states[0])))]


class LmTarget(TokenTarget):
    """Predicts the next token with a single linear layer."""

    terms: ClassVar[tuple[str, ...]] = ("lm",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = config.require("hidden_size") // len(self.terms)
        vocab_size = config.tgt_vocab_size or config.require("vocab_size")
        self.output_layer = Linear(width, vocab_size, config.has_lmtarget_bias)
        self.smoothing = config.label_smoothing or 0.0
        self.free_id = config.pad_id if config.ignore_index and config.label_smoothing is not None else None

    @property
    def vocabulary_layer(self) -> nn.Linear:
        return self.output_layer

    def features(self, states: list[Tensor]) -> list[Tensor]:
        return [states[0] * self.output_layer.in_features**-0.5] if self.config.scale_output else states


class BilmTarget(LmTarget):
    """One layer serves both halves of the state: the first predicts the next token, the second the previous."""

    terms = ("forward", "backward")

    def features(self, states: list[Tensor]) -> list[Tensor]:
        half = self.output_layer.in_features
        return [states[0][:, :half], states[1][:, half:]]
