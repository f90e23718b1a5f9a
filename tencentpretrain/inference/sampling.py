"""How to choose tokens: what the flags say, and where they are silent, what the model's generation config says."""

import logging
from collections.abc import Mapping
from typing import Any

from tencentpretrain.checkpoint.huggingface.unmet import unmet_keys
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.config.tools import SamplingConfig
from tencentpretrain.errors import InputError

logger = logging.getLogger(__name__)

_OF_SAMPLING = ("temperature", "top_k", "top_p")
_SAME_NAMES = (*_OF_SAMPLING, "repetition_penalty", "length_penalty", "max_new_tokens")
_THEIR_TOP_K = 50
_TAKEN_ELSEWHERE = ("use_cache", "cache_implementation", "max_length", "early_stopping")
_NEUTRAL = dict.fromkeys(("typical_p", "num_return_sequences", "num_beam_groups", "encoder_repetition_penalty"), 1)


def sampling_config(settings: Settings, length_flag: str) -> SamplingConfig:
    """Build the settings of generation, and mark those that its method, or --max_new_tokens, makes needless."""
    config = settings.build(SamplingConfig)
    if config.beam_width > 1:
        settings.mark_needless([*_OF_SAMPLING, "seed", "greedy"], "beam search does not sample")
    else:
        settings.mark_needless(["length_penalty"], "used only with --beam_width")
        if config.greedy:
            cause = "--greedy" if settings.is_given("greedy") else "by default this model"
            settings.mark_needless([*_OF_SAMPLING, "seed"], f"{cause} does not sample")
    if config.max_new_tokens:
        settings.mark_needless([length_flag], "--max_new_tokens wins")
    return config


def add_stated_sampling(settings: Settings, stated: Mapping[str, Any], name: str, is_limited: bool = False) -> None:
    """Make the defaults those that the model `name` has `stated`.

    A flag that chooses a method overrules the model's, and so does one by which the length `is_limited`.
    """
    values = {key: stated[key] for key in _SAME_NAMES if stated.get(key) is not None}
    if stated.get("do_sample"):
        values.setdefault("top_k", _THEIR_TOP_K)
    if not any(map(settings.is_given, (*_OF_SAMPLING, "greedy", "beam_width"))):
        values["greedy"] = stated.get("do_sample") is False
        values["beam_width"] = 1 if stated.get("do_sample") else stated.get("num_beams") or 1
    if is_limited:
        values.pop("max_new_tokens", None)
    for key, value in values.items():
        try:
            settings.add(Source.STORED, {key: value}, f"the generation config of {name}")
        except InputError as error:  # The model can write without it.
            logger.warning("%s, so it is not applied", error)


def warn_of_unused(stated: Mapping[str, Any], name: str) -> None:
    """Name what a generation config asks for that is not done here."""
    known = [*_SAME_NAMES, *_TAKEN_ELSEWHERE, "do_sample", "num_beams", *(key for key in stated if key.endswith("_id"))]
    if unused := unmet_keys(stated, known, _NEUTRAL):
        logger.warning("%s: of its generation config, these are not applied: %s", name, ", ".join(unused))
