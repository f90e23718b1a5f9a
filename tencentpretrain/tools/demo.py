"""A whole run in a couple of minutes, on the language reference that ships with Python."""

import re
from pathlib import Path
from pydoc_data.topics import topics

from tencentpretrain.config import groups
from tencentpretrain.config.run import DemoConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.inference.encoding import fill_mask
from tencentpretrain.inference.stored_model import StoredModel
from tencentpretrain.tools.vocabularies import build_vocabulary
from tencentpretrain.workflows.preprocess import preprocess
from tencentpretrain.workflows.pretrain import train_and_validate

_PROMPTS = (
    "If the key is not found, an exception is [MASK].",
    "The function returns a new [MASK].",
    "This method is [MASK] when the attribute is deleted.",
    "A class definition is an executable [MASK].",
    "The expression is evaluated from left to [MASK].",
)


def run_demo(settings: Settings) -> None:
    """Build a vocabulary and a dataset, pre-train a tiny BERT, and let it fill in a few masks."""
    with ledger.own_files():  # Each step reads what the one before wrote.
        _run_steps(settings.build(DemoConfig))


def _run_steps(config: DemoConfig) -> None:
    folder = Path(config.output_dir)
    corpus, vocabulary, dataset, model = (folder / name for name in ("corpus.txt", "vocab.txt", "dataset.pt", "model"))
    # The run overwrites, so that an interrupted demo can start again. Whatever it replaces is kept all the same.
    earlier_run = [*folder.glob("model[-.]*"), *folder.glob("model.state/*")]
    ledger.guard([corpus, vocabulary, dataset, *earlier_run], ledger.Aside(model))
    with write_atomically(corpus) as file:
        file.write(_python_reference().encode())
    flags = {"corpus_path": corpus, "output_path": vocabulary, "delimiter": "wordpiece", "vocab_size": 2000}
    build_vocabulary(Settings(groups.BUILD_VOCAB, flags))
    flags = {"corpus_path": corpus, "vocab_path": vocabulary, "dataset_path": dataset, "data_processor": "mlm"}
    preprocess(Settings(groups.PREPROCESS, flags | {"seq_length": 32}))
    flags = {"dataset_path": dataset, "output_model_path": model, "config_path": "fast/bert_tiny", "overwrite": True}
    pace = {"batch_size": 64, "report_steps": 250, "eval_steps": 500}  # Its rows are short sentences.
    train_and_validate(Settings(groups.PRETRAIN, flags | pace | {"total_steps": config.total_steps}))

    stored = StoredModel(Settings(groups.RUN_MODEL, {"load_model_path": f"{model}-{config.total_steps}"}))
    stored.load(["mlm"])
    for prompt in _PROMPTS:
        print(f"{prompt}\n    {', '.join(f'{word} ({chance:.0%})' for word, chance in fill_mask(stored, prompt, 3))}")


def _python_reference() -> str:
    """Return a document per topic and a sentence per line, without tables, code or what topics share."""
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
