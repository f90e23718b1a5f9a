"""Render conversations with a tokenizer's chat template, and find the tokens that the assistant writes."""

import datetime
import functools
import json
import logging
import os
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from tencentpretrain.chat.messages import Conversation, Message, is_learned
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.tokenizers import Tokenizer
from tencentpretrain.tokenizers.base import Token
from tencentpretrain.tokenizers.huggingface import HuggingFaceTokenizer

logger = logging.getLogger(__name__)

_DATE = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
# Unicode keeps these two for a program's own use.
_TYPED = "\ufdd0"
_PROBE = "\ufdd1"
_ASKED: Message = {"role": "user", "content": "?"}


class Transcript(NamedTuple):
    """The ids of a conversation, and for each whether the assistant is to learn it."""

    ids: list[int]
    learned: list[bool]


class _Turn(NamedTuple):
    """Where an assistant's turn lies in `text`, the conversation up to it."""

    number: int
    text: str
    start: int
    stop: int


def has_template(tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer says how conversations are written."""
    return bool(tokenizer.spec.huggingface_config.get("chat_template"))


class ChatTemplate:
    """Runs the template in transformers' sandbox. One that prints the date gets `today`, so that runs repeat."""

    def __init__(self, tokenizer: Tokenizer, today: datetime.date | None = None) -> None:
        if not (isinstance(tokenizer, HuggingFaceTokenizer) and has_template(tokenizer)):
            raise InputError(f"{tokenizer.source}: has no chat template; `finetune chat` gives a base model one")
        self._library = import_extra("transformers.utils.chat_template_utils", "transformers", "a chat template")
        self.tokenizer, settings = tokenizer, tokenizer.spec.huggingface_config
        self._sources = settings["chat_template"]
        if isinstance(self._sources, list):
            self._sources = {one["name"]: one["template"] for one in self._sources}
        self._variables = {name: token for name, token in settings.items() if name.endswith("_token")}
        self._today = today or datetime.date.today()
        self._has_warned = False
        spellings = sorted((tokenizer.tokens[number] for number in tokenizer.markers), key=len, reverse=True)
        self._markers = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    @property
    def end_marker(self) -> int | None:
        """The token with which the template closes an assistant's turn, if it has one."""
        found = self._markers.search(self._closing)
        return self.tokenizer.ids[found[0]] if found else None

    def prompt(self, conversation: Conversation) -> list[int]:
        """Return the ids from which the assistant's next turn is written."""
        self._check_shown(conversation)
        return [token.id for token in self._tokens(conversation, self._render(conversation, asks=True), asks=True)]

    def transcripts(self, conversation: Conversation, first: int = 0) -> list[Transcript]:
        """Label the assistant's turns from message `first` on.

        That usually takes one transcript. Some templates rewrite a turn once it is past, such as by dropping its
        reasoning. That turn gets a transcript of its own, and so is learned as it will be written.
        """
        messages = conversation.messages
        numbers = [number for number, one in enumerate(messages) if number >= first and is_learned(one)]
        self._check_shown(conversation._replace(messages=messages[: max(numbers, default=0) + 1]))
        left, transcripts = [self._turn(conversation, number) for number in numbers], list[Transcript]()
        while left:
            last = left[-1]
            turns = [turn for turn in left if last.text.startswith(turn.text[: turn.stop])]
            left = [turn for turn in left if turn not in turns]
            tokens = self._tokens(conversation._replace(messages=messages[: last.number + 1]), last.text, asks=False)
            learned = [any(one.stop > turn.start and one.start < turn.stop for turn in turns) for one in tokens]
            transcripts.insert(0, Transcript([token.id for token in tokens], learned))
        return transcripts

    def _turn(self, conversation: Conversation, number: int) -> _Turn:
        before = conversation.messages[:number]
        text = self._render(conversation._replace(messages=conversation.messages[: number + 1]))
        prompt = self._render(conversation._replace(messages=before), asks=True) if before else _PROBE
        if not text.startswith(prompt):  # Then the turn begins where another answer would differ.
            other = self._render(conversation._replace(messages=[*before, {"role": "assistant", "content": _PROBE}]))
            prompt = os.path.commonprefix([text, other])  # noqa: RUF071 (these are no paths)
        self._warn_of_lost_reasoning(conversation.messages[number], text)
        marker = self._markers.search(self._closing)
        spare = self._closing[marker.end() :] if marker else ""
        return _Turn(number, text, len(prompt), len(text.removesuffix(spare)))

    def _warn_of_lost_reasoning(self, message: Message, text: str) -> None:
        reasoning = next(filter(None, map(message.get, ("reasoning_content", "thinking", "reasoning"))), "")
        if str(reasoning).strip() not in text and not self._has_warned:
            logger.warning("The chat template leaves out the turns' reasoning; --chat_template_path chatml does not")
            self._has_warned = True

    @functools.cached_property
    def _closing(self) -> str:
        """What follows the words of the assistant's last turn."""
        text = self._render(Conversation([_ASKED, {"role": "assistant", "content": _PROBE}]))
        if _PROBE not in text:
            raise InputError("the chat template leaves out the assistant's turns")
        return text.rpartition(_PROBE)[2]

    def _check_shown(self, conversation: Conversation) -> None:
        """Many templates pass over what they do not know."""
        variations = list(_variations(conversation))
        text = self._render(conversation) if variations else None
        for what, changed in variations:
            if self._render(changed) == text:
                raise InputError(f"the chat template leaves out {what}; --chat_template_path chatml does not")

    def _render(self, conversation: Conversation, asks: bool = False) -> str:
        source = self._sources
        if isinstance(source, dict):
            source = source.get("tool_use" if conversation.tools and "tool_use" in source else "default")
        try:
            texts, _ = self._library.render_jinja_template(
                conversations=[conversation.messages],
                tools=conversation.tools,
                chat_template=_DATE.sub(lambda call: json.dumps(self._today.strftime(call[2])), source),
                add_generation_prompt=asks,
                **self._variables,
            )
        except Exception as error:  # A template raises whatever its expressions do.
            raise InputError(f"the chat template fails: {' '.join(str(error).split())[:200]}") from error
        return texts[0]

    def _tokens(self, conversation: Conversation, text: str, asks: bool) -> list[Token]:
        """Encode the rendered conversation. Only the markers that the template wrote become their tokens."""
        tokens, flagged = self.tokenizer.encode_prompt_with_spans(text), self._flagged(conversation)
        if flagged == conversation:
            return tokens
        flagged_text = self._render(flagged, asks)
        if flagged_text.replace(_TYPED, "") != text:
            raise InputError("a message spells a special token, which this chat template cannot keep as text")
        typed = [found.start() - count for count, found in enumerate(re.finditer(_TYPED, flagged_text))]
        return list(self._with_typed_as_text(tokens, text, typed))

    def _flagged(self, value: Any) -> Any:
        """Put a flag before each marker that is spelled within the data."""
        if isinstance(value, str):
            return self._markers.sub(lambda found: _TYPED + found[0], value)
        if isinstance(value, Conversation):
            return Conversation(*map(self._flagged, value))
        if isinstance(value, dict):
            return {self._flagged(key): self._flagged(part) for key, part in value.items()}
        return list(map(self._flagged, value)) if isinstance(value, list) else value

    def _with_typed_as_text(self, tokens: list[Token], text: str, typed: Collection[int]) -> Iterator[Token]:
        """Encode again, as plain text, each stretch between the template's own markers that holds a typed one."""
        stretch, start, markers = list[Token](), 0, self.tokenizer.markers
        for token in [*tokens, Token(-1, len(text), len(text))]:
            is_own_marker = token.id in markers and not any(token.start <= at < token.stop for at in typed)
            if not is_own_marker and token.id >= 0:
                stretch.append(token)
                continue
            if any(start <= at < token.start for at in typed):
                plain = self.tokenizer.encode_with_spans(text[start : token.start])
                stretch = [Token(one.id, start + one.start, start + one.stop) for one in plain]
            yield from stretch
            if is_own_marker:
                yield token
            stretch, start = [], token.stop


def _variations(conversation: Conversation) -> Iterator[tuple[str, Conversation]]:
    """Yield the conversation with one of its less usual parts changed, after that part's name."""
    messages = conversation.messages
    if conversation.tools:
        yield "the tools", conversation._replace(tools=None)
    for number, message in enumerate(messages):
        if message["role"] in ("system", "tool") and message["content"].strip():
            what, changed = f"the {message['role']} turn", message | {"content": _PROBE}
        elif "tool_calls" in message:
            calls = [call | {"function": call["function"] | {"name": _PROBE}} for call in message["tool_calls"]]
            what, changed = "tool calls", message | {"tool_calls": calls}
        else:
            continue
        yield what, conversation._replace(messages=[*messages[:number], changed, *messages[number + 1 :]])
