"""prepare_librispeech_data.py: a table of a LibriSpeech tree, in which each chapter's folder has a *.trans.txt."""

import logging
import random
from pathlib import Path

from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import LibriSpeechConfig
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.files.cells import table_line
from tencentpretrain.files.text import TextFile

logger = logging.getLogger(__name__)


def prepare_librispeech_data(settings: Settings) -> None:
    """Write a table of the recordings' paths and, with --add_column, their transcripts."""
    config = settings.build(LibriSpeechConfig)
    root, suffix = Path(config.input_path).resolve(), config.ext.lstrip(".")
    if not (paths := sorted(path for path in root.rglob("[!.]*") if path.suffix == f".{suffix}")):
        raise InputError(f"{config.input_path}: is no folder with .{suffix} files")
    chosen = sorted(random.Random(config.seed).sample(paths, round(len(paths) * config.sample_ratio)))
    listings = root.rglob("[!.]*.trans.txt") if config.add_column else ()
    lines = (line.split() for file in listings for _, line in TextFile(file).lines())
    transcripts = {words[0]: " ".join(words[1:]).lower() for words in lines if words}
    with write_atomically(config.output_file) as table:
        table.write(b"text\twav_path\n" if config.add_column else b"wav_path\n")
        for path in chosen:
            if not str(path).isprintable():
                raise InputError(f"{str(path)!r}: a table cannot hold this name")
            if config.add_column and path.stem not in transcripts:
                raise InputError(f"{path}: no .trans.txt has a line for {path.stem}")
            table.write(table_line([transcripts[path.stem], str(path)] if config.add_column else [str(path)]))
    logger.info("Wrote %s: %d recordings", config.output_file, len(chosen))
