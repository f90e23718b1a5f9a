"""Settings for conversations: tuning on them and on preferences, learning from a teacher, and having one."""

from tencentpretrain.config.options import MAX_LAYERS, REQUIRED, Config, option
from tencentpretrain.config.run import WITH_ADAM, FinetuneConfig, OptimConfig
from tencentpretrain.config.tools import LoadConfig


class ChatConfig(FinetuneConfig):
    """Fine-tuning on conversations"""

    train_path: str = option(REQUIRED, "conversations: messages, ShareGPT's, Alpaca's, or prompt and completion")
    dev_fraction: float = option(0.05, "share of the rows to hold out; 0 saves the last model", minimum=0, maximum=0.5)
    epochs_num: int = option(2, "passes over the training table; 0 only scores", minimum=0)
    report_steps: int = option(10, "steps between log lines", minimum=1)
    seq_length: int | None = option(  # type: ignore[assignment]
        None, "most tokens in a row (default: what the rows need, within the model's max_seq_length)", minimum=2
    )
    batch_tokens: int | None = option(
        2048, "fill each batch with up to this many tokens; a longer row is a batch", minimum=2, maximum=1_000_000_000
    )
    batch_size: int = option(32, "rows per step and process, in place of --batch_tokens", minimum=1, maximum=10_000_000)
    chat_template_path: str | None = option(None, "Jinja file, or chatml, in place of the tokenizer's own template")


class DpoConfig(ChatConfig):
    """Fine-tuning on preferences"""

    train_path: str = option(REQUIRED, "rows of prompt, chosen and rejected, as texts or as messages")
    epochs_num: int = option(1, "passes over the training table; 0 only scores", minimum=0)
    dpo_beta: float = option(0.1, "the larger, the closer the model stays to where it began", minimum=1e-6)


class ChatOptimConfig(OptimConfig):
    """Optimisation"""

    learning_rate: float = option(2e-5, "peak rate; small models and LoRA want about ten times as much", minimum=0)
    optimizer: str = option("adamw", "adamw, adafactor or muon")
    weight_decay: float = option(0.0, "decay of all weights but biases and norms", minimum=0)
    max_grad_norm: float = option(1.0, "clip gradients to this norm; 0 is off", minimum=0)
    adam_bias_correction: bool = option(True, "make adamw torch's; under muon it always is", when=WITH_ADAM)
    adam_eps: float = option(1e-8, "its epsilon", minimum=1e-30, when=WITH_ADAM)


class DpoOptimConfig(ChatOptimConfig):
    """Optimisation"""

    learning_rate: float = option(2e-6, "peak rate; small models and LoRA want about ten times as much", minimum=0)


class TeacherConfig(Config):
    """Distillation"""

    teacher_model_path: str | None = option(None, "also learn this model's distribution over each labelled token")
    teacher_weight: float = option(0.5, "its share of the loss; the labels have the rest", minimum=0, maximum=1)
    teacher_temperature: float = option(1.0, "divides the logits of both models in that share", minimum=0.01)
    teacher_layers: tuple[int, ...] = option(
        (),
        "start the student from the teacher, with only these of its layers, from 0",
        minimum=0,
        maximum=MAX_LAYERS,
        on_resume="forget",
    )


class ConverseConfig(LoadConfig):
    """Conversation"""

    system_prompt: str | None = option(None, "a system turn to begin with")
    seq_length: int = option(128, "most tokens to remember; unless given, the model's max_seq_length", minimum=2)
    batch_size: int = option(1, needless="there is one conversation")
