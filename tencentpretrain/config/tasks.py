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
