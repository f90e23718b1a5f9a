"""Whether a stored class head goes on being trained, and in which order it has its labels."""

import logging
from collections.abc import Collection, Sequence

from torch import Tensor

from tencentpretrain.config import ModelConfig
from tencentpretrain.data.labels import LabelSet
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.targets.sequence import ClassifierTarget

logger = logging.getLogger(__name__)

# Pre-training and fine-tuning store the same layers under these names.
_PREFIXES = {
    "cls": [f"target.cls.{inner}." for inner in ClassifierTarget.stored_as],
    "classifier": [f"{outer}." for outer in ClassifierTarget.stored_as.values()],
}
_TWINS = {"cls": "classifier", "classifier": "cls"}
CLASS_LAYERS = {"cls": "target.cls.linear_2.weight", "classifier": "output_layer_2.weight"}


def has_other_head(source: ModelSource, config: ModelConfig) -> bool:
    """Tell whether the stored head is of another `cls_head`. The kinds share their last layer's name and shape."""
    return bool(source.about) and source.stored_config.get("cls_head", "tanh") != config.cls_head


def labels_of_stored_head(source: ModelSource, own: LabelSet, layer: str, count: int | None) -> LabelSet | None:
    """Return the labels of the stored head that ends in `layer`, if it can serve the labels `own`.

    `count` is the number of classes that the user asks for, if any.
    """
    names = source.about.get("labels")
    if not names or not isinstance(names[0], str) or has_other_head(source, source.described):
        return None
    if source.is_resumed:
        return continued_labels(source, own, names)
    if layer not in source.tensors:  # The other stage's head serves only the very same labels.
        twins = [CLASS_LAYERS[_TWINS[target]] for target, name in CLASS_LAYERS.items() if name == layer]
        if len(own) != len(names) or not any(twin in source.tensors for twin in twins):
            return None
    if count not in (None, len(names)):
        return None
    labels = continued_labels(source, own, names)
    if labels is not None and len(labels) > len(own) and count is None:
        logger.info(
            "%s: its head keeps all its %d labels, of which training uses %d; --labels_num %d starts a new one",
            *(source.stored[0], len(labels), len(own), len(own)),
        )
    return labels


def continued_labels(source: ModelSource, own: LabelSet, names: Sequence[str]) -> LabelSet | None:
    """Return a stored head's labels `names` in their order, or None if one of the labels `own` is not among them."""
    stored = LabelSet(names)
    if source.is_resumed:  # Earlier releases merged codes of one value, and such a run goes on as it began.
        return next((one for one in (stored, LabelSet(names, by_value=True)) if one.covers(own)), None)
    if len(own) < len(stored) and stored.names == LabelSet.numbered(len(stored)).names:
        return None  # Any task may have the ids 0 and 1, so only names show that it is the head's own.
    is_unnamed = stored.names == [f"LABEL_{number}" for number in range(len(own))]  # transformers' default.
    if is_unnamed and not stored.covers(own):
        stored = LabelSet.numbered(len(own))
    return own.placed_in(stored)


def with_twin_head(source: ModelSource, config: ModelConfig, fresh_heads: Collection[str]) -> dict[str, Tensor]:
    """Return the stored weights, with a class head of the other stage of training under this model's names."""
    tensors = dict(source.tensors)
    for target, twin in _TWINS.items():
        is_lacking = target in config.target and target not in fresh_heads and CLASS_LAYERS[target] not in tensors
        is_unsaved = config.use_lora and target == "cls"  # An adapter's file holds only a task's head.
        if is_lacking and not is_unsaved and twin not in config.target and source.about.get("labels"):
            for old, new in zip(_PREFIXES[twin], _PREFIXES[target], strict=True):
                for name in [name for name in tensors if name.startswith(old)]:
                    tensors[new + name.removeprefix(old)] = tensors.pop(name)
    return tensors
