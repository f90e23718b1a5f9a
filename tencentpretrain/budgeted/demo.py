"""`train --kind bert` for up to a minute, on the language reference that ships with Python."""

import re
from pathlib import Path
from pydoc_data.topics import topics

from tencentpretrain.budgeted import train_within_budget
from tencentpretrain.config import groups
from tencentpretrain.config.run import DemoConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.inference.encoding import fill_mask
from tencentpretrain.inference.stored_model import StoredModel

_PROMPTS = (
    "If the key is not found, an exception is [MASK].",
    "The function returns a new [MASK].",
    "This method is [MASK] when the attribute is deleted.",
    "A class definition is an executable [MASK].",
    "The expression is evaluated from left to [MASK].",
)


def run_demo(settings: Settings) -> None:
    """Train a tiny masked model, and let it fill in a few masks."""
    config = settings.build(DemoConfig)
    folder = Path(config.output_dir)
    corpus, model = folder / "corpus.txt", folder / "model"
    flags = {"corpus_path": corpus, "output_model_path": model, "kind": "bert", "budget": "1m"}
    if config.total_steps:
        flags["total_steps"] = config.total_steps
    with ledger.own_files():  # Each step reads what the one before wrote.
        # An unfinished run goes aside too, so that an interrupted demo can start again.
        patterns = ("corpus.txt", "model", "model[-.]*", "model.state/*")
        for path in [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]:
            ledger.aside_of(model).take(path)
        with write_atomically(corpus) as file:
            file.write(_python_reference().encode())
        train_within_budget(Settings(groups.TRAIN, flags))
        stored = StoredModel(Settings(groups.RUN_MODEL, {"load_model_path": model}))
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
