"""Settings of a training or prediction run."""

import math
import re
from functools import partial

from tencentpretrain.config.options import MAX_NUMBER, MAX_PROCESSES, REQUIRED, Config, option
from tencentpretrain.errors import InputError

DEFAULT_CONFIG = "models/bert/base_config.json"
WITH_ADAM, _MUON = {"optimizer": ("adamw", "muon")}, {"optimizer": "muon"}
_LOG_LEVELS = ("ERROR", "INFO", "DEBUG", "NOTSET")
_momentary = partial(option, on_resume="forget")  # It says what to do now, so a resumed run does not inherit it.


class OptimConfig(Config):
    """Optimisation"""

    learning_rate: float = option(2e-5, "peak rate", minimum=0)
    optimizer: str = option("adamw", "adamw (without bias correction), adafactor or muon")
    scheduler: str = option("linear", "rate schedule, such as linear, cosine, constant or wsd")
    warmup: float = option(0.1, "share of the updates spent warming up", minimum=0, maximum=1)
    lr_decay: float = option(
        0.5, "share spent decaying", minimum=0, maximum=1, when={"scheduler": ("tri_stage", "wsd")}
    )
    weight_decay: float = option(0.01, "decay of all weights but biases and norms", minimum=0)
    max_grad_norm: float = option(0.0, "clip gradients to this norm; 0 is off", minimum=0)
    adam_bias_correction: bool = option(False, "make adamw torch's; under muon it always is", when=WITH_ADAM)
    adam_beta1: float = option(0.9, "decay of adamw's mean", minimum=0, maximum=0.999999, when=WITH_ADAM)
    adam_beta2: float = option(0.999, "and of its variance", minimum=0, maximum=0.999999, when=WITH_ADAM)
    adam_eps: float = option(1e-6, "its epsilon", minimum=1e-30, when=WITH_ADAM)
    muon_lr_mult: float = option(1.0, "muon's matrices learn this many times as fast", minimum=0, when=_MUON)
    muon_momentum: float = option(0.95, "its momentum", minimum=0, maximum=0.999999, when=_MUON)
    head_lr_mult: float = option(1.0, "the heads' own weights learn this many times as fast", minimum=0)


class ModelRunConfig(Config):
    """What every command that runs a model has."""

    config_path: str = option(DEFAULT_CONFIG, "JSON config, or a bundled one such as bert/mini; checkpoints carry one")
    precision: str = option("auto", "auto is bf16 where it is fast", choices=("auto", "fp32", "bf16", "fp16"))
    lora_pretrained_model_path: str | None = option(None, "LoRA adapter to load on top of the checkpoint")
    allow_partial_load: bool = option(False, "load a checkpoint whose layers differ from the model's")


class RunConfig(ModelRunConfig):
    """What pre-training and fine-tuning share."""

    pretrained_model_path: str | None = option(None, "checkpoint to start from", also=("bert_load", "ict_load"))
    output_model_path: str = _momentary(REQUIRED, "path from which the names of all output files derive", writes="run")
    batch_size: int = option(32, "examples per step and process", minimum=1, maximum=10_000_000)
    accumulation_steps: int = option(1, "steps per update", minimum=1, maximum=1_000_000)
    report_steps: int = option(100, "steps between log lines", minimum=1, counts_steps=True)
    save_checkpoint_steps: int = option(10000, "steps between saves", minimum=1, counts_steps=True)
    tensorboard_dir: str | None = option(None, "also write the metrics there, for TensorBoard")
    eval_steps: int | None = option(None, "steps between validations", minimum=1, counts_steps=True)
    patience: int | None = option(
        None, "stop after this many validations without a better score", minimum=1, maximum=MAX_NUMBER
    )
    seed: int = option(7, "seed of initialisation, data order, masking and dropout", minimum=0, maximum=2**63 - 1)
    resume: bool = _momentary(False, "continue this output path's run, or start it if there is none")
    resume_from_checkpoint: str | None = _momentary(None, "continue the run in another .state folder")
    stop_at_step: int | None = _momentary(
        None, "save and exit there, leaving the schedule as it is", minimum=1, maximum=MAX_NUMBER
    )
    overwrite: bool = _momentary(False, "delete the run at this output path, finished or not, instead of keeping it")
    checkpoint_activations: bool = option(False, "recompute transformer layers in the backward pass, to save memory")
    contrastive_chunk_size: int | None = option(
        None,
        "encode this many texts at a time and cache their gradients, for many negatives in little memory",
        minimum=1,
    )
    deterministic: bool = option(
        True, "on a GPU, use only kernels that repeat bit for bit; --no_deterministic is faster"
    )
    peak_tflops: float | None = _momentary(
        None, "a device's peak rate, for the metric mfu; known for A100, H100 and H200", minimum=1e-6
    )
    loader_workers: int | None = _momentary(
        None,
        "processes that prepare batches ahead (default: some for media or a GPU, if cores are spare)",
        minimum=0,
        maximum=MAX_PROCESSES,
        also=("num_workers",),
    )
    compile: bool = option(False, "torch.compile each transformer layer, the token loss and Muon's iteration")
    fast_paths: tuple[str, ...] = option(
        ("auto",),
        "auto is bf16_residuals and shared_prefixes on a CPU and none on a GPU",
        choices=("auto", "none", "bf16_residuals", "shared_prefixes", "cudnn_attention", "fp32_accumulation"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume and self.overwrite:
            raise InputError("--resume and --overwrite contradict each other")


class PretrainConfig(RunConfig):
    """Pre-training"""

    config_path: str = option(
        DEFAULT_CONFIG, "JSON config, or a bundled one; by default the dataset's processor picks one"
    )
    dataset_path: tuple[str, ...] = option(
        ("dataset.pt",),
        "datasets from preprocess.py, Megatron's .bin and .idx, or folders of images",
        also=("data_path",),
        has_weights=True,
    )
    dataset_weights: tuple[float, ...] | None = option(
        None, "each dataset's share of the examples; without them the datasets are shards of one corpus", minimum=0
    )
    titles_data_path: str | None = option(
        None, "Megatron's titles for ict, if not the _title_ twin of its _text_ files"
    )
    split: str | None = option(None, "shares of the documents for training, validation and test, such as 98,2,0")
    hold_out: str = option(
        "spread", "whether --split takes documents from all over a dataset, or its last", choices=("spread", "last")
    )
    valid_dataset_path: tuple[str, ...] | None = option(None, "separate datasets for validation")
    total_steps: int = option(100000, "batches to train on, per process", minimum=1, counts_steps=True)
    epochs_num: float | None = option(None, "passes over the training data, in place of --total_steps", minimum=0)
    total_tokens: float | None = option(None, "tokens to train on, such as 2e9, in place of --total_steps", minimum=0)
    batch_tokens: int | None = option(
        None, "fill each batch with up to this many tokens, in place of --batch_size", minimum=2, maximum=1_000_000_000
    )
    keep_checkpoints: int = option(0, "keep only this many numbered checkpoints; 0 keeps all", minimum=0)
    deep_init: bool = option(False, "scale the initial output projections down by depth")
    dry_run: bool = _momentary(False, "check everything and print the plan, without allocating weights")
    device_memory: float | None = _momentary(
        None, "GiB of one device, for which a dry run suggests a layout", minimum=0.001, when={"dry_run": True}
    )
    instances_buffer_size: int = option(25600, needless="the dataset is read as needed and shuffled whole")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shares[1] and self.valid_dataset_path:
            raise InputError(f"--split {self.split} and --valid_dataset_path both name validation data; drop one")

    @property
    def shares(self) -> tuple[float, float, float]:
        """Weights of the training, validation and test documents."""
        if self.split is None:
            return (98, 2, 0) if self.eval_steps and not self.valid_dataset_path else (1, 0, 0)
        try:
            train, valid, test = [*map(float, re.split("[,/]", self.split, maxsplit=2)), 0, 0][:3]
        except ValueError:
            train = valid = test = 0
        if not (train > 0 and valid >= 0 and test >= 0 and math.isfinite(train + valid + test)):
            raise InputError(f"split must be up to three shares such as 98,2,0, the first above 0, not {self.split!r}")
        return train, valid, test


class FinetuneConfig(RunConfig):
    """Fine-tuning"""

    output_model_path: str = option("models/finetuned_model.bin", "where the best model is saved")
    train_path: str = option(REQUIRED, "table to train on")
    dev_path: str | None = option(None, "table that picks the best model (default: rows held out of --train_path)")
    dev_fraction: float = option(0.1, "share of the rows to hold out; 0 saves the last model", minimum=0, maximum=0.5)
    test_path: str | None = option(None, "table to score that model on")
    epochs_num: int = option(3, "passes over the training table; 0 only scores", minimum=0)
    seq_length: int = option(128, "most tokens in an example", minimum=2)
    best_metric: str | None = option(
        None, "dev score that picks the best model, such as f1 or loss (default: the task's)"
    )
    remove_state: bool = option(
        False, "delete OUT.state, which is three times the model's size, when the run has ended"
    )


class PredictConfig(ModelRunConfig):
    """Prediction"""

    load_model_path: str | None = option(None, "fine-tuned checkpoint (required)")
    test_path: str = option(REQUIRED, "table to predict")
    prediction_path: str = option(
        REQUIRED,
        "a row for each row of --test_path: .csv, .jsonl, .parquet, .xlsx, or else tab-separated",
        writes="file",
    )
    keep_columns: tuple[str, ...] = option((), "columns of --test_path to copy into the predictions, such as id")
    plain_cells: bool = option(False, "write a table as the original does: no quotes, and no mark before a formula")
    batch_size: int = option(64, "examples per batch", minimum=1, maximum=10_000_000)
    seq_length: int = option(128, "most tokens in an example; checkpoints carry theirs", minimum=2)


class DemoConfig(Config):
    """Demo"""

    output_dir: str = option("demo_output", "folder for the corpus, vocabulary, dataset and model")
    total_steps: int | None = option(None, "batches to train on, instead of what a minute allows", minimum=1)


class ProcessConfig(Config):
    """Logging and plugins"""

    plugins: tuple[str, ...] = option((), "Python modules or .py files to import; they register their own parts")
    log_path: str | None = option(None, "also append the log to this file", writes="log")
    log_level: str = option("INFO", "level on standard error", choices=_LOG_LEVELS)
    log_file_level: str = option("INFO", "level in that file", choices=_LOG_LEVELS)
    debug: bool = option(False, "show the traceback of an error")
