"""Continue prompts, or write targets for them, with a stored model."""

import logging
from collections.abc import Iterable, Iterator

from tencentpretrain.config.tools import SamplingConfig, TargetSideConfig
from tencentpretrain.data.example import in_groups
from tencentpretrain.errors import InputError
from tencentpretrain.generation import Request, generate
from tencentpretrain.inference.sampling import warn_of_unused
from tencentpretrain.inference.stored_model import StoredModel
from tencentpretrain.loading.tokenizer import choose_target_tokenizer

logger = logging.getLogger(__name__)


class TextGenerator:
    """Continues prompts with a language model or, if the model has a decoder, writes targets for them."""

    def __init__(self, stored: StoredModel) -> None:
        self._stored, self.tokenizer, described = stored, stored.tokenizer, stored.source.described
        self.has_decoder = described.decoder is not None
        if described.image_tokenizer:
            raise InputError(f"{stored.name}: writes images; use generate_image.py")
        if self.has_decoder:
            self.tokenizer = choose_target_tokenizer(stored.settings, [stored.source.stored], stored.tokenizer)
        self._model = stored.load(["lm"], None if self.tokenizer is stored.tokenizer else self.tokenizer)
        self.stated_sampling = stored.source.about.get("generation", {})
        warn_of_unused(self.stated_sampling, stored.name)
        self._target_side = stored.settings.build(TargetSideConfig)
        if self.has_decoder:
            self._model.config.check_length(stored.config.seq_length)
        elif self._model.encoder.sight not in (None, "causal", "causal_with_prefix"):
            raise InputError(f"{stored.name}: does not read left to right, so it cannot continue a text")

    def write(self, prompts: Iterable[tuple[str, str]], config: SamplingConfig) -> Iterator[str]:
        """Yield a text for each (place, prompt) pair. That of a language model begins with its prompt."""
        requests = [self._request(number, place, prompt, config) for number, (place, prompt) in enumerate(prompts)]
        stop_ids = self.tokenizer.spec.stop_ids or [self.tokenizer.special("sep")]
        for group in in_groups(requests, self._stored.config.batch_size):
            with self._stored.hardware.autocast(training=False):
                written = generate(self._model, group, config, stop_ids)
            for request, ids in zip(group, written, strict=True):
                yield self.tokenizer.readable(ids if self.has_decoder else [*request.start, *ids])

    def _request(self, number: int, place: str, prompt: str, config: SamplingConfig) -> Request:
        """Encode a prompt, and work out how many tokens may follow it."""
        model, tokenizer, seq_length = self._model.config, self.tokenizer, self._stored.config.seq_length
        ids, source_ids = self._stored.tokenizer.encode_prompt(prompt), None
        if self.has_decoder:
            opening = tokenizer.spec.decoder_start or tokenizer.decoder_opening
            limit = max(1, self._target_side.tgt_seq_length - len(opening))
            source_ids, _, was_cut = self._stored.tokenizer.frame([ids], seq_length)
            if was_cut:
                logger.warning("%s: is cut at --seq_length %d", place, seq_length)
        else:
            closing = [tokenizer.special("sep")] if self._model.encoder.sight == "causal_with_prefix" else []
            opening = [*tokenizer.opening, *ids, *closing] or [tokenizer.special("cls")]
            limit = seq_length - len(opening)
        limit = config.max_new_tokens or limit
        if "pos" in (model.tgt_embedding if self.has_decoder else model.embedding):
            limit = min(limit, model.max_seq_length + 1 - len(opening))
        if limit < 1:
            raise InputError(
                f"{place}: its {len(opening)} tokens leave no room within --seq_length or the "
                "model's max_seq_length; --max_new_tokens lifts the former"
            )
        return Request(opening, limit, source_ids, number)
