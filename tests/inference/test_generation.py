"""Generation against transformers, and the cache against reading everything again."""

import shutil

import pytest
import torch

from tencentpretrain.config import read_model_config
from tencentpretrain.config.tools import SamplingConfig
from tencentpretrain.generation import Continuation, Request, choose_tokens, generate
from tencentpretrain.model_builder import build_model
from tencentpretrain.runtime.hardware import Hardware
from tests.huggingface_models import GENERATING, our_model, random_model
from tests.support import ROOT, TOPICS, table

PROMPTS = [[7, 8, 9, 10, 11, 12, 13], [20], [30, 31, 32]]


def requests_for(model, start=(5,), limit=12):
    if model.decoder is None:
        return [Request(prompt, limit, number=at) for at, prompt in enumerate(PROMPTS)]
    return [Request(list(start), limit, prompt, at) for at, prompt in enumerate(PROMPTS)]


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", GENERATING)
def test_a_batch_of_uneven_prompts_gives_what_transformers_gives_for_each(space, name, beams):
    theirs = random_model(name)
    theirs.save_pretrained("theirs")
    ours, start = our_model("theirs"), [theirs.generation_config.decoder_start_token_id]
    unstopped = generate(ours, requests_for(ours, start), SamplingConfig(greedy=True), [])
    stop = unstopped[0][5]  # So that some texts end early.
    outputs = generate(ours, requests_for(ours, start), SamplingConfig(greedy=True, beam_width=beams), [stop])
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        options = {
            "do_sample": False,
            "num_beams": beams,
            "max_new_tokens": 12,
            "eos_token_id": stop,
            "pad_token_id": 0,
        }
        expected = theirs.generate(torch.tensor([prompt]), **options)[0].tolist()
        assert output == expected[1 if ours.decoder else len(prompt) :]


@pytest.mark.parametrize(
    ("bundled", "changes"),
    [
        ("gpt2/tiny", {"mask": "causal_with_prefix", "embedding": ["word", "pos", "seg"]}),
        ("gpt2/tiny", {"parameter_sharing": True, "has_residual_attention": True}),
        ("llama2/tiny", {"relative_position_embedding": True, "local_attention_window": 2, "use_lora": True}),
        ("bloom/tiny", {}),
        ("transformer/tiny", {}),
        ("t5/tiny", {"local_kv_heads_num": 2}),
    ],
)
@torch.no_grad()
def test_the_cache_equals_reading_everything_again(space, bundled, changes):
    torch.manual_seed(0)
    model = build_model(
        read_model_config(str(space.config(bundled, **changes)), vocab_size=50), initialize=False
    ).eval()
    cached, plain = (Continuation(model, requests_for(model), use_cache) for use_cache in (True, False))
    for kept in ([0, 1, 2], [0, 1, 2], [2, 0, 0, 1], [1, 3], [1], [0]):
        torch.testing.assert_close(cached.logits(), plain.logits(), atol=1e-4, rtol=1e-4)
        for continuation in (cached, plain):
            continuation.advance(kept, [10 + at for at in range(len(kept))])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_k": 0}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1e-45}, [0, 1, 0, 0]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
    ],
)
def test_sampling_follows_the_filtered_distribution(settings, expected):
    logits, draws = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log().expand(1000, 4), torch.arange(1000) / 1000
    counts = torch.bincount(choose_tokens(logits, draws, SamplingConfig(**settings)), minlength=4)
    assert (counts / 1000).tolist() == pytest.approx(expected, abs=0.002)


def generated(space, line):
    space.run(f"{line} --load_model_path out-150 --test_path prompts.txt --prediction_path written.txt")
    return (space.folder / "written.txt").read_text().splitlines()


@pytest.mark.parametrize("bundled", ["gpt2/tiny", "cnn/tiny"])
def test_a_trained_language_model_continues_prompts_readably(space, bundled):
    space.dataset("lm")
    space.run(
        f"pretrain --config_path {space.config(bundled)} --output_model_path out --total_steps 150 --learning_rate 1e-2"
    )
    space.write("prompts.txt", "red\n\ncat\n" + "pink\n" * 6)
    lines = generated(space, "generate_lm --greedy --max_new_tokens 1")
    assert lines[:4] == ["red", "red green", "cat", "cat dog"]
    sampled = generated(space, "generate_lm --top_k 3")
    assert len(set(sampled[5::2])) > 1
    assert all(text.endswith(" .") for text in sampled[1::2])
    assert sampled == generated(space, "generate_lm_deepspeed --top_k 3 --batch_size 1 --deepspeed")
    assert sampled != generated(space, "generate_lm --top_k 3 --seed 8")
    assert "prompts.txt:1" in space.error(
        "generate_lm --load_model_path out-150 --test_path prompts.txt --prediction_path p --seq_length 2"
    )


def test_a_trained_translator_writes_in_its_target_vocabulary(space):
    space.vocabulary()
    space.write("letters.txt", "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefghijklmnopqrstuvwxyz"]))
    space.write("pairs.tsv", "".join(f"{word}\t{word[::-1]}\n" for word in TOPICS[1]))
    tokenizers = "--vocab_path vocab.txt --tgt_vocab_path letters.txt --tgt_tokenizer char"
    space.run(f"preprocess --corpus_path pairs.tsv --data_processor mt {tokenizers}")
    space.config("transformer/tiny", dropout=0, layernorm_positioning="pre")
    space.run("pretrain --config_path config.json --output_model_path out --total_steps 150 --learning_rate 3e-3")
    space.write("prompts.txt", "cat\nowl\n")
    assert generated(space, "generate_seq2seq --beam_width 3") == ["cat", "tac", "owl", "lwo"]
    assert "generate_seq2seq.py" in space.error(
        "generate_lm --load_model_path out-150 --test_path prompts.txt --prediction_path p"
    )


def test_generation_and_inference_set_the_device_up(space, monkeypatch):
    shutil.copytree(ROOT / "tests/formats/1", space.folder, dirs_exist_ok=True)
    space.dataset("lm")
    space.config("llama2/tiny")
    space.run("pretrain --config_path config.json --output_model_path lm --total_steps 1")
    space.write("table.tsv", table(2))
    calls = []
    monkeypatch.setattr(Hardware, "set_up", lambda hardware: calls.append(hardware.device.type))
    space.run("generate_lm --load_model_path lm-1 --test_path table.tsv --prediction_path text --max_new_tokens 1")
    space.run("infer classifier --load_model_path classifier --test_path table.tsv --prediction_path labels")
    assert calls == ["cpu", "cpu"]
