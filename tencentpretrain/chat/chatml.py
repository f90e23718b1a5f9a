"""Give a tokenizer a chat template: ChatML with its two markers, or one from a file."""

import dataclasses
import json

from tencentpretrain.chat.template import ChatTemplate
from tencentpretrain.tokenizers import Tokenizer
from tencentpretrain.tokenizers.base import TokenizerSpec
from tencentpretrain.tokenizers.export import named_tokens, rebuild
from tencentpretrain.tokenizers.huggingface import HuggingFaceTokenizer

START, END = "<|im_start|>", "<|im_end|>"
# Tool calls stand between the tags that Hermes and Qwen use, which servers know how to parse.
CHATML = r"""{%- if tools %}
    {{- '<|im_start|>system\nYou may call these tools:\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' if not loop.last }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first }}
        {{- '<tool_call>\n' }}
        {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
        {{- '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


def with_template(tokenizer: Tokenizer, template: str) -> Tokenizer:
    """Return the tokenizer with this template, as one of the `tokenizers` library. ChatML brings its markers."""
    import tokenizers

    spec = tokenizer.spec
    backend = tokenizers.Tokenizer.from_str(spec.huggingface) if spec.huggingface else rebuild(tokenizer, True)
    markers = [] if spec.huggingface else [tokenizer.tokens[number] for number in sorted(tokenizer.markers)]
    settings, roles = named_tokens(tokenizer), spec.special_tokens
    if template == CHATML:
        markers += [START, END]
        settings, roles = settings | {"eos_token": END}, roles | {"sep": END}
        if opening := "".join(tokenizer.tokens[number] for number in tokenizer.opening):
            template = f"{{{{- {json.dumps(opening)} }}}}\n{template}"  # The model has always seen it first.
    backend.add_special_tokens(markers)
    stops = spec.stop_ids or [number for number in [tokenizer.find_special("sep")] if number is not None]
    changed = TokenizerSpec(
        "hfpretrained",
        huggingface=backend.to_str(),
        special_tokens=roles,
        stop_ids=stops,
        huggingface_config=settings | {"chat_template": template},
    )
    return HuggingFaceTokenizer(changed, tokenizer.source)


def stopping_at_turns(template: ChatTemplate) -> Tokenizer:
    """Return the template's tokenizer, with the end of an assistant's turn among its stop tokens."""
    tokenizer, end = template.tokenizer, template.end_marker
    if end is not None and end not in tokenizer.spec.stop_ids:
        tokenizer.spec = dataclasses.replace(tokenizer.spec, stop_ids=[end, *tokenizer.spec.stop_ids])
    return tokenizer
