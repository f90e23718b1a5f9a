"""With a row for each class, whatever is kept for every row and class grows with the square of the classes."""

import pytest
import torch
import torch.nn.functional as F

from tencentpretrain.data.example import Example
from tencentpretrain.tasks import str2task
from tests.task_cases import BERT, FILES, TEXTS, column, tsv

CLASSES = 600


def bytes_held(results):
    """Of the model's outputs and the examples' labels."""
    outputs = [output for result in results for output in result.outputs if isinstance(output, torch.Tensor)]
    examples = [one for result in results for one in result.item.examples if isinstance(one, Example)]
    return sum(one.nbytes for one in outputs) + sum(
        own.values.nbytes for one in examples for own in one.labels.values()
    )


@pytest.mark.parametrize("name", ["classifier", "classifier_multi_label", "classifier_mt"])
def test_scoring_keeps_nothing_per_row_and_class(space, monkeypatch, name):
    space.vocabulary()
    space.config(layers_num=1)
    for path in ("data", "one/train.tsv", "one/dev.tsv"):
        tsv("label text_a", [(f"c{number}", "red") for number in range(CLASSES)])(space, path)
    task, score, held = str2task[name], str2task[name].score, []

    def measuring(self, results):
        held.append(bytes_held(results))
        return score(self, results)

    monkeypatch.setattr(task, "score", measuring)
    files = "--dataset_path_list one" if name == "classifier_mt" else FILES
    space.run(f"finetune {name} {BERT} {files} --epochs_num 1 --batch_size 200 --output_model_path out")
    if name == "classifier":
        space.run("evaluate --load_model_path out --corpus_path data")
    assert max(held) <= 16 * CLASSES
    assert (space.folder / "out.metrics.jsonl").stat().st_size < 2000


@pytest.mark.parametrize("name", ["classifier", "classifier_multi_label"])
def test_scores_taken_row_by_row_are_those_of_the_whole_table(space, name):
    space.vocabulary()
    space.config(layers_num=1)
    gold = torch.arange(20) % 5
    tsv("label text_a", zip(gold.tolist(), TEXTS, strict=False))(space)
    space.run(f"finetune {name} {BERT} {FILES} --epochs_num 1 --output_model_path out")
    space.run(f"infer {name} --load_model_path out --test_path data --prediction_path predicted --output_logits")
    cells = column((space.folder / "predicted").read_text(), 1)
    logits, dev = torch.tensor([list(map(float, cell.split())) for cell in cells]), space.metrics("out", "dev")[-1]
    if name == "classifier":
        assert dev["loss"] == pytest.approx(F.cross_entropy(logits, gold).item(), abs=1e-5)
    else:
        present, claimed = F.one_hot(gold).float(), logits > 0
        assert dev["loss"] == pytest.approx(F.binary_cross_entropy_with_logits(logits, present).item(), abs=1e-5)
        assert dev["f1"] == pytest.approx((2 * (claimed * present).sum() / (claimed + present).sum()).item())
