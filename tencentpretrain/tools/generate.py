"""Write a text for each prompt in a file: generate_lm.py and generate_seq2seq.py."""

import logging
import re

from tqdm import tqdm

from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import LinesConfig
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.inference.sampling import add_stated_sampling, sampling_config
from tencentpretrain.inference.stored_model import StoredModel, read_lines
from tencentpretrain.inference.text_generator import TextGenerator

logger = logging.getLogger(__name__)


def generate_lm(settings: Settings) -> None:
    """Continue each line of --test_path with a language model."""
    _generate(settings, needs_decoder=False)


def generate_seq2seq(settings: Settings) -> None:
    """Write a target for each line of --test_path with an encoder-decoder."""
    _generate(settings, needs_decoder=True)


def _generate(settings: Settings, needs_decoder: bool) -> None:
    """Write each prompt, then its text. With several prompts each takes one line, so line ends are escaped."""
    stored, files = StoredModel(settings), settings.build(LinesConfig)
    length_flag = "tgt_seq_length" if needs_decoder else "seq_length"
    add_stated_sampling(
        settings, stored.source.about.get("generation", {}), stored.name, settings.is_given(length_flag)
    )
    config = sampling_config(settings, length_flag)
    if (stored.source.described.decoder is not None) != needs_decoder:
        advice = "has no decoder; use generate_lm.py" if needs_decoder else "has a decoder; use generate_seq2seq.py"
        raise InputError(f"{stored.name}: {advice}")
    generator, lines = TextGenerator(stored), read_lines(files.test_path, settings)
    prompts = [(place, unescape(line)) for place, line in lines]
    if place := next((place for place, prompt in prompts if "\n" in prompt), None):
        logger.info(r"%s: \n stands for a line end; for a backslash and an n, write \\n", place)
    texts = tqdm(generator.write(prompts, config), total=len(prompts), unit="text", disable=None, leave=False)
    with write_atomically(files.prediction_path) as file:
        for (_, prompt), text in zip(lines, texts, strict=True):
            text = escape(text.replace("\r", "")) if len(lines) > 1 else text
            file.write(f"{prompt}\n{text}\n".encode())
    logger.info("Wrote %s", files.prediction_path)


def escape(text: str) -> str:
    r"""Put a text on one line: a line end becomes \n, and backslashes before an n or a line end are doubled."""
    doubled = re.sub(r"(\\+)([n\n]?)", lambda run: run[1] + run[0] if run[2] else run[0], text)
    return doubled.replace("\n", "\\n")


def unescape(line: str) -> str:
    """Undo `escape`."""

    def halve(run: re.Match[str]) -> str:
        pairs, is_line_end = divmod(len(run[1]), 2)
        return "\\" * pairs + ("\n" if is_line_end else "n") if run[2] else run[0]

    return re.sub(r"(\\+)(n?)", halve, line)
