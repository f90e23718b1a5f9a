"""The transformers models that ours are measured against, and their training step."""

from collections.abc import Callable
from typing import Any

import torch

Inputs = dict[str, torch.Tensor]
CAUSAL = ("GPT-2", "LLaMA")


def build_peer(name: str, attention: str, ours: Any) -> torch.nn.Module:
    """The model `name` with the sizes and the dropout of our config."""
    import transformers as hf

    hf.logging.set_verbosity_error()
    sizes = {
        "num_hidden_layers": ours.layers_num,
        "hidden_size": ours.hidden_size,
        "num_attention_heads": ours.heads_num,
        "intermediate_size": ours.feedforward_size,
        "vocab_size": ours.vocab_size,
        "attn_implementation": attention,
    }
    if name in ("LLaMA", "ModernBERT") and ours.feed_forward != "gated":
        # Their feed-forward blocks are gated, so two thirds of the width give the same number of weights.
        sizes["intermediate_size"] = round(ours.feedforward_size / 48) * 32
    if name == "BERT":
        return hf.BertForMaskedLM(hf.BertConfig(**sizes))
    if name == "GPT-2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, activation_function="gelu_pytorch_tanh", use_cache=False))
    if name == "LLaMA":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=ours.tie_weights, use_cache=False))
    if name == "ViT":
        return hf.ViTForImageClassification(
            hf.ViTConfig(**sizes, image_size=ours.image_height, patch_size=ours.patch_size, num_labels=ours.labels_num)
        )
    if name == "T5":
        sizes |= {"d_ff": ours.feedforward_size, "num_decoder_layers": ours.decoder_layers_num}
        return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0, use_cache=False))
    sizes |= dict.fromkeys(("attention_dropout", "embedding_dropout", "mlp_dropout"), ours.dropout)
    sizes["layer_types"] = ["full_attention"] * ours.layers_num  # Its default has local windows, which ours lack.
    return hf.ModernBertForMaskedLM(hf.ModernBertConfig(**sizes, sparse_prediction=True, pad_token_id=0))


def peer_step(name: str, model: torch.nn.Module, plan: Any, compiles: bool, rate: float) -> Callable[[Inputs], None]:
    """One update of the peer, with the precision, optimizer and clipping of our run `plan`."""
    hardware, matrices = plan.run.engine_plan.hardware, []
    # torch's Muon always works in bf16, which would hold back the peer on a CPU that emulates it.
    if plan.optim.optimizer == "muon" and hardware.precision_name == "bf16":
        matrices = [one for key, one in model.named_parameters() if ".layers." in key and one.dim() == 2]
    others = [one for one in model.parameters() if all(one is not matrix for matrix in matrices)]
    optimizers = [torch.optim.AdamW(others, rate, fused=True)]
    if matrices:
        optimizers.append(torch.optim.Muon(matrices, rate))
    forward = torch.compile(model) if compiles else model

    def step(inputs: Inputs) -> None:
        if name in CAUSAL:  # These shift the labels themselves.
            inputs = inputs | {"labels": inputs["input_ids"]}
        with hardware.autocast(training=True):
            loss = forward(**inputs).loss
        loss.backward()
        if plan.optim.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), plan.optim.max_grad_norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step
