"""Classification of a pair whose texts are encoded apart, as in Sentence-BERT."""

from tencentpretrain.data.example import Example
from tencentpretrain.data.tally import Tally
from tencentpretrain.tasks.base import Cells, Item
from tencentpretrain.tasks.classifier import ClassifierTask


class SiameseTask(ClassifierTask):
    """Encodes each text of a pair by itself, and classifies the two vectors."""

    name = "classifier_siamese"
    target = "siamese"
    class_layer = "classifier.weight"
    inputs = ("text_a", "text_b")
    optional_inputs = ()
    needs_dual = True
    shares_towers = True

    def encode(self, cells: Cells, tally: Tally) -> Item:
        labels = self.answers(cells) if "label" in cells else {}
        texts, cuts = zip(*(self.frame_sentence(cells[column], tally) for column in self.inputs), strict=True)
        tally.truncated += any(cuts)
        return Item(cells, [Example({"src_0": texts[0], "src_1": texts[1]}, labels)])
