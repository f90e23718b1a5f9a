"""Tiny random transformers models, and a way to run them beside ours."""

import pytest
import torch

from tencentpretrain.batch import Batch, Labels, Layout, Stream
from tencentpretrain.checkpoint import load_weights, read_checkpoint
from tencentpretrain.config import ModelConfig
from tencentpretrain.model_builder import build_model

transformers = pytest.importorskip("transformers")

_BERT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = _BERT | {"num_key_value_heads": 2, "max_position_embeddings": 64}
_T5 = {"d_model": 32, "d_ff": 48, "d_kv": 6, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_BART = {"d_model": 32, "max_position_embeddings": 64, "forced_eos_token_id": None}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 2, f"{_side}_ffn_dim": 48, f"{_side}_attention_heads": 4}
_MODERN = _BERT | {"num_hidden_layers": 4, "local_attention": 6, "pad_token_id": 0}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "pad_token_id": 0}
_STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA3 = _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.0}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
_GEMMA = _LLAMA | {"head_dim": 12, "query_pre_attn_scalar": 7, "num_hidden_layers": 3}
_GEMMA |= {"sliding_window": 4, "sliding_window_pattern": 2}
_DISTIL = {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4}
_DEBERTA = _BERT | {"relative_attention": True, "pos_att_type": "p2c|c2p", "position_biased_input": False}
_DEBERTA_V3 = _DEBERTA | {"position_buckets": 8, "max_relative_positions": 16}
_DEBERTA_V3 |= {"share_att_key": True, "norm_rel_ebd": "layer_norm"}
_LABELS = {"id2label": {0: "no", 1: "yes", 2: "maybe"}}

MODELS = {
    "bert": ("BertForPreTraining", _BERT),
    "bert_bare": ("BertModel", _BERT),
    "bert_mlm_untied": ("BertForMaskedLM", _BERT | {"tie_word_embeddings": False}),
    "bert_classifier": ("BertForSequenceClassification", _BERT | _LABELS),
    "bert_tags": ("BertForTokenClassification", _BERT | _LABELS),
    "bert_answers": ("BertForQuestionAnswering", _BERT),
    "roberta": ("RobertaForMaskedLM", _BERT | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}),
    "roberta_classifier": ("RobertaForSequenceClassification", _BERT | _LABELS),
    "xlm_roberta": ("XLMRobertaForMaskedLM", _BERT),
    "albert": ("AlbertForPreTraining", _BERT | {"embedding_size": 16}),
    "albert_classifier": ("AlbertForSequenceClassification", _BERT | {"embedding_size": 16}),
    "distilbert": ("DistilBertForMaskedLM", _DISTIL),
    "distilbert_classifier": ("DistilBertForSequenceClassification", _DISTIL | _LABELS),
    "distilbert_answers": ("DistilBertForQuestionAnswering", _DISTIL | {"sinusoidal_pos_embds": True}),
    "mpnet": ("MPNetForMaskedLM", _BERT),
    "mpnet_bare": ("MPNetModel", _BERT),
    "mpnet_classifier": ("MPNetForSequenceClassification", _BERT | _LABELS),
    "electra": ("ElectraForMaskedLM", _BERT | {"embedding_size": 16}),
    "electra_classifier": ("ElectraForSequenceClassification", _BERT | _LABELS | {"embedding_size": 32}),
    "deberta": ("DebertaV2ForMaskedLM", _DEBERTA_V3 | {"conv_kernel_size": 3, "conv_act": "gelu"}),
    "deberta_classifier": ("DebertaV2ForSequenceClassification", _DEBERTA_V3 | _LABELS),
    "deberta_tags": ("DebertaV2ForTokenClassification", _DEBERTA | _LABELS | {"type_vocab_size": 2}),
    "deberta_absolute": ("DebertaV2Model", _BERT),
    "modernbert": ("ModernBertForMaskedLM", _MODERN),
    "modernbert_classifier": ("ModernBertForSequenceClassification", _MODERN | {"classifier_pooling": "mean"}),
    "gpt2": ("GPT2LMHeadModel", _GPT2),
    "gpt2_classifier": ("GPT2ForSequenceClassification", _GPT2),
    "llama": ("LlamaForCausalLM", _LLAMA | {"head_dim": 12}),
    "llama_linear": (
        "LlamaForCausalLM",
        _LLAMA | {"rope_parameters": {"rope_type": "linear", "rope_theta": 99.0, "factor": 2.0}},
    ),
    "llama3": ("LlamaForCausalLM", _LLAMA | {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "llama_biased": ("LlamaForCausalLM", _LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("Qwen2ForCausalLM", _LLAMA),
    "qwen2_yarn": ("Qwen2ForCausalLM", _LLAMA | {"rope_parameters": _STRETCHED | {"rope_type": "yarn"}}),
    "qwen2_windows": ("Qwen2ForCausalLM", _LLAMA | _WINDOWS | {"num_hidden_layers": 4, "max_window_layers": 2}),
    "mistral": ("MistralForCausalLM", _LLAMA | {"sliding_window": 4}),
    "mistral_whole": ("MistralForCausalLM", _LLAMA | {"sliding_window": None, "head_dim": 12}),
    "olmo2": ("Olmo2ForCausalLM", _LLAMA | {"eos_token_id": 2}),
    "gemma3": ("Gemma3ForCausalLM", _GEMMA),
    "gemma3_stretched": (
        "Gemma3ForCausalLM",
        _GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 2.0},
    ),
    "gemma3_classifier": ("Gemma3TextForSequenceClassification", _GEMMA),
    "qwen3": ("Qwen3ForCausalLM", _LLAMA | {"head_dim": 12, "rms_norm_eps": 1e-3}),
    "qwen3_windows": ("Qwen3ForCausalLM", _LLAMA | _WINDOWS | {"head_dim": 8, "tie_word_embeddings": True}),
    "bloom": ("BloomForCausalLM", {"hidden_size": 36, "n_layer": 2, "n_head": 6}),
    "t5": ("T5ForConditionalGeneration", _T5),
    "t5_v1_1": ("T5ForConditionalGeneration", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("BartForConditionalGeneration", _BART),
    "pegasus": ("PegasusForConditionalGeneration", _BART | {"scale_embedding": True, "activation_function": "relu"}),
}
GENERATING = [
    "gpt2",
    "llama3",
    "qwen2",
    "qwen3_windows",
    "mistral",
    "olmo2",
    "gemma3",
    "bloom",
    "t5_v1_1",
    "bart",
    "pegasus",
]


def random_model(name, vocab_size=50):
    """Biases and norms are random too, or swapping two of them would not show."""
    torch.manual_seed(0)
    architecture, settings = MODELS[name]
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(vocab_size=vocab_size, **settings)).eval()
    if name == "t5_v1_1":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for key, weight in model.state_dict().items():
        if not (name == "pegasus" and "embed_positions" in key):
            weight.normal_(usual_mean(model, key, weight), 0.15)
    return model


def usual_mean(model, name, weight):
    """A norm's gain is about 1, which Gemma stores as 0."""
    return float(weight.dim() == 1 and name.endswith("weight") and model.config.model_type != "gemma3_text")


def our_model(path):
    checkpoint = read_checkpoint(path)
    model = build_model(ModelConfig(**checkpoint.about["config"]), initialize=False).eval()
    load_weights(model, checkpoint)
    return model


def load_whole(folder):
    """The class that the config names, with no weight missing."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    for own in (transformers.AutoModel, kind):
        model, report = own.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
        assert not report["missing_keys"]
    return model.eval()


def uneven_inputs(config, vocab_size=50):
    """Padded on the right, as transformers takes them."""
    generator = torch.Generator().manual_seed(1)
    mask = (torch.arange(21) < torch.tensor([[21], [3], [12]])).long()
    inputs = {"input_ids": torch.randint(5, vocab_size, mask.shape, generator=generator) * mask, "attention_mask": mask}
    if getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = (torch.arange(21) > 1) * mask
    if config.is_encoder_decoder:
        inputs["decoder_attention_mask"] = own = mask.flip(0)[:, :15]
        inputs["decoder_input_ids"] = torch.randint(5, vocab_size, own.shape, generator=generator) * own
    return inputs


@torch.no_grad()
def their_outputs(model, inputs):
    real = inputs.get("decoder_attention_mask", inputs["attention_mask"]).bool()
    outputs = model(**inputs)
    found = [outputs[key] for key in outputs if key.endswith("logits")] or [outputs.last_hidden_state]
    return [output[real] if output.shape[:2] == real.shape else output for output in found]


@torch.no_grad()
def our_outputs(model, inputs):
    streams = {}
    for name, side in (("src", ""), ("tgt", "decoder_")):
        if f"{side}input_ids" in inputs:
            ids, real = inputs[f"{side}input_ids"], inputs[f"{side}attention_mask"].bool()
            segments = 1 + inputs.get(f"{side}token_type_ids", torch.zeros_like(ids))
            streams[name] = Stream(ids[real], segments[real], Layout.of(real.sum(1).numpy()))
    every_row = torch.arange(int(real.sum()))
    batch = Batch(streams, dict.fromkeys(("mlm", "lm"), Labels(every_row, every_row)))
    found = list(model(batch, predict=True).values()) or [model.states(batch, "src")]
    return [output[real] if output.shape == real.shape else output for output in found]
