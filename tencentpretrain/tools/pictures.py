"""generate_image.py and generate_talk2face.py: a language model whose vocabulary ends in an image tokenizer's codes."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import DrawConfig, Talk2FaceConfig
from tencentpretrain.data.example import in_groups
from tencentpretrain.data.media.images import read_image
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files.atomic import check_output, write_atomically
from tencentpretrain.generation import Ids, Request, generate
from tencentpretrain.inference.sampling import sampling_config
from tencentpretrain.inference.stored_model import StoredModel, read_lines
from tencentpretrain.loading.tokenizer import choose_image_tokenizer

logger = logging.getLogger(__name__)


class _Painter:
    def __init__(self, settings: Settings) -> None:
        self.stored, self.sampling = StoredModel(settings), sampling_config(settings, "seq_length")
        self.tokenizer, self.coder = self.stored.tokenizer, choose_image_tokenizer(settings, self.stored.source.about)
        codes = self.coder.model_setting(self.stored.source.described.image_tokenizer)
        self.model = self.stored.load(["lm"], image_tokenizer=codes)
        config = self.model.config
        self._grid = self.coder.grid(config.image_height, config.image_width, config.channels_num)

    def write(self, prompts: Sequence[Ids], limit: int, stops: Ids, banned: slice) -> Iterator[Ids]:
        self.model.config.check_length(max(map(len, prompts)) + limit - 1)
        requests = (Request(prompt, limit, number=number) for number, prompt in enumerate(prompts))
        for group in in_groups(requests, self.stored.config.batch_size):
            with self.stored.hardware.autocast(training=False):
                written = generate(self.model, group, self.sampling, stops, lambda _: [banned])
            yield from written

    def paint(self, prompts: Sequence[Ids], folder: str, suffix: str) -> None:
        paths = [Path(folder, f"output-{number}.{suffix}") for number in range(len(prompts))]
        words = len(self.tokenizer)
        check_output(paths[0])
        images = import_extra("PIL.Image", "vision", "writing images")
        for path, ids in zip(paths, self.write(prompts, math.prod(self._grid), [], slice(words)), strict=True):
            codes = torch.tensor(ids, device=self.stored.hardware.device).view(1, *self._grid) - words
            pixels = self.coder.decode(codes)[0].permute(1, 2, 0).squeeze(2).cpu().numpy()
            with write_atomically(path) as file:
                images.fromarray(pixels).save(file, "PNG" if suffix == "png" else "JPEG")
        logger.info("Wrote %s", " to ".join(map(str, dict.fromkeys([paths[0], paths[-1]]))))

    def caption_ids(self, text: str, room: int) -> Ids:
        if len(ids := self.tokenizer.encode(text)) > room:
            logger.warning("The caption %r is cut to fit --seq_length", text[:40])
        if self.tokenizer.find_special("unk") in ids:
            logger.warning("The caption %r has a word that this model's vocabulary lacks", text[:40])
        return [*ids[: max(0, room)], self.tokenizer.special("sep")]


def generate_image(settings: Settings) -> None:
    """Draw pictures for each caption, as PNG files in --output_dir."""
    config = settings.build(DrawConfig)
    if (config.text is None) == (config.test_path is None):
        raise InputError("give either --text or --test_path")
    captions = [config.text or ""]
    if config.test_path:
        captions = [line for _, line in read_lines(config.test_path, settings)]
    settings.mark_needless(["max_new_tokens"], "a picture has a fixed number of codes")
    painter = _Painter(settings)
    opening, seq_length = painter.tokenizer.opening, painter.stored.config.seq_length
    prompts = [[*opening, *painter.caption_ids(text, seq_length - len(opening) - 1)] for text in captions]
    painter.paint([prompt for prompt in prompts for _ in range(config.samples_num)], config.output_dir, "png")


def generate_talk2face(settings: Settings) -> None:
    """Draw faces for a description, or print descriptions of a face, as --prompt says."""
    config = settings.build(Talk2FaceConfig)
    draws = config.prompt == "to_image"
    path = config.text_prefix_path if draws else config.image_prefix_path
    if path is None:
        raise InputError(f"--prompt {config.prompt} needs --{'text' if draws else 'image'}_prefix_path")
    painter = _Painter(settings)
    tokenizer, words = painter.tokenizer, len(painter.tokenizer)
    task = [*tokenizer.opening, *tokenizer.encode(config.prompt.replace("_", " ")), sep := tokenizer.special("sep")]
    if draws:
        caption = painter.caption_ids(read_lines(path, settings)[0][1], config.seq_length)
        painter.paint([task + caption] * config.samples_num, config.output_dir, "jpg")
        return
    pixels = torch.from_numpy(read_image(path, painter.model.config, None))[None]
    prompt = [*task, *(painter.coder.encode(pixels)[0] + words).tolist(), sep]
    limit = painter.sampling.max_new_tokens or config.seq_length
    for ids in painter.write([prompt] * config.samples_num, limit, [sep], slice(words, None)):
        print(tokenizer.readable(ids))
