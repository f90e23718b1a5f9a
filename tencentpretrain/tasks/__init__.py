"""Fine-tuning tasks. Dev scoring, prediction and the Python API go through the same Task, so they cannot disagree."""

from tencentpretrain.registry import Registry
from tencentpretrain.tasks.base import Task
from tencentpretrain.tasks.chat import ChatTask
from tencentpretrain.tasks.choice import C3Task, ChidTask
from tencentpretrain.tasks.classifier import ClassifierTask
from tencentpretrain.tasks.cmrc import CmrcTask
from tencentpretrain.tasks.dbqa import DbqaTask
from tencentpretrain.tasks.dpo import DpoTask
from tencentpretrain.tasks.image_classifier import ImageClassifierTask, ZeroShotTask
from tencentpretrain.tasks.image_tokenizer import ImageTokenizerTask
from tencentpretrain.tasks.multi_label import MultiLabelTask
from tencentpretrain.tasks.multitask import MultitaskTask
from tencentpretrain.tasks.ner import NerTask
from tencentpretrain.tasks.prompt import PromptTask
from tencentpretrain.tasks.regression import RegressionTask
from tencentpretrain.tasks.retriever import RetrieverTask
from tencentpretrain.tasks.siamese import SiameseTask
from tencentpretrain.tasks.simcse import SimcseTask
from tencentpretrain.tasks.speech2text import SpeechToTextTask
from tencentpretrain.tasks.text2text import TextToTextTask

__all__ = ["Task", "str2task"]

_CLASSIFIERS = (ClassifierTask, MultitaskTask, MultiLabelTask, SiameseTask, PromptTask, RegressionTask, DbqaTask)
_OTHER_TEXT_TASKS = (SimcseTask, NerTask, CmrcTask, C3Task, ChidTask, TextToTextTask, RetrieverTask)
_MEDIA_TASKS = (ImageClassifierTask, ZeroShotTask, ImageTokenizerTask, SpeechToTextTask)
_TASKS: tuple[type[Task], ...] = (*_CLASSIFIERS, *_OTHER_TEXT_TASKS, ChatTask, DpoTask, *_MEDIA_TASKS)
str2task: Registry[type[Task]] = Registry("task", {task.name: task for task in _TASKS})
