"""Commands that make one stored model from another."""

from tencentpretrain.commands.table import command
from tencentpretrain.config import groups, run, tools
from tencentpretrain.config.settings import Settings


@command(tools.ConvertConfig)
def convert_from_huggingface(settings: Settings) -> None:
    """Save a Hugging Face model as a checkpoint."""
    from tencentpretrain.tools import convert

    convert.convert_from_huggingface(settings)


@command(*groups.EXPORT)
def convert_to_huggingface(settings: Settings) -> None:
    """Save a checkpoint as a Hugging Face folder."""
    from tencentpretrain.tools import convert

    convert.convert_to_huggingface(settings)


@command(tools.GgufConfig, run.ModelRunConfig, *groups.TOKENIZER, *groups.MODEL)
def convert_to_gguf(settings: Settings) -> None:
    """Save a causal model for llama.cpp and Ollama."""
    from tencentpretrain.tools import convert

    convert.convert_to_gguf(settings)


@command(tools.OnnxConfig, run.ModelRunConfig, *groups.TOKENIZER, *groups.MODEL)
def convert_to_onnx(settings: Settings) -> None:
    """Save a classifier, a tagger or a model of vectors for onnxruntime."""
    from tencentpretrain.serving import convert

    convert.convert_to_onnx(settings)


@command(tools.PeftConfig, run.ModelRunConfig, *groups.TOKENIZER, *groups.MODEL, is_minor=True)
def convert_to_peft(settings: Settings) -> None:
    """Save a LoRA adapter as a folder for peft."""
    from tencentpretrain.tools import adapters

    adapters.convert_to_peft(settings)


@command(tools.MergeConfig, is_minor=True)
def merge_lora(settings: Settings) -> None:
    """Fold a LoRA adapter into its base."""
    from tencentpretrain.tools import convert

    convert.merge_lora(settings)


@command(tools.AverageConfig, is_minor=True)
def average_models(settings: Settings) -> None:
    """Average checkpoints."""
    from tencentpretrain.tools import convert

    convert.average_models(settings)


@command(tools.ToFolderConfig, tools.BlocksConfig, is_minor=True)
def convert_model_into_blocks(settings: Settings) -> None:
    """Cut a checkpoint into shards."""
    from tencentpretrain.tools import convert

    convert.convert_model_into_blocks(settings)


@command(tools.RenameConfig, is_minor=True)
def convert_tencentpretrain_from_old_to_new(settings: Settings) -> None:
    """Rename UER-py's keys."""
    from tencentpretrain.tools.convert import copy_checkpoint

    copy_checkpoint(settings)


@command(tools.AdaptVocabConfig, is_minor=True)
def dynamic_vocab_adapter(settings: Settings) -> None:
    """Move a model to another vocabulary."""
    from tencentpretrain.tools import words

    words.dynamic_vocab_adapter(settings)
