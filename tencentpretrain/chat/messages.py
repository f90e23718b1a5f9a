"""Turn a row, in any of the usual layouts, into the messages that templates take."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tencentpretrain.errors import InputError, shown
from tencentpretrain.files.json_text import SpelledNumber, as_cell, is_null, parse_json

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_NAMING = "--text_column names another column"
_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question")
_PASSAGES = ("input", "context")
_ANSWERS = ("output", "completion", "response", "answers")
PROMPT_COLUMNS = (*_QUESTIONS, *_LISTS, *_PASSAGES, "system", "history", "tools")
CONVERSATION_COLUMNS = (*PROMPT_COLUMNS, *_ANSWERS)
NESTED_COLUMNS = (*_QUESTIONS, *_LISTS, *_ANSWERS, "history", "tools", "chosen", "rejected")
_LISTED_MESSAGES = re.compile(rf"""\s*\[\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.DOTALL)


class Conversation(NamedTuple):
    """Messages, and the tools that the assistant may call."""

    messages: list[Message]
    tools: list[Any] | None = None


class Preference(NamedTuple):
    """Two conversations that begin with the same `shared` messages."""

    chosen: Conversation
    rejected: Conversation
    shared: int


def conversation_of(row: Mapping[str, Any]) -> Conversation:
    """Read `messages`, ShareGPT's `conversations`, Alpaca's fields, or `prompt` and `completion`."""
    row = _filled(row)
    messages, answer = _prompt_of(row), _first_of(row, _ANSWERS)
    if not messages:
        raise InputError(f"needs messages, conversations, instruction and output, or prompt and completion; {_NAMING}")
    if answer and (messages[-1]["role"] != "assistant" or not _first_of(row, _LISTS)):
        messages += _turns(row[answer], "assistant", answer)
    _check_answers(messages)
    return Conversation(_with_system(row, messages), tools_of(row.get("tools")))


def preference_of(row: Mapping[str, Any]) -> Preference:
    """Read `prompt`, `chosen` and `rejected`. The answers may also be whole conversations."""
    sides = [_turns(row[name], "assistant", name) for name in ("chosen", "rejected")]
    if all(side and side[0]["role"] == "assistant" for side in sides):
        if not (prompt := _prompt_of(_filled(row))):
            raise InputError(f"has no prompt; {_NAMING}")
        sides = [prompt + side for side in sides]
    chosen, rejected = (_with_system(row, side) for side in sides)
    if chosen == rejected:
        raise InputError("chosen and rejected are the same")
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shared = next((number for number, (one, other) in pairs if one != other), min(len(chosen), len(rejected)))
    if not all(side[shared:] and side[shared]["role"] == "assistant" for side in (chosen, rejected)):
        raise InputError("chosen and rejected must each go on from the same prompt with an assistant turn")
    for side in (chosen, rejected):
        _check_answers(side[shared:])
    tools = tools_of(row.get("tools"))
    return Preference(Conversation(chosen, tools), Conversation(rejected, tools), shared)


def messages_of(value: Any, name: str = "messages") -> list[Message]:
    """Check a list of messages, and spell each as templates expect it."""
    value = _parsed(value, name)
    if not isinstance(value, list | tuple):
        raise InputError(f"{name} must be a list of messages, not {shown(value)}")
    return [_message(one, f"{name}[{number}]") for number, one in enumerate(value)]


def is_learned(message: Message) -> bool:
    """Whether the loss falls on this message. OpenAI's files exempt one by a `weight` of 0."""
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def _check_answers(messages: list[Message]) -> None:
    answers = list(filter(is_learned, messages))
    if not answers:
        raise InputError("has no assistant turn to learn")
    if not all(one["content"].strip() or "tool_calls" in one for one in answers):
        raise InputError("has an empty assistant turn")


def _filled(row: Mapping[str, Any]) -> dict[str, Any]:
    """A table of mixed layouts has empty cells where JSON has no key."""
    return {name: cell for name, cell in row.items() if not isinstance(cell, str) or cell.strip()}


def _first_of(row: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in row), None)


def _prompt_of(row: Mapping[str, Any]) -> list[Message]:
    if name := _first_of(row, _LISTS):
        return messages_of(row[name], name)
    name, passages = _first_of(row, _QUESTIONS), [row[name] for name in _PASSAGES if name in row]
    if name and not _is_text(row[name]):
        if passages:
            raise InputError(f"its {name} is a list of messages, which leaves no place for its input or context")
        return _turns(row[name], "user", name)
    parts = [row[name], *passages] if name else passages
    return [*_history_of(row), {"role": "user", "content": "\n\n".join(parts)}] if parts else []


def _is_text(cell: Any) -> bool:
    """Tell a text from messages, which a table's cell holds as JSON."""
    return isinstance(cell, str) and not _LISTED_MESSAGES.match(cell)


def _history_of(row: Mapping[str, Any]) -> list[Message]:
    """Alpaca's files may list earlier exchanges as pairs of texts."""
    pairs = _parsed(row.get("history") or [], "history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError("history must be a list of pairs, each a question and its answer")
    turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
    return messages_of([{"role": role, "content": text} for role, text in turns], "history")


def _turns(value: Any, role: str, name: str) -> list[Message]:
    if _is_text(value):
        return [{"role": role, "content": value}]
    return [_message(value, name)] if isinstance(value, Mapping) else messages_of(value, name)


def _with_system(row: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    system = {"role": "system", "content": row.get("system", "")}
    if not system["content"].strip() or messages[:1] == [system]:
        return messages
    if messages and messages[0]["role"] == "system":
        raise InputError("its system differs from the system turn among its messages")
    return [system, *messages]


def tools_of(value: Any) -> list[Any] | None:
    """Check a list of tools, each a JSON schema."""
    tools = _plain(_parsed(value or [], "tools"))
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"tools must be a list of objects, not {shown(tools)}")
    return tools or None


def _message(given: Any, name: str) -> Message:
    if not isinstance(given, Mapping):
        raise InputError(f"{name} must be an object with a role and a content, not {shown(given)}")
    rest = {key: value for key, value in given.items() if not is_null(value)}
    spelled, content = rest.pop("role", rest.pop("from", None)), rest.pop("content", rest.pop("value", ""))
    if (role := _ROLES.get(str(spelled).strip().lower())) is None:
        raise InputError(
            f"{name} has the unknown role {shown(spelled)}; the roles are system, user, assistant and tool"
        )
    message = {"role": role, "content": _text(content, name), **_plain(rest)}
    if spelled == "function_call":  # ShareGPT has the call as the turn's text.
        calls = _plain(_parsed(content, name))
        message |= {"content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}
    if "function_call" in message:  # OpenAI's older form.
        message["tool_calls"] = [message.pop("function_call")]
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise InputError(f"{name}.tool_calls must be a list, not {shown(calls)}")
        message["tool_calls"] = [_tool_call(call, name) for call in calls]
    elif "content" not in given and "value" not in given:
        raise InputError(f"{name} has no content")
    return message


def _text(content: Any, name: str) -> str:
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        return "".join(_text(part.get("text"), name) for part in content)
    if (text := as_cell(content)) is None:
        raise InputError(f"{name} must hold text, not {shown(content)}")
    return text


def _tool_call(call: Any, name: str) -> dict[str, Any]:
    """OpenAI's files hold the arguments as JSON text, which a template would quote a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{name} has a tool call that names no function: {shown(call)}")
    arguments = _plain(_parsed(function.get("arguments") or {}, f"the arguments in {name}"))
    outer = call if "function" in call else {}
    return {"type": "function", **outer, "function": function | {"arguments": arguments}}


def _parsed(value: Any, name: str) -> Any:
    """A table's cell holds a list as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value, name)
    except InputError:
        raise InputError(f"{name} must be a list or an object, or their JSON, not {shown(value)}") from None


def _plain(value: Any) -> Any:
    """Undo the table reader's care for how numbers are spelled."""
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return float(value) if isinstance(value, SpelledNumber) else value
