"""Settle the tokenizers and data settings that an objective works with."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tencentpretrain.config import DataConfig
from tencentpretrain.config.data import TargetTokenizerConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.config.settings import Settings
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.loading.tokenizer import (
    Stored,
    choose_image_tokenizer,
    choose_target_tokenizer,
    choose_tokenizer,
    no_text_tokenizer,
)
from tencentpretrain.objectives import DatasetBuilder
from tencentpretrain.objectives.base import Recipe


def choose_recipe(
    settings: Settings, config: DataConfig, builder: type[DatasetBuilder], stored: Sequence[Stored] = ()
) -> Recipe:
    """Choose the tokenizers, and mark the data settings that this objective does not read."""
    tokenizer = tgt_tokenizer = choose_tokenizer(settings, stored) if builder.has_text else no_text_tokenizer(settings)
    unread = options_of(DataConfig).keys() - {"data_processor", "seq_length", *builder.settings}
    if not builder.has_text:
        unread.add("seq_length")
    if builder.has_target_tokenizer:
        tgt_tokenizer = choose_target_tokenizer(settings, stored, tokenizer)
    else:
        unread |= options_of(TargetTokenizerConfig).keys()
    if config.whole_word_masking:
        settings.mark_needless(["span_masking", "span_geo_prob", "span_max_length"], "whole-word masking wins")
    settings.mark_needless(unread, f"the {config.data_processor} processor has no use for it")
    recipe = Recipe(config, tokenizer, tgt_tokenizer)
    builder.check(recipe)
    return recipe


def describe_tokenizers(recipe: Recipe) -> Any:
    """Return the tokenizers as both DatasetAbout and CheckpointAbout carry them."""
    about = {"tokenizer": recipe.tokenizer.to_dict()}
    if recipe.tgt_tokenizer is not recipe.tokenizer:
        about["tgt_tokenizer"] = recipe.tgt_tokenizer.to_dict()
    return about | recipe.image_tokenizer.about() if recipe.image_tokenizer else about


def lengths_of(recipe: Recipe, builder: type[DatasetBuilder]) -> dict[str, int]:
    """Return the settings that limit the length of this objective's texts."""
    lengths = {"seq_length": recipe.config.seq_length} if builder.has_text else {}
    if "tgt_seq_length" in builder.settings:
        lengths["tgt_seq_length"] = recipe.config.tgt_seq_length
    return lengths


def with_image_tokenizer(
    recipe: Recipe, builder: type[DatasetBuilder], source: ModelSource
) -> tuple[Recipe, dict[str, Any]]:
    """Add the image tokenizer if the objective has one. Also return what that decides of the model."""
    if not builder.has_image_codes:
        return recipe, {}
    chosen = choose_image_tokenizer(source.settings, source.about)
    setting = chosen.model_setting(source.settings["image_tokenizer"])
    return dataclasses.replace(recipe, image_tokenizer=chosen), {"image_tokenizer": setting}
