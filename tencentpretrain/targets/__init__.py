"""Targets: heads that turn final states into loss terms or logits."""

from tencentpretrain.registry import Registry
from tencentpretrain.targets.base import Read, Target
from tencentpretrain.targets.contrastive import ContrastiveTarget
from tencentpretrain.targets.language_model import BilmTarget, LmTarget, MlmTarget
from tencentpretrain.targets.pooled import ChoiceTarget, MultitaskTarget, SiameseTarget, VectorTarget
from tencentpretrain.targets.retrieval import IctTarget
from tencentpretrain.targets.sequence import ClassifierTarget, ClsTarget, SpTarget
from tencentpretrain.targets.tokens import SpanTarget, TagTarget
from tencentpretrain.targets.vq import VqTarget

__all__ = ["Read", "Target", "str2target"]

str2target: Registry[type[Target]] = Registry(
    "target",
    {
        "mlm": MlmTarget,
        "sp": SpTarget,
        "lm": LmTarget,
        "bilm": BilmTarget,
        "cls": ClsTarget,
        "clr": ContrastiveTarget,
        "ict": IctTarget,
        "classifier": ClassifierTarget,
        "classifier_mt": MultitaskTarget,
        "siamese": SiameseTarget,
        "vector": VectorTarget,
        "choice": ChoiceTarget,
        "ner": TagTarget,
        "cmrc": SpanTarget,
        "vq": VqTarget,
    },
)
