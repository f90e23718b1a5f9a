"""Our losses and gradients equal TRL's, and distillation equals its formula."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tencentpretrain.chat.chatml import CHATML
from tencentpretrain.checkpoint import read_checkpoint
from tencentpretrain.commands import COMMANDS
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.example import collate
from tencentpretrain.data.tally import Tally
from tencentpretrain.engines.prepare import tune
from tencentpretrain.layers import cross_entropy
from tencentpretrain.layers.soft_labels import SoftLabels
from tencentpretrain.layers.tuning import Tuning
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.tasks import str2task
from tests.chat.cases import conversations, import_trl, preferences, save_model
from tests.huggingface_models import our_model, transformers

TOKENIZER = {"markers": ("<|im_start|>", "<|im_end|>"), "template": CHATML}
QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "output_dir": "trl"}


def task_and_items(name, rows):
    settings = Settings(COMMANDS[f"finetune {name}"].kinds, {"pretrained_model_path": "base", "train_path": "unread"})
    task = str2task[name](ModelSource(settings, "base"), True)
    return task, [task.encode(row, Tally()) for row in rows]


def rows_of(example):
    """Each sequence's ids with its last label, and which of them are learned."""
    start, (positions, values) = 0, example.labels["lm"]
    for text in example.texts("src"):
        own = (positions >= start) & (positions < start + len(text.ids))
        learned = [at - 1 + start in positions[own] for at in range(len(text.ids) + 1)]
        yield [*text.ids.tolist(), int(values[own][-1])], learned
        start += len(text.ids)


def assert_same_gradients(ours, theirs):
    """Their gradients are saved as a model's weights, so that importing it gives them our names and order."""
    holder = copy.deepcopy(theirs)
    for parameter, source in zip(holder.parameters(), theirs.parameters(), strict=True):
        parameter.data = source.grad
    holder.save_pretrained("gradients")
    expected = read_checkpoint("gradients").tensors
    for name, parameter in ours.named_parameters():
        assert parameter.grad.abs().max() > 1e-6, name
        torch.testing.assert_close(parameter.grad, expected[name], atol=1e-6, rtol=1e-4)


def load_theirs(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<eos>")
    return transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer


@pytest.mark.parametrize("family", ["llama", "llama3"])  # The second ties its output layer.
def test_the_chat_loss_is_trls(space, family):
    trl, datasets = import_trl(), pytest.importorskip("datasets")
    save_model("base", family, **TOKENIZER)
    task, items = task_and_items("chat", conversations(5))
    examples, ours = [item.examples[0] for item in items], our_model("base")
    term = task.forward(collate(examples), ours)["lm"]
    (term.total / term.count).backward()

    rows = [
        {
            "input_ids": ids,
            "labels": [one if is_learned else -100 for one, is_learned in zip(ids, learned, strict=True)],
        }
        for example in examples
        for ids, learned in rows_of(example)
    ]
    model, tokenizer = load_theirs("base")
    data = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(model, trl.SFTConfig(**QUIET), train_dataset=data, processing_class=tokenizer)
    loss = trainer.compute_loss(model.train(), trainer.data_collator(rows))
    loss.backward()
    assert term.total.item() / term.count == pytest.approx(loss.item(), abs=1e-5)
    assert_same_gradients(ours, transformers_only(model))


def transformers_only(model):
    vars(model).pop("forward", None)  # TRL may have bound its own.
    return model


@pytest.mark.parametrize(
    ("family", "shares"), [("llama", False), ("llama", True), ("llama3", True), ("mistral", True), ("olmo2", True)]
)
def test_the_dpo_loss_is_trls(space, family, shares):
    trl, datasets = import_trl(), pytest.importorskip("datasets")
    save_model("base", family, **TOKENIZER)
    save_model("reference", family, seed=1, **TOKENIZER)
    task, items = task_and_items("dpo", preferences()[:5])
    examples, ours = [item.examples[0] for item in items], our_model("base")
    tune(ours, Tuning(shared_prefixes=shares))
    seen = []
    ours.encoder.layers[0].feed_forward.register_forward_hook(lambda _, inputs, result: seen.append(len(result)))
    with torch.no_grad():
        for item, output in zip(items, task.run(our_model("reference"), collate(examples), examples), strict=True):
            task.take_start(item, [output])
    terms = task.forward(collate(examples), ours)
    (terms["dpo"].total / len(examples)).backward()
    assert (seen[0] < 0.8 * collate(examples).tokens) == shares

    rows = []
    for (chosen, learned), (rejected, _) in map(rows_of, examples):
        start = learned.index(True)
        rows.append({"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]})
    (model, tokenizer), (reference, _) = load_theirs("base"), load_theirs("reference")
    data = datasets.Dataset.from_list(preferences()[:5])
    trainer = trl.DPOTrainer(model, reference, trl.DPOConfig(**QUIET), train_dataset=data, processing_class=tokenizer)
    loss = trainer.compute_loss(model.train(), trainer.data_collator(rows))
    loss.backward()
    logged = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    expected = {"loss": loss.item(), "acc": logged["rewards/accuracies"], "margin": logged["rewards/margins"]}
    assert task.training_metrics(terms) == pytest.approx(expected, abs=1e-5)
    assert abs(expected["margin"]) > 1e-3
    assert_same_gradients(ours, transformers_only(model))


@pytest.mark.parametrize(
    ("share", "temperature", "cap", "smoothing", "teacher_rows"),
    [(0.5, 1.0, None, 0.0, 50), (1.0, 2.0, None, 0.0, 47), (0.3, 0.5, 3.0, 0.1, 55)],
)
def test_the_distillation_loss_is_its_formula(monkeypatch, share, temperature, cap, smoothing, teacher_rows):
    monkeypatch.setitem(cross_entropy._CHUNK_LOGITS, "cpu", 1)  # So that there are several chunks.
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(*shape, requires_grad=True) for shape in ((300, 8), (50, 8), (50,)))
    features, table, targets = torch.randn(300, 12), torch.randn(teacher_rows, 12), torch.randint(47, (300,))
    soft = SoftLabels(features, table, None, 4.0, share, temperature)
    fused = cross_entropy.linear_cross_entropy(hidden, weight, bias, targets, smoothing, cap=cap, soft=soft).total

    logits = F.linear(hidden, weight, bias)
    logits = cap * (logits / cap).tanh() if cap else logits
    taught = (4 * (features @ table[:50].T / 4).tanh() / temperature).softmax(1)
    learnt = (logits / temperature).log_softmax(1)[:, :teacher_rows]
    hard = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing * 50 / 49)
    plain = (1 - share) * hard + share * temperature**2 * F.kl_div(learnt, taught, reduction="sum")
    torch.testing.assert_close(fused, plain, rtol=1e-5, atol=0)
    gradients = [torch.autograd.grad(loss, (hidden, weight, bias)) for loss in (fused, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
