"""Open a run's teacher, and check that it can teach this student."""

from typing import Any

from tencentpretrain.checkpoint.adapters import describe_base
from tencentpretrain.config import ModelConfig, groups
from tencentpretrain.config.chat import TeacherConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.engines.prepare import EnginePlan
from tencentpretrain.errors import InputError
from tencentpretrain.loading.model_config import settle_model_config
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.loading.tokenizer import choose_tokenizer
from tencentpretrain.loading.weights import trained_model
from tencentpretrain.tokenizers import Tokenizer
from tencentpretrain.tokenizers.base import PROBE
from tencentpretrain.training.teacher import Teacher


class Distillation:
    """Checks the teacher that the settings name, if any. Only `teacher` builds it."""

    def __init__(
        self, settings: Settings, plan: EnginePlan, student: ModelConfig, tokenizer: Tokenizer, seq_length: int
    ) -> None:
        self.config, self._hardware = settings.build(TeacherConfig), plan.hardware
        self.identity: dict[str, Any] = {"teacher": None}
        """What a resumed run may not change."""
        if (path := self.config.teacher_model_path) is None:
            settings.mark_needless(["teacher_weight", "teacher_temperature"], "there is no --teacher_model_path")
            return
        if plan.shape.tensor > 1 or plan.shape.pipeline > 1:
            raise InputError("--teacher_model_path does not work with tensor or pipeline parallelism; --fsdp does")
        head = _token_head(student)
        self._source = ModelSource.trained(Settings(groups.RUN_MODEL, {"load_model_path": path}), "load_model_path")
        if "tokenizer" not in self._source.about:
            raise InputError(f"{path}: a teacher must carry its config and tokenizer, as our files and hf:NAME do")
        own_tokenizer = choose_tokenizer(self._source.settings, [self._source.stored])
        _check_vocabularies(path, own_tokenizer, tokenizer)
        described = self._source.described
        if head not in described.target or described.decoder or _sight(described) != _sight(student):
            raise InputError(f"{path}: cannot teach, since it is no {head} model that reads a text as the student does")
        self._model_config = settle_model_config(self._source, own_tokenizer, target=(head,))
        try:
            self._model_config.check_length(seq_length)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        assert self._source.checkpoint is not None
        self.identity = {
            "teacher": describe_base(self._source.checkpoint)["fingerprint"][:16],
            "teacher_weight": self.config.teacher_weight,
            "teacher_temperature": self.config.teacher_temperature,
        }

    def teacher(self) -> Teacher | None:
        """Put the teacher on the device, with its weights in the type of training."""
        if self.config.teacher_model_path is None:
            return None
        model = trained_model(self._source, self._model_config)
        self._source.checkpoint = None  # Unmaps the file.
        return Teacher(model.to(self._hardware.device, self._hardware.dtype(training=True)), self.config)


def _token_head(student: ModelConfig) -> str:
    heads = [name for name in student.target if name in ("lm", "mlm")]
    if len(heads) != 1 or student.decoder or student.input_kind != "text" or student.image_tokenizer:
        raise InputError("--teacher_model_path serves causal and masked language models of text, with no decoder")
    return heads[0]


def _sight(config: ModelConfig) -> str:
    if config.encoder == "transformer":
        return config.mask
    return "fully_visible" if "mlm" in config.target else "causal"


def _check_vocabularies(path: str, teacher: Tokenizer, student: Tokenizer) -> None:
    """The special tokens may have other roles, as they do in a base model and in its chat model."""
    fault = None
    if len(teacher) != len(student):
        fault = f"it has {len(teacher):,} tokens, and the student {len(student):,}"
    elif differing := [at for at, token in enumerate(teacher.tokens) if token.split() != student.tokens[at].split()]:
        fault = f"its id {differing[0]} is {teacher.tokens[differing[0]]!r}, not {student.tokens[differing[0]]!r}"
    elif teacher.encode(PROBE) != student.encode(PROBE):
        fault = "it splits text by other rules"
    if fault:
        raise InputError(f"{path}: a teacher needs the student's vocabulary, but {fault}")
