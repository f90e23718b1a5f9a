"""What throughput.py trains: the workloads, the model sizes, and their datasets."""

import argparse
import sys
import tarfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import ROOT

sys.path.insert(0, str(ROOT))

import tencentpretrain

Flags = dict[str, Any]


class Workload(NamedTuple):
    processor: str
    preprocessing: Flags
    training: Flags
    peers: tuple[str, ...]
    warm_up_steps: int = 2
    """Where shapes vary, both sides need longer to have compiled and built their kernels."""


class Size(NamedTuple):
    depth: int
    width: int
    seq_length: int
    rows: int
    short_rows: int  # Per batch of sentences or images.


FULL, MLM = {"full_sentences": True}, {"config_path": "bert/mini", "target": "mlm"}
# In the order of their importance, since a time limit cuts from the end.
WORKLOADS = {
    "lm_full": Workload("lm", FULL, {"config_path": "gpt2"}, ("GPT-2",)),
    "fast_gpt": Workload("lm", FULL, {"config_path": "fast/gpt_mini"}, ("LLaMA",)),
    "mlm_real": Workload("mlm", {"seq_length": 128}, MLM, ("BERT", "ModernBERT"), warm_up_steps=16),
    "vit": Workload("vit", {}, {"config_path": "vit/tiny"}, ("ViT",)),
    "t5": Workload("t5", FULL | {"span_masking": True}, {"config_path": "t5/small"}, ("T5",), warm_up_steps=6),
    "mlm_full": Workload("mlm", FULL, MLM, ("BERT", "ModernBERT")),
    "llama": Workload("lm", FULL, {"config_path": "llama2/tiny", "max_seq_length": 512}, ("LLaMA",)),
    "fast_bert": Workload("mlm", FULL | {"mask_prob": 0.3}, {"config_path": "fast/bert_mini"}, ("ModernBERT",)),
}
SIZES = {
    "small": Size(4, 256, 128, 32, 32),
    "wide": Size(6, 512, 128, 16, 32),  # Its blocks have 1.7 times the weights of its output layer.
    "gpu": Size(12, 768, 512, 32, 256),
}


def make_up_data(folder: Path, with_images: bool) -> Flags:
    """Random words in sentences of uneven lengths, and random images: a step's time depends on nothing else."""
    rng, words = np.random.default_rng(0), np.array([f"w{number}" for number in range(21_022)])
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"[unused{number}]" for number in range(1, 102))]
    paths = {"corpus_path": folder / "corpus.txt", "vocab_path": folder / "vocab.txt"}
    paths["vocab_path"].write_text("\n".join([*specials, *words]) + "\n")
    lengths = rng.lognormal(3.35, 0.65, 20_000).astype(int) + 1
    paths["corpus_path"].write_text("".join(" ".join(rng.choice(words, length)) + "\n" for length in lengths))
    if with_images:
        from PIL import Image

        with tarfile.open(folder / "images.tar", "w") as archive:
            for number in range(500):
                Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(folder / "image.png")
                archive.add(folder / "image.png", f"train/class{number % 10}/{number}.png")
    return paths | {"images_path": folder / "images.tar"}


def prepare_run(name: str, size: Size, arguments: argparse.Namespace, folder: Path) -> Flags:
    """Writes the workload's dataset, and returns the flags that train on it."""
    workload, dataset = WORKLOADS[name], folder / "dataset.pt"
    if name == "vit":
        with tarfile.open(arguments.images_path) as archive:
            archive.extractall(folder / "images", filter="data")
        source = {"corpus_path": folder / "images"}
    else:
        (special := folder / "special.json").write_text('{"sentinel_token": "[unused1]"}')
        source = {"corpus_path": arguments.corpus_path, "vocab_path": arguments.vocab_path}
        source |= {"special_tokens_map": special, "seq_length": size.seq_length}
    tencentpretrain.preprocess(
        **source | workload.preprocessing, dataset_path=dataset, data_processor=workload.processor, log_level="ERROR"
    )
    flags = {
        "dataset_path": dataset,
        "output_model_path": folder / "model",
        "precision": arguments.precision,
        "batch_size": size.short_rows if name in ("mlm_real", "vit") else size.rows,
        "layers_num": size.depth,
        "emb_size": size.width,
        "hidden_size": size.width,
        "feedforward_size": 4 * size.width,
        "heads_num": size.width // 64,
    }
    flags |= {"decoder_layers_num": size.depth} if name == "t5" else {"local_kv_heads_num": size.width // 64}
    if arguments.gpu:
        flags["gpu_ranks"] = (0,)
    return flags | workload.training
