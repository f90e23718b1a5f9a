"""Settings of single fine-tuning tasks."""

from dataclasses import dataclass

from tencentpretrain.config.options import REQUIRED, Config, option
from tencentpretrain.config.run import FinetuneConfig

_NEGATIVES = {"train_with_neg": True}


@dataclass(frozen=True, kw_only=True)
class ScoresConfig(Config):
    """More columns"""

    output_logits: bool = option(False, "add a column of logits")
    output_prob: bool = option(False, "add a column of probabilities")


@dataclass(frozen=True, kw_only=True)
class RetrieverConfig(FinetuneConfig):
    """Fine-tuning a retriever"""

    train_path: str = option(REQUIRED, "DPR or SQuAD JSON to train on", also=("train_data",))
    dev_path: str | None = option(
        None, "the same, to pick the best model; else the last is saved", also=("valid_data",)
    )  # type: ignore[assignment]
    seq_length: int = option(
        256, "most tokens in a text; checkpoints carry theirs", minimum=5, also=("retriever_seq_length",)
    )
    train_with_neg: bool = option(False, "each question brings hard negatives")
    train_hard_neg: int = option(0, "how many; ordinary negatives fill a shortfall", minimum=0, when=_NEGATIVES)
    val_av_rank_hard_neg: int = option(30, "hard negatives that each dev question adds to the pool", minimum=0)
    val_av_rank_other_neg: int = option(30, "and ordinary ones", minimum=0)


@dataclass(frozen=True, kw_only=True)
class TextToTextConfig(Config):
    """Writing"""

    tgt_seq_length: int = option(32, "most tokens in a target; checkpoints carry theirs", minimum=2)
    beam_width: int = option(1, "search with this many beams; 1 is greedy", minimum=1)


@dataclass(frozen=True, kw_only=True)
class SpeechConfig(TextToTextConfig):
    """Transcripts"""

    tgt_seq_length: int = option(50, "most tokens in a transcript", minimum=2)


@dataclass(frozen=True, kw_only=True)
class TranscribeConfig(Config):
    """Transcripts"""

    tgt_seq_length: int = option(100, "most tokens in a transcript; checkpoints carry theirs", minimum=2)
    beam_width: int = option(10, "search with this many beams; 1 is greedy", minimum=1)


@dataclass(frozen=True, kw_only=True)
class ZeroShotConfig(ScoresConfig):
    """Classes (one of the first two)"""

    class_names: tuple[str, ...] = option((), "their names")
    label2id_path: str | None = option(None, "JSON object from each name to its number")
    templates: tuple[str, ...] = option(("a photo of a {}",), "captions, whose vectors are averaged; {} is the name")


@dataclass(frozen=True, kw_only=True)
class TrainImageTokenizerConfig(FinetuneConfig):
    """Training an image tokenizer"""

    config_path: str = option("vqvae/tiny", "JSON config with the image's size, patch_size, hidden_size and layers_num")
    output_model_path: str = option(REQUIRED, "file to write, for --vqgan_model_path")
    train_path: str = option(REQUIRED, "table with a path column, or a folder of images")
    dev_path: str | None = option(None, "the same, to pick the best; else the last is saved")  # type: ignore[assignment]
    image_vocab_size: int = option(256, "codes, a power of 2", minimum=4, maximum=1 << 16)
