"""The Python API gives what the commands give."""

import json

import pytest
import torch

import tencentpretrain
from tencentpretrain.errors import InputError
from tests import task_cases as cases
from tests.support import ROOT, documents, table
from tests.task_cases import column, prepare
from tests.test_docs import code_blocks


def test_the_manuals_example(space):
    space.vocabulary()
    space.write("corpus.txt", documents())
    space.write("train.tsv", table(200))
    space.write("dev.tsv", table(10, seed=1))
    names = {}
    exec(code_blocks(ROOT / "docs/api.md", "python")[0].replace("1500", "20"), names)
    assert names["rows"][-1]["acc"] == 1
    assert names["labels"] == ["0", "1"]
    space.write("lines.txt", "red green .\ncat dog .\n")
    space.run(
        "extract_features --load_model_path out/bert-20 --test_path lines.txt --prediction_path vectors --pooling mean"
    )
    torch.testing.assert_close(names["vectors"], space.weights("vectors"))
    space.write("lines.txt", "red [MASK] blue .\n")
    space.run("cloze_test --load_model_path out/bert-20 --test_path lines.txt --prediction_path cloze.txt --topn 5")
    assert (
        f"Predicted answer: {' '.join(word for word, _ in names['words'])}\n"
        in (space.folder / "cloze.txt").read_text()
    )


@pytest.mark.parametrize(("processor", "command"), [("lm", "generate_lm"), ("bart", "generate_seq2seq")])
def test_generate_with_an_adapter(space, processor, command):
    space.dataset(processor)
    common = {"config_path": space.config_for(processor), "total_steps": 10, "learning_rate": 1e-3}
    tencentpretrain.pretrain(**common, output_model_path="base")
    tencentpretrain.pretrain(**common, output_model_path="out", pretrained_model_path="base-10", use_lora=True)
    space.write("prompts.txt", "red\ncat dog\n")
    space.run(
        f"{command} --load_model_path out-10 --test_path prompts.txt --prediction_path t --max_new_tokens 5 --top_k 9"
    )
    texts = tencentpretrain.load("out-10", max_new_tokens=5).generate(["red", "cat dog"], top_k=9)
    assert texts == (space.folder / "t").read_text().splitlines()[1::2]


@pytest.mark.parametrize(
    ("name", "given", "parse"),
    [
        ("regression", cases.TEXTS[0], lambda text: pytest.approx(float(column(text)[0]), abs=1e-5)),
        ("classifier_siamese", cases.PAIRS[0][1:], lambda text: column(text)[0]),
        ("ner", cases.WORDS[0], lambda text: column(text)[0].split()),
        ("cmrc", {"question": "cat .", "context": cases.PASSAGES[0]}, lambda text: json.loads(text)["0"]),
        ("image_classifier", "media/0.png", lambda text: column(text)[0]),
    ],
    ids=lambda value: value if value in list(cases.CASES) else "",
)
def test_predict(space, name, given, parse):
    space.run(f"{prepare(space, name)} --epochs_num 1 --output_model_path out")
    space.run(f"infer {name} --load_model_path out --test_path data --prediction_path predicted")
    assert tencentpretrain.load("out").predict([given]) == [parse((space.folder / "predicted").read_text())]


def test_mistakes_are_input_errors(space):
    space.run(f"{prepare(space, 'classifier_siamese')} --epochs_num 0 --output_model_path out")
    model = tencentpretrain.load("out")
    for call, cause in [
        (lambda: tencentpretrain.pretrain(total_step=1), "total_steps"),
        (lambda: tencentpretrain.finetune("clasifier"), "classifier"),
        (lambda: tencentpretrain.load("out", batchsize=1), "batch_size"),
        (lambda: tencentpretrain.load("nothing"), "no such file"),
        (lambda: model.predict(["red"]), "needs text_a, text_b"),
        (lambda: model.predict("red"), "list"),
        (lambda: model.generate(["red"]), "dual"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()
