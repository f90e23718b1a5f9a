"""A tiny base model with a byte-level tokenizer, and conversations in the toy language."""

import json
import random

import pytest
import tokenizers
import torch

from tencentpretrain.chat.template import ChatTemplate
from tencentpretrain.config import TokenizerConfig
from tencentpretrain.tokenizers import load_tokenizer
from tests.huggingface_models import MODELS, transformers
from tests.support import TOPICS, documents

CHAT = "finetune chat --train_path chat.jsonl --learning_rate 1e-2 --batch_tokens 256"
DPO = "finetune dpo --train_path pairs.jsonl --learning_rate 1e-3 --batch_tokens 256"


def save_tokenizer(folder, markers=(), template=None):
    built = tokenizers.Tokenizer(tokenizers.models.BPE())
    built.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=["<eos>", "<bos>", *markers],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    built.train_from_iterator([documents(), "user\nassistant\n" * 500], trainer)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=built, eos_token="<eos>", bos_token="<bos>")
    theirs.chat_template = template
    theirs.save_pretrained(folder)
    return theirs


def save_model(folder, name="llama", seed=0, **tokenizer):
    size = len(save_tokenizer(folder, **tokenizer))
    architecture, settings = MODELS[name]
    kind = getattr(transformers, architecture)
    length = {"n_positions" if name == "gpt2" else "max_position_embeddings": 128}
    settings = settings | length | {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    torch.manual_seed(seed)
    kind(kind.config_class(vocab_size=size, **settings)).save_pretrained(folder)


def template_of(folder):
    return ChatTemplate(load_tokenizer(TokenizerConfig(vocab_path=str(folder))))


def learned_spans(template, transcript):
    """The runs of labelled tokens, as text."""
    spans = []
    for number, (token, is_learned) in enumerate(zip(*transcript, strict=True)):
        if is_learned and not transcript.learned[number - 1]:
            spans.append([])
        if is_learned:
            spans[-1].append(token)
    return list(map(template.tokenizer.decode, spans))


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def answer(word, steps=1):
    """The right answer is the next two words of the question's topic."""
    topic = next(topic for topic in TOPICS if word in topic)
    return " ".join(topic[(topic.index(word) + steps + step) % 8] for step in range(2))


def conversations(count=64):
    rng = random.Random(0)
    questions = (rng.sample(TOPICS[0] + TOPICS[1], rng.randint(1, 3)) for _ in range(count))
    return [{"messages": turns(*(text for word in words for text in (word, answer(word))))} for words in questions]


def preferences():
    words = TOPICS[0] + TOPICS[1]
    return [
        {"prompt": " ".join([word] * times), "chosen": answer(word), "rejected": f"{answer(word, 4)} . ."}
        for word in words
        for times in (1, 2, 3)
    ]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def prepare(space, name="llama", **tokenizer):
    save_model(space.folder / "base", name, **tokenizer)
    space.write("chat.jsonl", jsonl(conversations()))
    space.write("pairs.jsonl", jsonl(preferences()))


def their_reply(model, tokenizer, messages, **options):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=12, do_sample=False, **options)
    return tokenizer.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def import_trl():
    return pytest.importorskip("trl")
