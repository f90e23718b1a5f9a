"""LoRA adapters to and from peft, and the state of a run that trains them."""

import json
import shutil

import pytest
import torch

import tencentpretrain
from tencentpretrain.checkpoint.state import read_state
from tests.chat.cases import CHAT, prepare, save_model, their_reply, turns
from tests.huggingface_models import our_model, our_outputs, their_outputs, transformers, uneven_inputs

peft = pytest.importorskip("peft")

LORA = f"{CHAT} --pretrained_model_path base --use_lora --epochs_num 1 --dev_fraction 0 --output_model_path adapter"
MARKERS = {"markers": ("<|im_start|>", "<|im_end|>")}


def assert_computes_as(path, theirs, space):
    space.run(f"merge_lora --load_model_path {path} --output_model_path merged")
    inputs = uneven_inputs(theirs.config)
    torch.testing.assert_close(
        our_outputs(our_model("merged"), inputs), their_outputs(theirs, inputs), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("family", "targets", "tokenizer"),
    [
        ("llama", "query key value output gate up down", MARKERS),
        ("gpt2", "query value down", MARKERS),
        ("gemma3", "query key", MARKERS),
        ("llama", "query value", {}),  # These two get new tokens.
        ("llama3", "query value", {}),
    ],
)
def test_peft_gives_our_reply_from_an_exported_adapter(space, family, targets, tokenizer):
    prepare(space, family, **tokenizer)
    space.run(f"{LORA} --lora_targets {targets}")
    space.run("convert_to_peft --input_model_path adapter --output_model_path exported")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("exported").eval()
    assert_computes_as("adapter", theirs, space)
    stops = transformers.GenerationConfig.from_pretrained("exported").eos_token_id
    expected = their_reply(
        theirs, transformers.AutoTokenizer.from_pretrained("exported"), turns("red"), eos_token_id=stops
    )
    assert tencentpretrain.load("adapter").chat("red", max_new_tokens=12) == expected
    assert tencentpretrain.load("exported").chat("red", max_new_tokens=12) == expected


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen3", {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 2.5}),
        ("olmo2", {"target_modules": ["k_proj"], "layers_to_transform": [1]}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
        ("bloom", {}),
    ],
)
def test_a_peft_adapter_is_imported_and_trained_further(space, family, options):
    prepare(space, family, **MARKERS)
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config).eval()
    theirs.save_pretrained("theirs")
    assert_computes_as("theirs", theirs, space)
    space.run("convert_from_huggingface --input_model_path theirs --output_model_path imported")
    assert_computes_as("imported", theirs, space)
    space.run(f"{LORA} --lora_pretrained_model_path theirs --learning_rate 0")
    assert_computes_as("adapter", theirs, space)
    assert "holds files of another model" in space.error(
        "convert_to_peft --input_model_path adapter --output_model_path theirs"
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "use_dora true cannot be imported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"r": 2}, "does not fit"),
    ],
)
def test_what_cannot_be_imported_is_named(space, change, cause):
    save_model("base")
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), peft.LoraConfig()).save_pretrained(
        "theirs"
    )
    path = space.folder / "theirs/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert cause in space.error("merge_lora --load_model_path theirs --output_model_path merged")


def test_the_state_holds_no_frozen_weight_and_needs_its_own_base(space):
    prepare(space)
    space.run(f"{LORA} --stop_at_step 2")
    assert all(".lora_" in name for name in read_state(space.folder / "adapter.state").weights.entries)
    resume = "finetune chat --output_model_path adapter --resume"
    shutil.move("base", "moved")
    assert "name it as --pretrained_model_path" in space.error(resume)
    save_model("other", seed=1)
    assert "adapts other weights" in space.error(f"{resume} --pretrained_model_path other")
    space.run(f"{resume} --pretrained_model_path moved")
    space.run(f"{LORA} --pretrained_model_path moved --output_model_path unbroken")
    space.assert_same_weights("adapter", "unbroken")
