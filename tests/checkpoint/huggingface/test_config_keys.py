"""Vary every key of each family's config: our outputs are transformers', or the import names the key."""

import collections
import contextlib
import copy
import dataclasses
import json
import math
from unittest import mock

import pytest
import torch

from tencentpretrain.batch import Batch, Layout, Stream
from tencentpretrain.checkpoint.huggingface.families import str2family
from tencentpretrain.data.example import Example, Text, collate, join, seq2seq_example
from tencentpretrain.errors import InputError
from tests.huggingface_models import (
    MODELS,
    our_model,
    our_outputs,
    their_outputs,
    transformers,
    uneven_inputs,
    usual_mean,
)
from tests.support import long_except

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_IMAGES = _TOWER | {"image_size": 8, "patch_size": 4}
_TEXTS = _TOWER | {"vocab_size": 50, "eos_token_id": 49, "bos_token_id": 3, "max_position_embeddings": 16}
_SPEECH = {name: size for name, size in MODELS["bart"][1].items() if "coder_" in name}
_SPEECH |= {"d_model": 16, "conv_channels": 12, "input_feat_per_channel": 6}
CASES = {
    **{name: MODELS[name] for name in ("bert", "roberta", "albert", "modernbert", "gpt2", "llama", "qwen2", "t5")},
    **{name: MODELS[name] for name in ("bart", "pegasus", "mistral", "olmo2", "distilbert", "mpnet", "electra")},
    "deberta-v2": MODELS["deberta"],
    "dinov2": ("Dinov2ForImageClassification", _IMAGES),
    "gemma3_text": MODELS["gemma3"],
    "qwen3": MODELS["qwen3_windows"],
    "xlm-roberta": MODELS["xlm_roberta"],
    "bloom": (MODELS["bloom"][0], MODELS["bloom"][1] | {"pretraining_tp": 2}),  # Or slow_but_exact would do nothing.
    "vit": ("ViTForImageClassification", _IMAGES),
    "clip": ("CLIPModel", {"text_config": _TEXTS, "vision_config": _IMAGES, "projection_dim": 6}),
    "speech_to_text": ("Speech2TextForConditionalGeneration", _SPEECH),
}

# Their config classes take these and store them under other names.
_OLD_ROPE = ("rope_theta", "rope_scaling", "partial_rotary_factor")
OLD_SPELLINGS = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "mistral", "olmo2"), _OLD_ROPE),
    "gemma3_text": (*_OLD_ROPE, "rope_local_base_freq", "sliding_window_pattern"),
    "modernbert": (*_OLD_ROPE, "global_attn_every_n_layers", "global_rope_theta", "local_rope_theta"),
    "bloom": ("n_embed",),
}
_LINEAR = {"rope_type": "linear", "factor": 2.0}
_ACTIVATIONS = ("relu", "gelu_new", "mish")
# Other keys get values of the type that they have.
VALUES = {
    **dict.fromkeys(
        ("hidden_act", "activation_function", "hidden_activation", "dense_act_fn", "activation"), _ACTIVATIONS
    ),
    **dict.fromkeys(
        ("classifier_activation", "pooler_act", "summary_activation", "pooler_hidden_act", "conv_act"), ("relu",)
    ),
    **dict.fromkeys(("rope_theta", "global_rope_theta", "local_rope_theta", "rope_local_base_freq"), (30.0,)),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "head_dim", "global_attn_every_n_layers"), (2,)),
    "dtype": ["float64"],
    **dict.fromkeys(("layer_norm_eps", "layer_norm_epsilon", "norm_eps", "rms_norm_eps"), (0.1,)),
    "feed_forward_proj": ["gelu", "gated-gelu", "gated-silu", "mish"],
    "is_causal": [True, False],
    "rope_scaling": [_LINEAR, {"type": "dynamic", "factor": 2.0}, {"rope_type": "yarn", "factor": 2.0}],
    "rope_parameters": [_LINEAR | {"rope_theta": 30.0}, {"full_attention": {"rope_theta": 30.0}}],
    "partial_rotary_factor": [0.5],
    "layer_types": [[kind] * depth for depth in (2, 4) for kind in ("full_attention", "sliding_attention")],
    "kv_sharing_modes": [[None, "reuse"]],
    "pos_att_type": ["c2p", "p2c", None],
    "norm_rel_ebd": ["none"],
    "conv_kernel_size": [0, 5],
    "classifier_pooling": ["mean"],
    "num_channels": [1, 6],
    "summary_type": ["last"],
    "problem_type": ["regression"],
    "id2label": [{"0": "a", "1": "b", "2": "c"}],
    "label2id": [{"a": 0, "b": 1}],
    "conv_kernel_sizes": [[3, 7], [4, 4]],
    "image_size": [12, [8, 12]],
    "patch_size": [2, [2, 4]],
    "pad_token_id": [4, None, -1],
    "transformers_version": ["4.0.0"],
}
# A refusal may name a key within this one, or the one that their class makes of it.
OTHER_NAMES = {"rope_scaling": "rope_type", "max_window_layers": "layer_types"}
# These choose the class, or are varied key by key.
NOT_VARIED = {"architectures", "model_type", "text_config", "vision_config"}


@contextlib.contextmanager
def recording_reads():
    """transformers also reads keys that no class declares, such as is_causal. Collect them by the config's class."""
    reads, plain = collections.defaultdict(set), transformers.PreTrainedConfig.__getattribute__

    def recording(config, name):
        reads[type(config)].add(name)
        return plain(config, name)

    with mock.patch.object(transformers.PreTrainedConfig, "__getattribute__", recording):
        yield reads


def keys_of(config, reads):
    declared = {field.name for field in dataclasses.fields(config)} | set(config.to_dict()) | set(config.attribute_map)
    undeclared = {name for name in reads[type(config)] if not hasattr(type(config), name)}
    undeclared.discard("type_vocab_size")  # Our own uneven_inputs asks for it.
    keys = declared | undeclared | {*OLD_SPELLINGS.get(config.model_type, ()), "num_labels"}
    return sorted(key for key in keys - NOT_VARIED if not key.startswith("_"))


def other_values(config, key):
    if key in VALUES:
        return VALUES[key]
    value = getattr(config, key, None)
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float) or "drop" in key:
        return [0.3]
    if isinstance(value, int):
        return [value + 1] if key.endswith("_token_id") else [2 * value or 1]
    return [False] if key.startswith(("tie_", "scale_", "use_")) else [4]


def variations(raw, config, reads, path=()):
    """Yield each key with a config in which only that key differs."""
    for key in keys_of(config, reads):
        for value in other_values(config, key):
            varied = copy.deepcopy(raw)
            (varied[path[0]] if path else varied)[key] = copy.deepcopy(value)
            yield key, f"{'.'.join([*path, key])}={value!r}", varied
    for name in config.sub_configs:
        yield from variations(raw, getattr(config, name), reads, (name,))


def build(kind, raw):
    """Models of the same shape get the same weights."""
    model = kind(kind.config_class.from_dict(copy.deepcopy(raw))).float().eval()
    torch.manual_seed(0)
    for name, weight in model.state_dict().items():
        if not (raw["model_type"] == "pegasus" and "embed_positions" in name):
            weight.normal_(usual_mean(model, name, weight), 0.15)
    return model


def run_text(theirs):
    """Without padding they use no mask, and in generation a cache; some keys act only then."""
    padded = uneven_inputs(theirs.config)
    whole = {name: tensor[:1, :12] for name, tensor in padded.items()}
    if theirs.config.model_type in ("t5", "bart", "pegasus"):
        whole["decoder_attention_mask"] = torch.ones_like(whole["decoder_input_ids"])
    else:
        padded, whole = ({name: one[name] for name in one if "decoder" not in name} for one in (padded, whole))
    expected = [*their_outputs(theirs, padded), *their_outputs(theirs, whole)]
    steps = []
    if theirs.can_generate() and getattr(theirs.config, "is_causal", True):
        steps = [last_step(theirs, whole)]

    def run_ours(ours):
        outputs = our_outputs(ours, whole)
        return [*our_outputs(ours, padded), *outputs, *(outputs[0][-1] for _ in steps)]

    return expected + steps, run_ours


def last_step(theirs, inputs):
    name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    source = {"input_ids": inputs["input_ids"]}
    cache = theirs(**source | {name: inputs[name][:, :-1]}, use_cache=True).past_key_values
    return theirs(**source | {name: inputs[name][:, -1:]}, past_key_values=cache, use_cache=True).logits[0, -1]


def image_stream(config):
    height, width = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
    pixels = torch.randn(1, config.num_channels, height, width)

    def stream(ours):
        ones = torch.ones(ours.config.patches_num, dtype=torch.long)
        return Stream(ones, ones, Layout.of(ones.sum()[None].numpy()), media=pixels)

    return pixels, stream


def run_vit(theirs):
    pixels, stream = image_stream(theirs.config)
    return [theirs(pixels).logits], lambda ours: list(ours(Batch({"src": stream(ours)}, {}), predict=True).values())


def run_clip(theirs):
    pixels, stream = image_stream(theirs.config.vision_config)
    ids = [3, 9, 7, 20, theirs.config.text_config.eos_token_id]
    outputs = theirs(torch.tensor([ids]), pixels)

    def run_ours(ours):
        text = collate([Example({"src": Text(join(ids))}, {})]).streams["src"]
        head = ours.targets["clr"]
        vectors = [
            ours.pooled(text, "src_0", ours.config.side(0).pooling) @ head.encoder_0_projection,
            ours.pooled(stream(ours), "src_1", ours.config.side(1).pooling) @ head.encoder_1_projection,
        ]
        return list(map(torch.nn.functional.normalize, vectors))

    return [outputs.text_embeds, outputs.image_embeds], run_ours


def run_speech(theirs):
    features, ids = torch.randn(1, 23, theirs.config.input_feat_per_channel), [2, 7, 9, 8, 6, 3]
    inputs = {"input_features": features, "decoder_input_ids": torch.tensor([ids[:-1]])}

    def run_ours(ours):
        text = Text(join([1] * math.ceil(23 / 2**ours.config.conv_layers_num)), media=features[0].numpy())
        return [ours(collate([seq2seq_example(text, join(ids))]), predict=True)["lm"]]

    return [theirs(**inputs).logits[0]], run_ours


RUNS = {"vit": run_vit, "dinov2": run_vit, "clip": run_clip, "speech_to_text": run_speech}


def saved(model, folder):
    """Return a folder with the model's weights. Saving is slow, and most keys leave the shapes as they are."""
    shapes = [(name, weight.shape) for name, weight in (*model.named_parameters(), *model.named_buffers())]
    folder /= str(hash(tuple(shapes)))
    if not folder.exists():
        model.save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("model_type", long_except(str2family, "bert", "llama", "vit"))
@torch.no_grad()
def test_every_key_is_honoured_harmless_or_named(tmp_path, model_type):
    architecture, settings = CASES[model_type]
    kind, run = getattr(transformers, architecture), RUNS.get(model_type, run_text)
    raw = {"model_type": model_type, "architectures": [architecture], **settings}
    if model_type not in ("vit", "dinov2", "clip"):
        raw["vocab_size"] = 50
    plain = build(kind, raw)
    with recording_reads() as reads:
        run(kind(plain.config).eval())
    faults, agreeing = [], set()
    for key, change, varied in [("", "nothing", raw), *variations(raw, plain.config, reads)]:
        try:
            theirs = build(kind, varied)
            expected, run_ours = run(theirs)
        except Exception:
            continue  # transformers itself cannot run this config.
        folder = saved(theirs, tmp_path)
        (folder / "config.json").write_text(json.dumps(varied))
        try:
            torch.testing.assert_close(run_ours(our_model(folder)), expected, atol=2e-5, rtol=1e-5)
            agreeing.add(key)
        except InputError as error:
            names = (key, theirs.config.attribute_map.get(key, key), OTHER_NAMES.get(key, key))
            if not any(name in str(error).removeprefix(str(folder)) for name in names):
                faults.append(f"{change}: refused without its name: {error}")
        except AssertionError:
            faults.append(f"{change}: other outputs")
    assert not faults, "\n".join(faults)
    assert "" in agreeing
    assert len(agreeing) > 20
    undeclared = {"mpnet": "output_attentions", "deberta-v2": "share_att_key"}.get(model_type, "is_causal")
    assert any(undeclared in names for names in reads.values())
