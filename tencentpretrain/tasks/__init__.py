"""Fine-tuning tasks. Dev scoring and prediction go through the same Task, so they cannot disagree."""

from tencentpretrain.registry import Registry
from tencentpretrain.tasks.base import Task
from tencentpretrain.tasks.classifier import ClassifierTask
from tencentpretrain.tasks.retriever import RetrieverTask

__all__ = ["Task", "str2task"]

str2task: Registry[type[Task]] = Registry("task", {task.name: task for task in (ClassifierTask, RetrieverTask)})
