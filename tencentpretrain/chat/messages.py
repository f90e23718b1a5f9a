"""Turn a row, in any of the usual layouts, into the messages that templates take."""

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
_LISTS = ("messages", "conversations", "conversation")
_ANSWERS = ("output", "completion", "response")
PROMPT_COLUMNS = ("instruction", "input", "prompt", *_LISTS, "system", "history", "tools")
CONVERSATION_COLUMNS = (*PROMPT_COLUMNS, *_ANSWERS)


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
    messages = _prompt_of(row)
    if not any(name in row for name in _LISTS):
        answers = [name for name in _ANSWERS if name in row]
        if not messages or not answers:
            raise InputError("needs messages, conversations, instruction and output, or prompt and completion")
        messages += _turns(row[answers[0]], "assistant", answers[0])
    if not any(map(is_learned, messages)):
        raise InputError("has no assistant turn to learn")
    return Conversation(_with_system(row, messages), tools_of(row.get("tools")))


def preference_of(row: Mapping[str, Any]) -> Preference:
    """Read `prompt`, `chosen` and `rejected`. The answers may also be whole conversations."""
    sides = [_turns(row[name], "assistant", name) for name in ("chosen", "rejected")]
    if all(side and side[0]["role"] == "assistant" for side in sides):
        if not (prompt := _prompt_of(row)):
            raise InputError("has no prompt")
        sides = [prompt + side for side in sides]
    chosen, rejected = (_with_system(row, side) for side in sides)
    if chosen == rejected:
        raise InputError("chosen and rejected are the same")
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shared = next((number for number, (one, other) in pairs if one != other), min(len(chosen), len(rejected)))
    if not all(side[shared:] and side[shared]["role"] == "assistant" for side in (chosen, rejected)):
        raise InputError("chosen and rejected must each go on from the same prompt with an assistant turn")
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


def _prompt_of(row: Mapping[str, Any]) -> list[Message]:
    if lists := [name for name in _LISTS if name in row]:
        return messages_of(row[lists[0]], lists[0])
    if "instruction" not in row and "prompt" in row and not isinstance(row["prompt"], str):
        return _turns(row["prompt"], "user", "prompt")
    parts = (row.get("instruction", row.get("prompt", "")), row.get("input", ""))
    text = "\n\n".join(part for part in parts if part.strip())
    return [*_history_of(row), {"role": "user", "content": text}] if text else []


def _history_of(row: Mapping[str, Any]) -> list[Message]:
    """Alpaca's files may list earlier exchanges as pairs of texts."""
    pairs = _parsed(row.get("history") or [], "history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError("history must be a list of pairs, each a question and its answer")
    turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
    return messages_of([{"role": role, "content": text} for role, text in turns], "history")


def _turns(value: Any, role: str, name: str) -> list[Message]:
    if isinstance(value, list | tuple):
        return messages_of(value, name)
    return [_message(value if isinstance(value, Mapping) else {"role": role, "content": value}, name)]


def _with_system(row: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    if not row.get("system", "").strip() or (messages and messages[0]["role"] == "system"):
        return messages
    return [{"role": "system", "content": row["system"]}, *messages]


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
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise InputError(f"{name}.tool_calls must be a list, not {shown(calls)}")
        message["tool_calls"] = [_tool_call(call, name) for call in calls]
    elif role == "assistant" and not message["content"].strip():
        raise InputError(f"{name} is an empty assistant turn")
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
