"""Models trained here from scratch, in the layouts of Qwen3 and ModernBERT, with our own BPE."""

import json

import pytest
import torch
from safetensors.torch import load_file

import tencentpretrain
from tencentpretrain.checkpoint import save_checkpoint
from tencentpretrain.config import TokenizerConfig, read_model_config
from tencentpretrain.model_builder import build_model
from tencentpretrain.tokenizers import load_tokenizer
from tests.checkpoint.huggingface.test_huggingface import EXPORT, assert_close
from tests.huggingface_models import load_whole, our_model, our_outputs, their_outputs, transformers, uneven_inputs
from tests.support import documents

QWEN3 = ("fast/gpt_base", {"qk_norm": True, "layers_num": 2}, "qwen3")
MODERNBERT = ("fast/bert_base", {"layers_num": 2}, "modernbert")


def save_random(space, layout, **changes):
    bundled, keys, _ = layout
    torch.manual_seed(0)
    model = build_model(read_model_config(str(space.config(bundled, **keys | changes)), vocab_size=50)).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    save_checkpoint("ours.bin", model, {})
    return model


@pytest.mark.parametrize(("layout", "processor"), [(QWEN3, "lm"), (MODERNBERT, "mlm")], ids=["qwen3", "modernbert"])
def test_a_trained_model_gives_the_same_ids_logits_and_text(space, layout, processor):
    bundled, keys, model_type = layout
    space.write("corpus.txt", documents())
    space.run("build_vocab --corpus_path corpus.txt --output_path bpe.json --delimiter bpe --vocab_size 300")
    space.run(f"preprocess --corpus_path corpus.txt --vocab_path bpe.json --data_processor {processor} --seq_length 24")
    space.config(bundled, **keys, learning_rate=0.02)
    space.run("pretrain --config_path config.json --output_model_path out --total_steps 30 --batch_size 8")
    space.run(f"{EXPORT} --input_model_path out-30")
    exported, tokenizer = load_whole("exported"), transformers.AutoTokenizer.from_pretrained("exported")
    assert exported.config.model_type == model_type
    inputs = uneven_inputs(exported.config, vocab_size=300)
    assert_close(their_outputs(exported, inputs), our_outputs(our_model("out-30"), inputs), atol=5e-5)
    scores = [
        space.run(f"evaluate --load_model_path {one} --dataset_path dataset.pt") for one in ("out-30", "exported")
    ]
    assert json.loads(scores[1].out) == pytest.approx(json.loads(scores[0].out), rel=1e-4)

    ours, text = load_tokenizer(TokenizerConfig(vocab_path="bpe.json")), "red  green\n\t12345 狐 é"
    closing = [ours.special("sep")] if processor == "mlm" else []
    assert tokenizer(text).input_ids == [ours.special("cls"), *ours.encode(text), *closing]
    if processor == "lm":
        (ids,) = exported.generate(**tokenizer("red green", return_tensors="pt"), max_new_tokens=8)
        (written,) = tencentpretrain.load("out-30").generate(["red green"], greedy=True, max_new_tokens=8)
        assert written == tokenizer.decode(ids, skip_special_tokens=True) != "red green"


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        (QWEN3, {"tie_weights": False, "local_kv_heads_num": 2, "attention_head_size": 6}),
        (QWEN3, {"qk_norm_gain": True, "hidden_act": "relu_squared", "layernorm_eps": 1e-2}),
        (QWEN3, {"layernorm_eps": 1e-2}),
        (QWEN3, {"local_attention_window": 3}),
        (QWEN3, {"local_attention_window": 0, "layers_num": 3, "global_attention_every": 2}),
        (QWEN3, {"local_attention_window": 3, "layers_num": 1}),
        (MODERNBERT, {"local_attention_window": 3, "local_rotary_base": 50.0, "tie_weights": False}),
        (MODERNBERT, {"layers_num": 1, "local_attention_window": 3, "hidden_act": "relu_squared"}),
    ],
)
def test_each_free_choice_exports(space, layout, changes):
    model = save_random(space, layout, **changes)
    space.run(EXPORT)
    exported = load_whole("exported")
    assert exported.config.model_type == layout[2]
    inputs = uneven_inputs(exported.config)
    assert_close(their_outputs(exported, inputs), our_outputs(model, inputs), atol=2e-5)


@pytest.mark.parametrize(
    ("layout", "key", "value"),
    [
        (QWEN3, "logit_softcap", 5),
        (QWEN3, "local_rotary_base", 50.0),
        (QWEN3, "has_lmtarget_bias", True),
        (MODERNBERT, "qk_norm", True),
        (MODERNBERT, "local_kv_heads_num", 2),
        (MODERNBERT, "attention_head_size", 6),
    ],
)
def test_what_prevents_export_is_named(space, layout, key, value):
    save_random(space, layout, local_attention_window=3, **{key: value})
    assert f"{layout[2]}, cannot have {key}" in space.error(EXPORT)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_narrow_export_holds_the_rounded_weights(space, name, dtype):
    save_random(space, QWEN3)
    space.run(EXPORT)
    space.run(f"{EXPORT} --output_model_path narrow --dtype {name}")
    exact = load_file("exported/model.safetensors")
    assert_close(load_file("narrow/model.safetensors"), {key: one.to(dtype) for key, one in exact.items()}, atol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained("narrow").dtype == dtype


def test_a_weight_too_large_for_fp16_is_refused(space):
    model = save_random(space, QWEN3)
    model.encoder.layer_norm.weight.data[0] = 1e5
    save_checkpoint("ours.bin", model, {})
    assert "model.norm.weight has a value too large" in space.error(f"{EXPORT} --dtype fp16")
    assert not (space.folder / "exported").exists()
