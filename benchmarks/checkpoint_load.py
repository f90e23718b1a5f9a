"""What the check for damage adds to `tencentpretrain.load`, up to a model's first result. The file is cached."""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from common import ROOT, new_parser, report

sys.path.insert(0, str(ROOT))

import tencentpretrain
from tencentpretrain.checkpoint import save_checkpoint, torch_file
from tencentpretrain.config.settings import read_model_config
from tencentpretrain.model_builder import build_model

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"word{number}" for number in range(21123))]


def seconds_to_load(path: Path, vocabulary: Path) -> float:
    started = time.perf_counter()
    tencentpretrain.load(path, vocab_path=vocabulary).fill_mask("[MASK]")
    return time.perf_counter() - started


def main() -> None:
    parser = new_parser(__doc__, None)
    parser.add_argument("--config_path", default="bert/base")
    parser.add_argument("--repeats", type=int, default=7)
    arguments, checked, unchecked = parser.parse_args(), [], []
    with tempfile.TemporaryDirectory() as folder:
        path, vocabulary = Path(folder, "model.bin"), Path(folder, "vocab.txt")
        vocabulary.write_text("\n".join(VOCABULARY) + "\n")
        config = read_model_config(arguments.config_path, vocab_size=len(VOCABULARY))
        save_checkpoint(path, build_model(config), {})
        seconds_to_load(path, vocabulary)  # It pays for the imports.
        for _ in range(arguments.repeats):
            checked.append(seconds_to_load(path, vocabulary))
            with mock.patch.object(torch_file, "check_archive", return_value=True):
                unchecked.append(seconds_to_load(path, vocabulary))
        with_check, without = statistics.median(checked), statistics.median(unchecked)
        row = {"file_mib": path.stat().st_size / 2**20, "unchecked_seconds": without, "checked_seconds": with_check}
    row["added_percent"] = 100 * (with_check / without - 1)
    report({"results": [row]}, {"config": arguments.config_path}, arguments.json)


if __name__ == "__main__":
    main()
