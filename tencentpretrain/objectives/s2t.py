"""Speech to text: a decoder writes the transcript of a recording."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.example import Example, seq2seq_example
from tencentpretrain.data.legacy import LegacyDataset
from tencentpretrain.data.media.audio import SpecAugment, frames_in, open_audio, speech_text
from tencentpretrain.data.store import Dataset
from tencentpretrain.objectives.base import Items, Line, Recipe
from tencentpretrain.objectives.media import MediaDataset, MediaLoader
from tencentpretrain.objectives.mt import Seq2seqTrainer

logger = logging.getLogger(__name__)


class S2tDataset(MediaDataset):
    """The last item is the recording's length in milliseconds."""

    def inspect(self, path: str) -> dict[str, list[int]]:
        return {"duration": [_milliseconds(path)]}

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        for line in lines:
            yield [line.ids["path"], self.framed(self.decoder_opening, line), line.ids["duration"]]


class S2tDataLoader(MediaLoader):
    """Serves the recordings that fit max_audio_frames, with their transcripts."""

    def __init__(self, dataset: Dataset | LegacyDataset, documents: range, recipe: Recipe) -> None:
        super().__init__(dataset, documents, recipe)
        SpecAugment.of(self.model.specaugment)  # A wrong key fails now.
        limit = self.model.max_audio_frames
        self._kept = [at for at in range(len(self.indices)) if frames_in(self._seconds(at), self.model) <= limit]
        if dropped := len(self.indices) - len(self._kept):
            message = "%s: %d recordings are longer than max_audio_frames %d, and dropped"
            logger.warning(message, dataset.path, dropped, limit)

    def __len__(self) -> int:
        return len(self._kept)

    def example(self, index: int, rng: np.random.Generator) -> Example:
        return super().example(self._kept[index], rng)

    def from_file(self, path: str, items: list[Ints], rng: np.random.Generator) -> Example:
        return seq2seq_example(speech_text(path, self.model, self.augmenting(rng)), items[0])

    def _seconds(self, index: int) -> float:
        if isinstance(self.dataset, Dataset):
            return int(self.dataset.example(self.indices[index])[-1][0]) / 1000
        return _milliseconds(self.entry(index)[0]) / 1000


class S2tTrainer(Seq2seqTrainer):
    """Trains an encoder-decoder whose source is speech."""

    reads = ("speech",)


def _milliseconds(path: str) -> int:
    samples, rate = open_audio(path)
    return 1000 * len(samples) // rate
