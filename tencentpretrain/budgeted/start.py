"""The model that `train` starts from: one of the rule's, or the user's own."""

import logging
from typing import NamedTuple

from tencentpretrain.budgeted.rule import PROCESSORS
from tencentpretrain.budgeted.steps import Flags, Step, step_of
from tencentpretrain.config import ModelConfig, TokenizerConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.loading.tokenizer import choose_tokenizer
from tencentpretrain.runtime.logs import quiet

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    """What the user has decided of the model."""

    kind: str
    model: ModelConfig | None
    """That of --pretrained_model_path or --config_path."""
    tokenizer: Flags
    """Empty if one is to be trained."""
    vocab_size: int | None


def find_start(settings: Settings) -> Start:
    """Read the given model or config, if any, and refuse flags that contradict it."""
    path, model = settings["pretrained_model_path"], None
    tokenizer = {name: settings[name] for name in options_of(TokenizerConfig) if settings.is_given(name)}
    has_files = bool(settings["vocab_path"] or settings["spm_model_path"])
    if path or settings["config_path"]:
        origin = path or settings["config_path"]
        if settings["depth"]:
            raise InputError(f"{origin}: has its own sizes, which --depth cannot change")
        with quiet():
            model = step_of("pretrain", settings, {}).run(lambda own: ModelSource(own, path).described)
        if model.input_kind != "text" or model.decoder:
            raise InputError(f"{origin}: train makes causal and masked models of text; pretrain takes the others")
    if path and not has_files:
        tokenizer["vocab_path"] = path
    elif tokenizer and not has_files:
        flag = settings.describe(next(iter(tokenizer)))
        raise InputError(f"{flag} needs --vocab_path or --spm_model_path; without them, train makes a byte-level BPE")
    vocab_size = settings["vocab_size"]
    if tokenizer:
        if settings.is_typed("vocab_size"):
            logger.info("--vocab_size is needless: the tokenizer is given")
        with quiet():
            vocab_size = len(Step("preprocess", tokenizer).run(choose_tokenizer))
    return Start(_find_kind(settings, model), model, tokenizer, vocab_size)


def _find_kind(settings: Settings, model: ModelConfig | None) -> str:
    claims = {}
    if settings.is_given("kind"):
        claims[settings["kind"]] = settings.describe("kind")
    if model is not None:
        is_causal = model.mask == "causal" if model.encoder == "transformer" else "lm" in model.target
        claims["gpt" if is_causal else "bert"] = f"the {'causal' if is_causal else 'masked'} model that is given"
    if settings.is_typed("data_processor"):
        kinds = {processor: kind for kind, processor in PROCESSORS.items()}
        if settings["data_processor"] not in kinds:
            raise InputError(f"{settings.describe('data_processor')}: train has lm and mlm; pretrain has the others")
        claims[kinds[settings["data_processor"]]] = settings.describe("data_processor")
    if len(claims) > 1:
        raise InputError(f"{' and '.join(claims.values())} contradict each other")
    return next(iter(claims), settings["kind"])
