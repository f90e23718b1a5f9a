"""Save a LoRA adapter for peft."""

import logging
from pathlib import Path

from tencentpretrain.checkpoint.adapters import read_with_adapter
from tencentpretrain.checkpoint.huggingface.fitting import choose_family
from tencentpretrain.checkpoint.huggingface.generation import token_ids
from tencentpretrain.checkpoint.huggingface.standardize import standardize
from tencentpretrain.checkpoint.huggingface.writing import (
    text_files,
    write_folder,
)
from tencentpretrain.checkpoint.keys import list_names
from tencentpretrain.checkpoint.peft import peft_files
from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import PeftConfig
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import check_output
from tencentpretrain.files.hub import PEFT_CONFIG, PEFT_WEIGHTS, absolute_name, is_huggingface
from tencentpretrain.layers.lora import is_adapter_key
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.tools.convert import whole_model

logger = logging.getLogger(__name__)


def convert_to_peft(settings: Settings) -> None:
    """Write the adapter with its tokenizer, as a folder that `PeftModel.from_pretrained` loads."""
    flags = settings.build(PeftConfig)
    folder = Path(flags.output_model_path)
    check_output(folder / PEFT_CONFIG, create=False)
    base, adapter = read_with_adapter(flags.input_model_path, settings["lora_pretrained_model_path"], finds_base=True)
    if adapter is None or "config" not in adapter.about:
        raise InputError(f"{flags.input_model_path}: is no LoRA adapter that was trained here")
    if heads := [name for name in adapter.tensors if not is_adapter_key(name)]:
        raise InputError(f"{adapter.path}: has a head ({list_names(heads)}); convert_to_huggingface exports it whole")
    model, tokenizer, merged = whole_model(ModelSource.trained(settings, "input_model_path"))
    settings.mark_needless(["precision"], "an adapter is written in fp32")
    settings.log_needless()
    try:
        config, whole = standardize(model)
        family = choose_family(config)
        tensors, their_config = peft_files(adapter, whole, config, family, settings["lora_alpha"])
        files = text_files(config, tokenizer, merged.about, family, token_ids(config, tokenizer, merged.about))
    except InputError as error:
        raise InputError(f"{adapter.path}: {error}") from error
    if is_huggingface(base.path):
        name, _, revision = absolute_name(base.path).removeprefix("hf:").partition("@")
        their_config |= {"base_model_name_or_path": name, "revision": revision or None}
    else:
        logger.warning("peft also needs the base, %s; convert_to_huggingface exports it", base.path)
    write_folder(folder, {PEFT_WEIGHTS: tensors}, files, PEFT_CONFIG, their_config)
    logger.info("Wrote %s", folder)
