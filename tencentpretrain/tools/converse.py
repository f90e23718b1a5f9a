"""A conversation in the terminal."""

import contextlib
import functools
import logging
import re
import sys
from collections.abc import Iterator

from tencentpretrain.chat.messages import Conversation, Message
from tencentpretrain.config.chat import ConverseConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import as_unicode
from tencentpretrain.inference.assistant import Assistant, stated_chat_sampling
from tencentpretrain.inference.sampling import add_stated_sampling, sampling_config
from tencentpretrain.inference.stored_model import StoredModel

logger = logging.getLogger(__name__)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey them.


def converse(settings: Settings) -> None:
    """Answer each line of standard input, and remember what was said."""
    stored, system = StoredModel(settings), settings.build(ConverseConfig).system_prompt
    add_stated_sampling(settings, stated_chat_sampling(stored), stored.name)
    sampling = sampling_config(settings, "seq_length")
    settings.mark_used(["seq_length"])
    assistant = Assistant(stored)
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    messages = opening
    for line in _lines():
        if line == "/new":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            reply = assistant.reply(Conversation(asked), sampling, _show)
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            logger.warning("%s", error)  # The conversation so far is worth keeping.
            continue
        messages = [*asked, {"role": "assistant", "content": reply}]


def _show(piece: str) -> None:
    print(_CONTROL_CHARACTERS.sub("", piece), end="", flush=True)


def _lines() -> Iterator[str]:
    lines: Iterator[str] = iter(sys.stdin)
    if sys.stdin.isatty():
        import readline  # noqa: F401 (it gives `input` editing and a history)

        print("/new starts again, and Ctrl-D ends.")
        lines = iter(functools.partial(input, "> "), None)
    with contextlib.suppress(EOFError):
        yield from (as_unicode(line.strip()) for line in lines if line.strip())
