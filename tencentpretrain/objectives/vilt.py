"""One encoder over a caption and an image, as in ViLT: restore masked words, and tell whether the two match."""

import filecmp

import numpy as np

from tencentpretrain.batch import Ints, Metrics, Terms
from tencentpretrain.config import ModelConfig
from tencentpretrain.data.example import Answers, Example, Text, join
from tencentpretrain.data.masking import MASKING_SETTINGS
from tencentpretrain.data.media.images import image_text
from tencentpretrain.objectives.base import PretrainTrainer
from tencentpretrain.objectives.media import MediaDataset, MediaLoader

_TRIES = 16  # To find a wrong image; an image often has several captions, and a caption several images.


class ViltDataset(MediaDataset):
    """Stores captions and paths, and needs MASK in the vocabulary."""

    special_tokens = ("cls", "sep", "mask")
    settings = MASKING_SETTINGS


class ViltDataLoader(MediaLoader):
    """Serves a masked caption with its own image or, half of the time, another."""

    @property
    def longest(self) -> int:
        return self.seq_length + self.model.patches_num

    def from_file(self, path: str, items: list[Ints], rng: np.random.Generator) -> Example:
        tries = _TRIES if rng.random() < 0.5 else 0
        others = (self.entry(int(at)) for at in rng.integers(len(self), size=tries))
        captioned_otherwise = (other for other, (caption,) in others if not np.array_equal(caption, items[0]))
        shown = next((other for other in captioned_otherwise if not filecmp.cmp(other, path, shallow=False)), path)
        (words, originals), image = self.mask(items[0], rng), image_text(shown, self.model, self.augmenting(rng))
        # The original pads the text, so trained weights expect the patches to be numbered from seq_length.
        positions = join(np.arange(len(words)), self.seq_length + np.arange(len(image.ids)))
        text = Text(join(words, image.ids), len(words), image.media, positions)
        return Example({"src": text}, {"mlm": originals, "sp": Answers.of_sequence(shown == path)})


class ViltTrainer(PretrainTrainer):
    """Trains BERT's two heads, and reports the sentence-pair head as `match`."""

    targets = ("mlm", "sp")
    reads = ("word_patch",)
    log_fields = tuple((name, f"{name}:") for name in ("loss_mlm", "loss_match", "acc_mlm", "acc_match"))
    perplexity_of = ("loss_mlm",)

    @classmethod
    def metrics(cls, terms: Terms, model: ModelConfig) -> Metrics:
        return super().metrics({"mlm": terms["mlm"], "match": terms["sp"]}, model)
