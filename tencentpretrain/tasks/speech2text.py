"""Transcribing recordings."""

import functools
import logging
import re
from collections.abc import Sequence

import numpy as np

from tencentpretrain.batch import Metrics
from tencentpretrain.data.example import Example
from tencentpretrain.data.media.audio import frames_in, open_audio, speech_text
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.tasks.base import Cells, Item, Result
from tencentpretrain.tasks.text2text import TextToTextTask
from tencentpretrain.tokenizers.word_piece import IDEOGRAPHS

logger = logging.getLogger(__name__)


class SpeechToTextTask(TextToTextTask):
    """Writes the transcript of the recording at each row's path."""

    name = "speech2text"
    metric = "wer"
    lower_is_better = True
    other_metrics = ()
    inputs = ("path",)
    optional_inputs = ()
    label_column = "text"
    reads = ("speech",)
    saves_epochs = True
    writes_header = False
    scorer = "jiwer"

    def __init__(self, source: ModelSource, training: bool) -> None:
        super().__init__(source, training)
        # The original cuts the transcripts that it trains on at seq_length.
        if training and self.settings.is_given("seq_length") and not self.settings.is_given("tgt_seq_length"):
            self.tgt_seq_length = self.seq_length
        else:
            self.settings.mark_needless(["seq_length"], "--tgt_seq_length limits the transcripts")

    def encode(self, cells: Cells, tally: Tally) -> Item:
        samples, rate = open_audio(cells["path"])
        frames, most = frames_in(len(samples) / rate, self.config), self.config.max_audio_frames
        if frames > most:
            raise InputError(f"{cells['path']}: has {frames} frames, more than max_audio_frames {most}")
        self.tokenize(cells.get("text", ""), tally)
        target, was_cut = self.target_ids(cells)
        tally.truncated += was_cut
        return Item(cells, [functools.partial(self._example, cells["path"], target)])

    def _example(self, path: str, target: list[int] | None, rng: np.random.Generator | None) -> Example:
        # The original fine-tunes at each file's own rate.
        return self.example(speech_text(path, self.config, rng, resample=not self.is_original), target)

    def banned(self, written: int) -> list[int]:
        sep, pad = self.tgt_tokenizer.special("sep"), self.tgt_tokenizer.find_special("pad")
        banned = [] if written else [sep]  # A transcript is never empty.
        if pad is not None and pad != sep:
            banned.append(pad)
        return banned

    def decode(self, result: Result) -> str:
        text = super().decode(result)
        return text.replace("▁", " ") if self.is_original else text

    def score(self, results: Sequence[Result]) -> Metrics:
        """Return the word error rate, in which each Chinese character counts as a word."""
        ideograph = re.compile(f"[{IDEOGRAPHS}]")
        predictions, references = ([ideograph.sub(r" \g<0> ", text) for text in own] for own in self.pairs(results))
        rate = float(self.library.wer(references, predictions))
        logger.info("WER: %.4f", rate)
        return {"wer": rate}

    def header(self) -> list[str]:
        return ["text"]
