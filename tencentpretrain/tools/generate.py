"""generate_lm.py and generate_seq2seq.py."""

import logging

from tqdm import tqdm

from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import SamplingConfig
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.inference.stored_model import StoredModel
from tencentpretrain.inference.text_generator import TextGenerator
from tencentpretrain.runtime.place import is_spare_rank

logger = logging.getLogger(__name__)

_OF_SAMPLING = ("temperature", "top_k", "top_p", "seed")


def generate_lm(settings: Settings) -> None:
    _generate(settings, "seq_length")


def generate_seq2seq(settings: Settings) -> None:
    _generate(settings, "tgt_seq_length")


def _generate(settings: Settings, length: str) -> None:
    """Each prompt, then its text. With several prompts each takes one line, so line ends are escaped."""
    if is_spare_rank():
        return
    runner, config = StoredModel(settings), sampling_config(settings, length)
    if (settings["decoder"] is None) != (length == "seq_length"):
        advice = (
            "has no decoder; use generate_lm.py"
            if settings["decoder"] is None
            else "has a decoder; use generate_seq2seq.py"
        )
        raise InputError(f"{settings['load_model_path']}: {advice}")
    writer, lines = TextGenerator(runner), runner.lines()
    requests = [
        writer.request(line.replace("\\n", "\n"), f"{settings['test_path']}:{number}", at, config)
        for at, (number, line) in enumerate(lines)
    ]
    texts = tqdm(writer.write(requests, config), total=len(requests), unit="text", disable=None, leave=False)
    with write_atomically(settings["prediction_path"]) as file:
        for (_, prompt), text in zip(lines, texts, strict=True):
            text = text.replace("\r", "").replace("\n", "\\n") if len(lines) > 1 else text
            file.write(f"{prompt}\n{text}\n".encode())
    logger.info("Wrote %s", settings["prediction_path"])


def sampling_config(settings: Settings, length: str) -> SamplingConfig:
    config = settings.build(SamplingConfig)
    if config.beam_width > 1:
        settings.mark_needless([*_OF_SAMPLING, "greedy"], "beam search does not sample")
    else:
        settings.mark_needless(["length_penalty"], "used only with --beam_width")
        settings.mark_needless(_OF_SAMPLING * config.greedy, "--greedy does not sample")
    settings.mark_needless([length] * bool(config.max_new_tokens), "--max_new_tokens wins")
    return config
