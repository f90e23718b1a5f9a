"""Our ids are `apply_chat_template`'s, and the labels lie on the assistant's turns. The templates ship with TRL."""

import datetime
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tencentpretrain.chat.chatml import CHATML
from tencentpretrain.chat.messages import Conversation, conversation_of
from tencentpretrain.chat.template import ChatTemplate
from tencentpretrain.errors import InputError
from tests.chat.cases import import_trl, learned_spans, save_tokenizer, template_of, turns
from tests.support import DATA, needs_shared

CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
# Each template's markers, of which the last ends a turn.
TEMPLATES = {
    "smollm2": CHATML_MARKERS,
    "qwen2_5": CHATML_MARKERS,
    "llama3_1": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "llama3_2": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),  # It prints the date.
    "gemma3": ("<start_of_turn>", "<end_of_turn>"),
    "phi3": ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
    "mistral": ("[INST]", "[/INST]", "<eos>"),
}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"days": 1.5}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecast", "parameters": {}}}]
WITH_TOOLS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "dry"},
    {"role": "assistant", "content": "No."},
]


def open_template(folder, name):
    source = CHATML if name == "chatml" else Path(import_trl().__file__).with_name("chat_templates") / f"{name}.jinja"
    text = source if isinstance(source, str) else source.read_text()
    theirs = save_tokenizer(folder, TEMPLATES.get(name, CHATML_MARKERS), text)
    return template_of(folder), theirs


def check(template, theirs, messages, end):
    (transcript,) = template.transcripts(Conversation(messages))
    assert transcript.ids == theirs.apply_chat_template(messages)["input_ids"]
    spans = [span.removesuffix(end).strip() + span[-len(end) :] for span in learned_spans(template, transcript)]
    assert spans == [one["content"].strip() + end for one in messages if one["role"] == "assistant"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_labelled_spans(tmp_path, name):
    template, theirs = open_template(tmp_path, name)
    messages = turns("red green?", "blue, 中文\n\npink", " cat ", " dog\n", "again", "blue")
    check(template, theirs, messages, TEMPLATES[name][-1])
    asked = theirs.apply_chat_template(messages[:3], add_generation_prompt=True)["input_ids"]
    assert template.prompt(Conversation(messages[:3])) == asked


@needs_shared
@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "mistral"])
def test_real_conversations(tmp_path, name):
    template, theirs = open_template(tmp_path, name)
    for line in (DATA / "chat/dev.jsonl").read_text().splitlines():
        check(template, theirs, json.loads(line)["messages"], TEMPLATES[name][-1])


@pytest.mark.parametrize("name", ["chatml", "qwen2_5", "llama3_1"])
def test_system_turns_and_tool_calls(tmp_path, name):
    template, theirs = open_template(tmp_path, name)
    (transcript,) = template.transcripts(Conversation(WITH_TOOLS, TOOLS))
    assert transcript.ids == theirs.apply_chat_template(WITH_TOOLS, tools=TOOLS)["input_ids"]
    call, reply = learned_spans(template, transcript)
    end = template.tokenizer.tokens[template.end_marker]
    assert '"name": "weather"' in call and '{"days": 1.5}' in call and call.endswith(end)
    assert reply == f"No.{end}"


@pytest.mark.parametrize(("tools", "fault"), [(TOOLS, "the tools"), (None, "tool calls")])
def test_what_a_template_would_leave_out_is_refused(tmp_path, tools, fault):
    template, _ = open_template(tmp_path, "smollm2")
    with pytest.raises(InputError, match=f"leaves out {fault}"):
        template.transcripts(Conversation(WITH_TOOLS, tools))


def test_a_turn_that_the_template_later_rewrites_is_learned_as_it_is_written(tmp_path):
    template, theirs = open_template(tmp_path, "qwen3")
    messages = turns("red?", "<think>\nwhy\n</think>\n\ngreen", "cat?", "<think>\nso\n</think>\n\ndog")
    for count, transcript in zip((2, 4), template.transcripts(Conversation(messages)), strict=True):
        assert transcript.ids == theirs.apply_chat_template(messages[:count])["input_ids"]
        assert learned_spans(template, transcript) == [messages[count - 1]["content"] + "<|im_end|>"]


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    return open_template(tmp_path_factory.mktemp("chatml"), "chatml")[0]


PIECES = st.sampled_from([*CHATML_MARKERS, "<eos>", "assistant\n", " ", "red", "<|", "é", "\n"])


@given(st.lists(st.lists(PIECES, max_size=5).map(lambda pieces: "".join(pieces) + "."), min_size=4, max_size=4))
def test_a_typed_marker_stays_text(chatml, texts):
    (transcript,) = chatml.transcripts(Conversation(turns(*texts)))
    tokenizer = chatml.tokenizer
    assert [tokenizer.tokens[one] for one in transcript.ids if one in tokenizer.markers] == [*CHATML_MARKERS] * 4
    assert tokenizer.decode(transcript.ids) == "".join(
        f"<|im_start|>{one['role']}\n{one['content']}<|im_end|>\n" for one in turns(*texts)
    )
    spans = [span.lstrip() for span in learned_spans(chatml, transcript)]  # A token may begin in the header's line end.
    assert spans == [f"{text.lstrip()}<|im_end|>" for text in texts[1::2]]


def test_the_date_that_a_template_prints_can_be_fixed(tmp_path):
    tokenizer = open_template(tmp_path, "llama3_2")[0].tokenizer
    prompt = ChatTemplate(tokenizer, datetime.date(2001, 2, 3)).prompt(Conversation(turns("red")))
    assert "03 Feb 2001" in tokenizer.decode(prompt)


def test_a_template_cannot_reach_python(tmp_path):
    save_tokenizer(tmp_path, template="{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(InputError, match=r"the chat template fails: .*unsafe"):
        template_of(tmp_path).prompt(Conversation(turns("red")))


SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, *turns("a\n\nb", "c")]},
        {"messages": json.dumps([SYSTEM, *turns("a\n\nb", "c")])},
        {"system": "Be brief.", "conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]},
        {"system": "Be brief.", "instruction": "a", "input": "b", "output": "c"},
        {"system": "Be brief.", "prompt": "a\n\nb", "completion": "c"},
        {"prompt": [SYSTEM, *turns("a\n\nb")], "completion": turns("", "c")[1:]},
        {"messages": [SYSTEM | {"name": None}, *turns([{"type": "text", "text": "a\n\nb"}], "c")]},
    ],
)
def test_every_layout_gives_the_same_messages(row):
    assert conversation_of(row) == Conversation([SYSTEM, *turns("a\n\nb", "c")])


def test_tool_calls_as_openai_and_sharegpt_store_them():
    quoted = CALL | {"function": {"name": "weather", "arguments": '{"days": 1.5}'}}
    openai = [*WITH_TOOLS[:2], {"role": "assistant", "content": None, "tool_calls": [quoted]}, *WITH_TOOLS[3:]]
    said = ("Be brief.", "Rain?", json.dumps(CALL["function"]), "dry", "No.")
    roles = ("system", "human", "function_call", "observation", "gpt")
    sharegpt = [{"from": role, "value": text} for role, text in zip(roles, said, strict=True)]
    for row in ({"messages": openai, "tools": TOOLS}, {"conversations": sharegpt, "tools": json.dumps(TOOLS)}):
        assert conversation_of(row) == Conversation(WITH_TOOLS, TOOLS)
