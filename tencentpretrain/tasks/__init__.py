"""Fine-tuning tasks. Dev scoring, prediction and the Python API go through the same Task, so they cannot disagree."""

from tencentpretrain.registry import Registry
from tencentpretrain.tasks.base import Task
from tencentpretrain.tasks.classifier import ClassifierTask
from tencentpretrain.tasks.image_classifier import ImageClassifierTask, ZeroShotTask
from tencentpretrain.tasks.image_tokenizer import ImageTokenizerTask
from tencentpretrain.tasks.retriever import RetrieverTask
from tencentpretrain.tasks.speech2text import SpeechToTextTask
from tencentpretrain.tasks.text2text import TextToTextTask

__all__ = ["Task", "str2task"]

_TASKS: list[type[Task]] = [
    ClassifierTask,
    ImageClassifierTask,
    ImageTokenizerTask,
    RetrieverTask,
    SpeechToTextTask,
    TextToTextTask,
    ZeroShotTask,
]
str2task: Registry[type[Task]] = Registry("task", {task.name: task for task in _TASKS})
