"""Continue prompts, or write targets for them, with a stored model."""

import logging
from collections.abc import Iterable, Iterator

from tencentpretrain.config.tools import SamplingConfig
from tencentpretrain.data.example import in_groups
from tencentpretrain.errors import InputError
from tencentpretrain.generation import Request, generate
from tencentpretrain.inference.stored_model import StoredModel
from tencentpretrain.loading.tokenizer import choose_target_tokenizer

logger = logging.getLogger(__name__)


class TextGenerator:
    """A model that continues prompts or, with a decoder, writes targets for them."""

    def __init__(self, runner: StoredModel) -> None:
        self._runner, self._settings, self.tokenizer = runner, runner.settings, runner.tokenizer
        self.has_decoder = runner.settings["decoder"] is not None
        if runner.settings["image_tokenizer"]:
            raise InputError(f"{runner.settings['load_model_path']}: writes images; use generate_image.py")
        if self.has_decoder:
            self.tokenizer = choose_target_tokenizer(runner.settings, [runner.source.stored], runner.tokenizer)
        self._model = runner.load(["lm"], None if self.tokenizer is runner.tokenizer else self.tokenizer)
        if self.has_decoder:
            self._model.config.check_length(runner.settings["seq_length"])
        elif self._model.encoder.sight not in (None, "causal", "causal_with_prefix"):
            raise InputError(
                f"{runner.settings['load_model_path']}: does not read left to right, so it cannot continue a text"
            )

    def request(self, prompt: str, place: str, number: int, config: SamplingConfig) -> Request:
        settings, model, tokenizer = self._settings, self._model.config, self.tokenizer
        ids, source = self._runner.tokenizer.encode_prompt(prompt), None
        if self.has_decoder:
            start = tokenizer.spec.decoder_start or tokenizer.decoder_opening
            limit, source = (
                max(1, settings["tgt_seq_length"] - len(start)),
                self._runner.tokenizer.frame([ids], settings["seq_length"]),
            )
            if source.was_cut:
                logger.warning("%s: is cut at --seq_length %d", place, settings["seq_length"])
        else:
            closing = [tokenizer.special("sep")] * (self._model.encoder.sight == "causal_with_prefix")
            start = [*tokenizer.opening, *ids, *closing] or [tokenizer.special("cls")]
            limit = settings["seq_length"] - len(start)
        limit = config.max_new_tokens or limit
        if "pos" in (model.tgt_embedding if self.has_decoder else model.embedding):
            limit = min(limit, model.max_seq_length + 1 - len(start))
        if limit < 1:
            raise InputError(
                f"{place}: its {len(start)} tokens leave no room within --seq_length or the "
                "model's max_seq_length; --max_new_tokens lifts the former"
            )
        return Request(start, limit, source and source.ids, number)

    def write(self, requests: Iterable[Request], config: SamplingConfig) -> Iterator[str]:
        """A language model's text begins with its prompt."""
        stop_ids = self.tokenizer.spec.stop_ids or [self.tokenizer.special("sep")]
        for group in in_groups(requests, self._settings["batch_size"]):
            with self._runner.hardware.autocast(training=False):
                written = generate(self._model, group, config, stop_ids)
            for request, ids in zip(group, written, strict=True):
                yield self.tokenizer.readable(ids if self.has_decoder else [*request.start, *ids])
