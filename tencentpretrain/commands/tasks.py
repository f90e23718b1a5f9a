"""The commands `finetune TASK` and `infer TASK`."""

import functools
from pathlib import Path

from tencentpretrain.commands.table import COMMANDS, Command
from tencentpretrain.config import chat, data, groups, tasks
from tencentpretrain.config.groups import Kinds
from tencentpretrain.config.settings import Settings


def _finetune(task: str, settings: Settings) -> Path | None:
    from tencentpretrain.workflows import preflight

    preflight.check_training_tables(task, settings)
    from tencentpretrain.workflows import finetune, sweeps

    if task == "classifier_cv":
        sweeps.cross_validate(settings)
    elif task == "classifier_grid":
        sweeps.search_grid(settings)
    else:
        return finetune.finetune(task, settings)
    return None


def _infer(task: str, settings: Settings) -> None:
    from tencentpretrain.workflows import preflight

    preflight.check_test_table(task, settings)
    from tencentpretrain.tools import predict
    from tencentpretrain.workflows import sweeps

    if task == "classifier_cv":
        sweeps.predict_with_folds(settings)
    else:
        predict.predict(task, settings)


def _add_task(name: str, what: str, training: Kinds | None, inference: Kinds | None) -> None:
    """None stands for no such command. A group given here replaces the common one that it derives from."""
    for verb, group, summary, own, common, work in (
        ("finetune", "Train", f"Fine-tune {what}.", training, groups.FINETUNE, _finetune),
        ("infer", "Predict", f"Predict with {what}.", inference, groups.PREDICT, _infer),
    ):
        if own is not None:
            kept = (kind for kind in common if not any(issubclass(other, kind) for other in own))
            kinds, of_task = (*own, *kept), functools.partial(work, name)
            COMMANDS[f"{verb} {name}"] = Command(summary, kinds, of_task, group, leader_only=verb == "infer")


_SCORES, _SOFT, _PROMPT = tasks.ScoresConfig, tasks.SoftTargetsConfig, tasks.PromptConfig
_WEIGHTS = tasks.ClassWeightsConfig
_WRITING = (tasks.TextToTextConfig, data.TargetTokenizerConfig)
_add_task("classifier", "a classifier of texts or pairs", (_WEIGHTS, _SOFT), (_SCORES,))
_add_task(
    "classifier_cv", "a classifier per fold", (tasks.FoldsConfig, _WEIGHTS, _SOFT), (tasks.PredictFoldsConfig, _SCORES)
)
_add_task("classifier_grid", "classifiers over a grid of settings", (tasks.GridConfig, _WEIGHTS, _SOFT), None)
_add_task("classifier_mt", "a classifier of several tasks", (tasks.MultitaskConfig,), (_SCORES,))
_add_task("classifier_multi_label", "a classifier that gives any number of labels", (_WEIGHTS,), (_SCORES,))
_add_task("classifier_siamese", "a classifier of pairs that are encoded apart", (_WEIGHTS,), (_SCORES,))
_add_task("classifier_prompt", "a classifier that fills in a prompt", (_PROMPT,), (_PROMPT, _SCORES))
_add_task("regression", "a scorer of texts or pairs", (), ())
_add_task("dbqa", "a ranker of answers", (_WEIGHTS, _SOFT), None)
_add_task("simcse", "sentence vectors", (tasks.SimcseConfig,), None)
_add_task("ner", "a tagger", (tasks.TagsConfig,), (tasks.TagsConfig, tasks.EntitiesConfig))
_add_task("cmrc", "a reader that points at answers", (tasks.WindowsConfig,), (tasks.WindowsConfig, tasks.OffsetsConfig))
_add_task("c3", "a reader that picks answers", (tasks.ChoicesConfig,), (tasks.ChoicesConfig,))
_add_task("chid", "a reader that picks idioms", (tasks.IdiomAnswersConfig,), (tasks.IdiomsConfig,))
_add_task("text2text", "an encoder-decoder", _WRITING, _WRITING)
_add_task(
    "chat", "a language model on conversations", (chat.ChatConfig, chat.TeacherConfig, chat.ChatOptimConfig), None
)
_add_task("dpo", "a chat model on preferences", (chat.DpoConfig, chat.DpoOptimConfig), None)
_add_task("retriever", "a retriever", groups.TUNE_RETRIEVER, None)
_add_task("image_classifier", "a classifier of images", (_WEIGHTS,), (_SCORES,))
_add_task("zero_shot", "a clip model, which classifies images by name", None, (tasks.ZeroShotConfig,))
_add_task("speech2text", "a speech recogniser", (tasks.SpeechConfig,), (tasks.TranscribeConfig,))
