"""Write the next turn of a conversation with a stored chat model."""

import logging
from collections.abc import Callable
from typing import Any

from tencentpretrain.chat.chatml import stopping_at_turns
from tencentpretrain.chat.messages import Conversation
from tencentpretrain.chat.template import ChatTemplate
from tencentpretrain.config.settings import Source
from tencentpretrain.config.tools import SamplingConfig
from tencentpretrain.errors import InputError
from tencentpretrain.generation import Ids, Request, generate
from tencentpretrain.inference.sampling import warn_of_unused
from tencentpretrain.inference.stored_model import StoredModel

logger = logging.getLogger(__name__)

_LONGEST_REPLY = 1024


class Assistant:
    """Replies within seq_length, which by default is all that the model can read."""

    def __init__(self, stored: StoredModel) -> None:
        self._stored, described = stored, stored.source.described
        if described.mask != "causal" or described.decoder:
            raise InputError(f"{stored.name}: is no causal language model, so it cannot converse")
        self._template = ChatTemplate(stored.tokenizer)
        self._tokenizer = stopping_at_turns(self._template)
        stored.settings.add(Source.DERIVED, {"seq_length": described.max_seq_length}, stored.name)
        self._model = stored.load(["lm"])
        self._model.config.check_length(stored.config.seq_length)
        self.stated_sampling = stated_chat_sampling(stored)
        warn_of_unused(self.stated_sampling, stored.name)

    def reply(
        self, conversation: Conversation, config: SamplingConfig, show: Callable[[str], object] = lambda piece: None
    ) -> str:
        """Return the reply alone. `show` gets it piece by piece, as it is written, and then a line end."""
        wanted, context = config.max_new_tokens or _LONGEST_REPLY, self._stored.config.seq_length
        prompt = self._prompt(conversation, room=context - min(wanted, context // 4))
        if len(prompt) >= context:
            raise InputError(f"the message makes {len(prompt)} tokens, which leaves no room within {context}")
        request = Request(prompt, min(wanted, context - len(prompt)), number=len(conversation.messages))
        stops, shown = self._tokenizer.spec.stop_ids or [self._tokenizer.special("sep")], ""

        def show_more(ids: Ids) -> None:
            nonlocal shown
            text = self._text(ids).rstrip("\ufffd")  # A character may take several tokens.
            if text.startswith(shown):
                show(text.removeprefix(shown))
                shown = text

        with self._stored.hardware.autocast(training=False):
            (written,) = generate(self._model, [request], config, stops, watch=show_more)
        show(self._text(written)[len(shown) :] + "\n")
        if written[-1] not in stops:
            logger.warning("The reply was cut at %d tokens, by --max_new_tokens or --seq_length", len(written))
        return self._text(written)

    def _prompt(self, conversation: Conversation, room: int) -> Ids:
        """Forget the earliest exchanges until the rest fits."""
        messages = conversation.messages
        system = [one for one in messages[:1] if one["role"] == "system"]
        later_questions = [number for number, one in enumerate(messages) if one["role"] == "user"][1:]
        prompt, forgotten = self._template.prompt(conversation), 0
        while len(prompt) > room and forgotten < len(later_questions):
            prompt = self._template.prompt(
                conversation._replace(messages=system + messages[later_questions[forgotten] :])
            )
            forgotten += 1
        if forgotten:
            logger.warning(
                "The conversation is too long for the model, which is not shown its first %d exchanges", forgotten
            )
        return prompt

    def _text(self, ids: Ids) -> str:
        return self._tokenizer.readable(number for number in ids if number < len(self._tokenizer)).strip()


def stated_chat_sampling(stored: StoredModel) -> dict[str, Any]:
    """As in transformers, a chat model samples only if its generation config or a flag says so."""
    return {"do_sample": False} | stored.source.about.get("generation", {})
