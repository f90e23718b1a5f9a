"""A whole run as a user of transformers would write it: LLaMA or ModernBERT, AdamW and a cosine schedule.

The schedule follows the clock, so the run spends all of its seconds, start-up included. `time_to_loss.py` starts it.
"""

import argparse
import json
import math
import time
from itertools import chain
from pathlib import Path

import tokenizers
import torch
import transformers

WARM_UP, MASKED_SHARE, SAVING_SECONDS = 0.05, 0.3, 1
SPECIALS = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}


def make_tokenizer(texts: list[str], arguments: argparse.Namespace) -> transformers.PreTrainedTokenizerFast:
    if arguments.vocab_path:
        return transformers.PreTrainedTokenizerFast(tokenizer_file=arguments.vocab_path, **SPECIALS)
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, arguments.vocab_size, special_tokens=["<s>", "</s>"], show_progress=False)
    whole = tokenizers.Tokenizer.from_str(bpe.to_str())
    whole.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=whole, bos_token="<s>", eos_token="</s>")


def make_model(
    tokenizer: transformers.PreTrainedTokenizerFast, arguments: argparse.Namespace
) -> transformers.PreTrainedModel:
    sizes = {
        "vocab_size": len(tokenizer),
        "num_hidden_layers": arguments.layers_num,
        "hidden_size": arguments.hidden_size,
        "intermediate_size": arguments.feedforward_size,
        "num_attention_heads": arguments.heads_num,
        "max_position_embeddings": arguments.seq_length,
        "tie_word_embeddings": True,
        "attn_implementation": arguments.attention,
    }
    if arguments.kind == "gpt":
        config = transformers.LlamaConfig(**sizes, bos_token_id=0, eos_token_id=1, use_cache=False)
        return transformers.LlamaForCausalLM(config)
    first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
    ids = {"cls_token_id": first, "bos_token_id": first, "sep_token_id": last, "eos_token_id": last}
    options = {"pad_token_id": tokenizer.pad_token_id, "global_attn_every_n_layers": 1, "sparse_prediction": True}
    return transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(**sizes, **ids, **options))


def make_rows(texts: list[str], tokenizer: transformers.PreTrainedTokenizerFast, length: int) -> torch.Tensor:
    first, last = (tokenizer.cls_token_id, tokenizer.sep_token_id) if tokenizer.mask_token else (0, 1)
    encoded = tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    stream = torch.tensor(list(chain.from_iterable([first, *one.ids, last] for one in encoded)))
    return stream[: len(stream) // length * length].view(-1, length)


def rate_share(progress: float) -> float:
    if progress < WARM_UP:
        return progress / WARM_UP
    return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2


def train(
    model: transformers.PreTrainedModel,
    tokenizer: transformers.PreTrainedTokenizerFast,
    rows: torch.Tensor,
    arguments: argparse.Namespace,
) -> int:
    """Return the number of tokens that the time was enough for."""
    matrices, gains = ([one for one in model.parameters() if one.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    masker = tokenizer.mask_token and transformers.DataCollatorForLanguageModeling(tokenizer, True, False, MASKED_SHARE)
    started, tokens = time.time(), 0
    seconds = arguments.deadline - SAVING_SECONDS - started
    while True:
        for batch in rows[torch.randperm(len(rows))].split(arguments.batch_size):
            if (progress := (time.time() - started) / seconds) >= 1:
                return tokens
            for group in optimizer.param_groups:
                group["lr"] = arguments.learning_rate * rate_share(progress)
            inputs, labels = masker.torch_mask_tokens(batch.clone(), batch < 5) if masker else (batch, batch)
            with torch.autocast("cpu", torch.bfloat16, enabled=arguments.precision == "bf16"):
                loss = model(input_ids=inputs, labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            tokens += batch.numel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("kind", "corpus_path", "vocab_path", "output_model_path", "precision", "attention"):
        parser.add_argument(f"--{name}")
    sizes = ("vocab_size", "layers_num", "hidden_size", "feedforward_size", "heads_num", "seq_length", "batch_size")
    for name in sizes:
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--learning_rate", type=float)
    parser.add_argument("--deadline", type=float, help="by time.time")
    arguments = parser.parse_args()
    torch.manual_seed(7)
    with Path(arguments.corpus_path).open() as file:
        texts = [json.loads(line)["text"] for line in file]
    tokenizer = make_tokenizer(texts, arguments)
    model = make_model(tokenizer, arguments)
    tokens = train(model, tokenizer, make_rows(texts, tokenizer, arguments.seq_length), arguments)
    model.save_pretrained(arguments.output_model_path)
    tokenizer.save_pretrained(arguments.output_model_path)
    Path(arguments.output_model_path, "tokens.txt").write_text(str(tokens))


if __name__ == "__main__":
    main()
