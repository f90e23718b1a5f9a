"""A whole run in a couple of minutes, on the language reference that ships with Python."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import torch

from tencentpretrain.checkpoint import load_weights, read_checkpoint
from tencentpretrain.config import ModelConfig, Settings, settings
from tencentpretrain.config.run import DemoConfig
from tencentpretrain.data.example import Answers, Example, Text, collate, join
from tencentpretrain.data.vocabulary_builder import build_vocabulary
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.model import Model
from tencentpretrain.model_builder import build_model
from tencentpretrain.pretraining.preprocess import preprocess
from tencentpretrain.tokenizers import Tokenizer, restore_tokenizer
from tencentpretrain.trainer import train_and_validate

_PROMPTS = (
    "If the key is not found, an exception is [MASK].",
    "The function returns a new [MASK].",
    "This method is [MASK] when the attribute is deleted.",
    "A class definition is an executable [MASK].",
    "The expression is evaluated from left to [MASK].",
)


def run_demo(given: Settings) -> None:
    config = given.build(DemoConfig)
    folder = Path(config.output_dir)
    corpus, vocabulary, dataset, model = (folder / name for name in ("corpus.txt", "vocab.txt", "dataset.pt", "model"))
    with write_atomically(corpus) as file:
        file.write(_python_reference().encode())
    flags = {"corpus_path": corpus, "output_path": vocabulary, "delimiter": "wordpiece", "vocab_size": 2000}
    build_vocabulary(Settings(settings.BUILD_VOCAB, flags))
    flags = {"corpus_path": corpus, "vocab_path": vocabulary, "dataset_path": dataset, "data_processor": "mlm"}
    preprocess(Settings(settings.PREPROCESS, flags | {"seq_length": 32}))
    flags = {"dataset_path": dataset, "output_model_path": model, "config_path": "demo/tiny", "overwrite": True}
    train_and_validate(Settings(settings.PRETRAIN, flags | {"total_steps": config.total_steps}))

    checkpoint = read_checkpoint(f"{model}-{config.total_steps}")
    trained = build_model(ModelConfig(**checkpoint.about["config"]), initialize=False).eval()
    load_weights(trained, checkpoint)
    tokenizer = restore_tokenizer(checkpoint.about["tokenizer"], checkpoint.path)
    for prompt in _PROMPTS:
        print(f"{prompt}\n    {_fill_mask(trained, tokenizer, prompt)}")


def _python_reference() -> str:
    """One document per topic and one sentence per line, without tables, code or the passages that topics share."""
    seen: set[str] = set()
    documents = []
    for text in topics.values():
        paragraphs = (" ".join(paragraph.split()) for paragraph in re.sub('["*]', "", text).split("\n\n"))
        prose = (paragraph for paragraph in paragraphs if not re.search(r"::=|>>>|[-=]{3}|\|", paragraph))
        sentences = (sentence for paragraph in prose for sentence in re.split(r"(?<=\.) (?=[A-Z])", paragraph))
        new = [sentence for sentence in dict.fromkeys(sentences) if sentence.endswith(".") and sentence not in seen]
        seen.update(new)
        documents.append("\n".join(new))
    return "\n\n".join(filter(None, documents)) + "\n"


@torch.no_grad()
def _fill_mask(model: Model, tokenizer: Tokenizer, prompt: str) -> str:
    before, after = map(tokenizer.encode, prompt.split("[MASK]"))
    cls, mask, sep = map(tokenizer.special, ("cls", "mask", "sep"))
    question = {"mlm": Answers.from_position(1 + len(before), [mask])}
    batch = collate([Example({"src": Text(join(cls, before, mask, after, sep))}, question)])
    chances, ids = model(batch, predict=True)["mlm"][0].softmax(0).topk(3)
    return ", ".join(f"{tokenizer.tokens[number]} ({chance:.0%})" for chance, number in zip(chances, ids, strict=True))
