"""GGUF files, read back with the gguf package and, where it is installed, run by llama.cpp."""

import io
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
from safetensors.torch import load_file

import tencentpretrain
from tencentpretrain.checkpoint import save_checkpoint
from tencentpretrain.config import TokenizerConfig, read_model_config
from tencentpretrain.model_builder import build_model
from tencentpretrain.tokenizers import load_tokenizer
from tencentpretrain.tokenizers.bpe_training import train_bpe
from tencentpretrain.tokenizers.byte_level import QWEN2_PATTERN
from tests.huggingface_models import our_model, our_outputs, transformers
from tests.support import documents

gguf = pytest.importorskip("gguf")
needs_llama_cpp = pytest.mark.skipif(
    not all(map(shutil.which, ("llama-tokenize", "llama-completion", "llama-debug"))),
    reason="llama.cpp's programs are not on the PATH; conda-forge has them",
)

CONVERT = "convert_to_gguf --input_model_path ours.bin --output_model_path model.gguf"
TEXTS = [
    "The Café's 2 naïve owners sold 1,024 books (中文) in  20245.",
    "def f(x):\n\tif x:\r\n        return  'I'LL'\n\n\n  # 😀 ½ ²  \n",
    "red green blue .",
]
CORPUS = [*documents().splitlines(), *TEXTS * 5]
_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = _STRETCHED | {"rope_type": "yarn"}
QWEN2, QWEN3 = {"has_qkv_bias": True}, {"qk_norm": True}


def write_tokenizer(space, kind):
    """Write a tokenizer of this kind, and return the flags that name it."""
    if kind.startswith(("unigram", "pieces")):
        as_llama = {"split_digits": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
        keys = as_llama | {"model_type": "bpe"} if kind.startswith("pieces") else {}
        keys |= {"vocab_size": 400, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
        keys["byte_fallback"] = kind in ("pieces", "pieces.json")
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, **keys)
        flags = {"spm_model_path": str(space.write("pieces.model", model.getvalue()))}
        if not kind.endswith(".json"):
            return flags
        save_model(space, flags)
        space.run("convert_to_huggingface --input_model_path ours.bin --output_model_path folder")
        return {"vocab_path": "folder"}
    content = json.loads(train_bpe(CORPUS, 400))
    split, byte_level = content["pre_tokenizer"]["pretokenizers"]
    content["model"]["ignore_merges"] = kind == "llama-bpe"
    if kind == "qwen2":
        split["pattern"]["Regex"] = QWEN2_PATTERN
    elif kind in ("gpt-2", "smollm"):
        digits = [{"type": "Digits", "individual_digits": True}] if kind == "smollm" else []
        content["pre_tokenizer"]["pretokenizers"] = [*digits, byte_level | {"use_regex": True}]
        content["post_processor"] = None
    elif kind == "merges":
        space.write("vocab.txt", "\n".join(content["model"]["vocab"]) + "\n")
        space.write("merges.txt", "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in content["model"]["merges"]))
        return {"tokenizer": "bpe", "vocab_path": "vocab.txt", "merges_path": "merges.txt"}
    return {"vocab_path": str(space.write("tokenizer.json", json.dumps(content)))}


def save_model(space, flags=None, bundled="fast/gpt_base", spare_rows=0, **changes):
    tokenizer = load_tokenizer(TokenizerConfig(**flags or write_tokenizer(space, "llama-bpe")))
    path = space.config(bundled, **{"layers_num": 2} | changes)
    torch.manual_seed(0)
    model = build_model(read_model_config(str(path), vocab_size=len(tokenizer) + spare_rows)).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    save_checkpoint("ours.bin", model, {"tokenizer": tokenizer.to_dict()})
    return tokenizer


def read_back():
    reader = gguf.GGUFReader("model.gguf")
    return {name: one.contents() for name, one in reader.fields.items()}, {one.name: one for one in reader.tensors}


def values_of(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def test_the_file_holds_the_model_and_its_tokenizer(space):
    space.write("tokenizer_config.json", json.dumps({"chat_template": "{{ messages[0].content }}"}))
    tokenizer = save_model(space, spare_rows=3, **QWEN3, local_kv_heads_num=2, tie_weights=False, rotary_base=500.0)
    space.run(CONVERT)
    fields, tensors = read_back()
    expected = {
        "general.architecture": "qwen3",
        "qwen3.block_count": 2,
        "qwen3.attention.head_count_kv": 2,
        "qwen3.attention.key_length": 8,
        "qwen3.rope.freq_base": 500,
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.bos_token_id": tokenizer.special("cls"),
        "tokenizer.ggml.eos_token_id": tokenizer.special("sep"),
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.add_eos_token": False,
        "tokenizer.chat_template": "{{ messages[0].content }}",
    }
    assert {name: fields[name] for name in expected} == expected
    assert fields["tokenizer.ggml.tokens"][:-3] == tokenizer.tokens
    kinds = [gguf.TokenType(number).name for number in fields["tokenizer.ggml.token_type"]]
    assert kinds == ["CONTROL"] * 5 + ["NORMAL"] * (len(tokenizer) - 5) + ["UNUSED"] * 3

    space.run("convert_to_huggingface --input_model_path ours.bin --output_model_path folder")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    exported = {names.get_name(key, (".weight",)): one for key, one in load_file("folder/model.safetensors").items()}
    torch.testing.assert_close({name: values_of(one) for name, one in tensors.items()}, exported, atol=0, rtol=0)


@pytest.mark.parametrize(("dtype", "kind"), [("fp16", "F16"), ("bf16", "BF16"), ("q8_0", "Q8_0")])
def test_matrices_are_rounded_and_norms_are_not(space, dtype, kind):
    save_model(space)
    log = space.run(f"{CONVERT} --dtype {dtype}").log
    _, tensors = read_back()
    query = tensors["blk.0.attn_q.weight"]
    ours = space.weights("ours.bin")["encoder.transformer.0.self_attn.linear_layers.0.weight"]
    torch.testing.assert_close(values_of(query), ours, atol=0.005, rtol=0)
    assert (query.tensor_type.name, tensors["output_norm.weight"].tensor_type.name) == (kind, "F32")
    assert "output.weight" not in tensors
    assert ("are fp16: blk.0.ffn_down.weight" in log) == (dtype == "q8_0")  # Its rows have 48 weights.


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bundled": "gpt2/tiny"}, "this model's is gpt2"),
        ({"bundled": "fast/bert_base"}, 'not ["mlm"]'),
        ({"logit_softcap": 5}, "logit_softcap"),
        ({"hidden_act": "gelu"}, 'hidden_act "gelu"'),
        ({"mask": "fully_visible"}, "mask"),
        (QWEN3 | {"local_attention_window": 3}, "local_attention_window 3"),
        (QWEN3 | {"rotary_scaling": LLAMA3}, "llama3"),
        (QWEN2 | {"attention_head_size": 4}, "attention_head_size 4"),
        ({"rotary_scaling": YARN | {"beta_fast": 8}}, "beta_fast 8"),
    ],
)
def test_another_model_is_refused_by_name(space, changes, cause):
    save_model(space, **changes)
    assert cause in space.error(CONVERT)
    assert not list(space.folder.glob("*.gguf*"))


def test_another_tokenizer_is_refused_by_name(space):
    save_model(space, {"vocab_path": str(space.vocabulary())})
    assert "not the bert tokenizer" in space.error(CONVERT)
    save_model(space, write_tokenizer(space, "pieces without bytes"))
    assert "byte_fallback" in space.error(CONVERT)
    for part, step in [
        ("normalizer", tokenizers.normalizers.Lowercase()),
        ("pre_tokenizer", tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)),
    ]:
        flags = write_tokenizer(space, "gpt-2")
        backend = tokenizers.Tokenizer.from_file(flags["vocab_path"])
        setattr(backend, part, step)
        backend.save(flags["vocab_path"])
        save_model(space, flags)
        assert part in space.error(CONVERT)


def test_a_rule_that_llama_cpp_lacks_is_a_warning(space):
    flags = write_tokenizer(space, "qwen2")
    content = json.loads(Path(flags["vocab_path"]).read_text())
    space.write("tokenizer.json", json.dumps(content | {"normalizer": {"type": "NFC"}}))
    save_model(space, flags)
    assert "does not normalise text to NFC" in space.run(CONVERT).log
    assert read_back()[0]["tokenizer.ggml.pre"] == "qwen2"


def test_the_output_replaces_no_input_and_no_other_result(space):
    save_model(space)
    assert "also an input" in space.error(f"{CONVERT} --output_model_path ours.bin")
    space.run(CONVERT)
    exact = Path("model.gguf").read_bytes()
    space.run(CONVERT)
    space.run(f"{CONVERT} --dtype fp16")
    assert [path.read_bytes() for path in space.folder.glob("model.gguf.earlier-*/*")] == [exact]


def llama(program, *flags, text):
    Path("prompt.txt").write_bytes(text.encode())
    command = [f"llama-{program}", "-m", "model.gguf", "--no-escape", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


# By default it keeps keys and values in 16 bits.
EXACT = ["-bf", "prompt.txt", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", 256, "--offline"]


def their_ids(text):
    return json.loads(llama("tokenize", "--ids", "-f", "prompt.txt", text=text))


def their_text(prompt, tokens):
    for _ in range(3):  # On a busy machine it may exit before it has printed all of its text.
        printed = llama("completion", *EXACT, "-no-cnv", "--temp", 0, "-n", tokens, text=prompt)
        if printed.endswith("\n\n"):
            break
    return printed.removesuffix("\n\n").removesuffix(" [end of text]\n")


def assert_same_logits(tokenizer, text, model="ours.bin", atol=1e-4):
    llama("debug", *EXACT, "--save-logits", "--logits-output-dir", "logits", text=text)
    ids = torch.tensor([[*tokenizer.opening, *tokenizer.encode(text)]])
    (ours,) = our_outputs(our_model(model), {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    theirs = torch.from_numpy(np.fromfile("logits/llamacpp-model.bin", np.float32))
    torch.testing.assert_close(theirs, ours[-1], atol=atol, rtol=0)


@needs_llama_cpp
@pytest.mark.parametrize(
    "kind",
    [
        "llama-bpe",
        "smaug-bpe",
        "qwen2",
        "gpt-2",
        "smollm",
        "merges",
        "unigram",
        "pieces",
        "unigram.json",
        "pieces.json",
    ],
)
def test_llama_cpp_gives_our_ids(space, kind):
    tokenizer = save_model(space, write_tokenizer(space, kind), spare_rows=2)
    assert "other ids" not in space.run(CONVERT).log
    shuffled = "".join(random.Random(0).choices([*"".join(TEXTS), "red", " green", "'s", "  ", "狐"], k=3000))
    for text in (*TEXTS, shuffled):
        assert their_ids(text) == [*tokenizer.opening, *tokenizer.encode(text)]


@needs_llama_cpp
def test_llama_cpp_gives_the_ids_of_transformers_llama_tokenizer_but_for_a_first_space(space):
    write_tokenizer(space, "pieces")
    space.write("theirs/tokenizer.model", Path("pieces.model").read_bytes())
    transformers.LlamaTokenizer.from_pretrained("theirs").save_pretrained("saved")
    tokenizer = save_model(space, {"vocab_path": "saved/tokenizer.json"})
    space.run(CONVERT)
    for text in TEXTS:
        assert their_ids(text) == [*tokenizer.opening, *tokenizer.encode(text)]
    assert their_ids(" red") == [*tokenizer.opening, *tokenizer.encode("  red")]


@needs_llama_cpp
@pytest.mark.parametrize(
    "changes",
    [
        {"local_kv_heads_num": 2, "attention_head_size": 12, "tie_weights": False},
        {"remove_transformer_bias": False, "layernorm_eps": 0.01},
        {"rotary_scaling": LLAMA3},
        {"rotary_scaling": {"rope_type": "linear", "factor": 2.0}},
        QWEN2 | {"local_kv_heads_num": 1},
        QWEN2 | {"rotary_scaling": YARN},
        QWEN3 | {"rotary_base": 500.0, "rotary_scaling": YARN},
        QWEN3 | {"qk_norm_gain": True, "local_kv_heads_num": 2, "attention_head_size": 12, "tie_weights": False},
    ],
    ids=str,
)
def test_llama_cpp_gives_our_logits(space, changes):
    tokenizer = save_model(space, **changes)
    space.run(CONVERT)
    assert_same_logits(tokenizer, TEXTS[0])


@needs_llama_cpp
@pytest.mark.parametrize("delimiter", ["bpe", "sentencepiece"])
def test_llama_cpp_writes_our_greedy_text_in_every_type(space, delimiter):
    space.write("corpus.txt", documents())
    space.run(f"build_vocab --corpus_path corpus.txt --output_path vocab --delimiter {delimiter} --vocab_size 300")
    vocabulary = "--vocab_path vocab" if delimiter == "bpe" else "--spm_model_path vocab"
    space.run(f"preprocess --corpus_path corpus.txt {vocabulary} --data_processor lm --seq_length 24")
    space.config("fast/gpt_base", **QWEN3, layers_num=2, learning_rate=0.01)
    space.run("pretrain --config_path config.json --output_model_path out --total_steps 100 --batch_size 8")
    (ours,) = tencentpretrain.load("out-100").generate(["red green"], greedy=True, max_new_tokens=40)
    space.run(f"{CONVERT} --input_model_path out-100")
    assert their_text("red green", 40).lstrip() == ours  # It shows the space that SentencePiece adds.
    for dtype in ("fp16", "bf16", "q8_0"):
        space.run(f"{CONVERT} --input_model_path out-100 --dtype {dtype}")
        assert their_text("red green", 8).lstrip().startswith("red green blue")


@needs_llama_cpp
@pytest.mark.skipif(not os.environ.get("ALL_MODELS"), reason="a large download; set ALL_MODELS=1")
def test_llama_cpp_runs_a_published_model_as_we_do(space):
    name, prompts = "hf:HuggingFaceTB/SmolLM2-135M", ["The capital of France is", "def fibonacci(n):\n", TEXTS[0]]
    space.run(f"{CONVERT} --input_model_path {name}")
    tokenizer = load_tokenizer(TokenizerConfig(vocab_path=name))
    for text in TEXTS:
        assert their_ids(text) == [*tokenizer.opening, *tokenizer.encode(text)]
    assert_same_logits(tokenizer, TEXTS[0], name, atol=1e-3)
    ours = tencentpretrain.load(name, precision="fp32").generate(prompts, greedy=True, max_new_tokens=32)
    assert [their_text(prompt, 32) for prompt in prompts] == ours
