"""Commands that write texts or draw images."""

from tencentpretrain.commands.table import command
from tencentpretrain.config import groups, tools
from tencentpretrain.config.chat import ConverseConfig
from tencentpretrain.config.settings import Settings

_SAMPLER = (tools.SamplingConfig, *groups.RUN_MODEL)


@command(ConverseConfig, tools.SamplingConfig, *groups.TOKENIZER, *groups.MODEL, leader_only=True)
def chat(settings: Settings) -> None:
    """Converse with a chat model."""
    from tencentpretrain.tools import converse

    converse.converse(settings)


@command(tools.LinesConfig, *_SAMPLER, leader_only=True)
def generate_lm(settings: Settings) -> None:
    """Continue prompts with a language model."""
    from tencentpretrain.tools import generate

    generate.generate_lm(settings)


@command(tools.LinesConfig, *_SAMPLER, tools.TargetSideConfig, leader_only=True)
def generate_seq2seq(settings: Settings) -> None:
    """Write targets with an encoder-decoder."""
    from tencentpretrain.tools import generate

    generate.generate_seq2seq(settings)


@command(tools.DrawConfig, *_SAMPLER, is_minor=True)
def generate_image(settings: Settings) -> None:
    """Draw captions with a dalle model."""
    from tencentpretrain.tools import pictures

    pictures.generate_image(settings)


@command(tools.Talk2FaceConfig, *_SAMPLER, is_minor=True)
def generate_talk2face(settings: Settings) -> None:
    """Draw or describe faces with a Talk2Face model."""
    from tencentpretrain.tools import pictures

    pictures.generate_talk2face(settings)
