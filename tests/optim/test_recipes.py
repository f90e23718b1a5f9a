"""The parts of the fast recipes, each against its plain formula."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.flop_counter import FlopCounterMode

from tencentpretrain.config import OptimConfig, read_model_config
from tencentpretrain.layers.attention import Attention
from tencentpretrain.layers.attention_plan import plan_attention
from tencentpretrain.layers.cross_entropy import linear_cross_entropy
from tencentpretrain.model_builder import build_model
from tencentpretrain.optim import Schedule, build_optimizer, set_rate
from tencentpretrain.training.flops import FlopCounter
from tests.layers.test_fast_paths import SMALL, assert_same_with_gradients, random_stream
from tests.support import documents, long_except, plan_for, table, untimed

TRAIN = "pretrain --config_path config.json"


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_optimizers_follow_torchs(name):
    torch.manual_seed(0)
    ours, theirs = (build_model(read_model_config("fast/gpt_tiny", **SMALL)) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    options = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_eps": 1e-8, "weight_decay": 0, "muon_lr_mult": 2}
    optimizer = build_optimizer(ours, OptimConfig(optimizer=name, adam_bias_correction=name == "adamw", **options))
    hidden = {
        one for key, one in theirs.named_parameters() if name == "muon" and key.startswith("encoder") and one.dim() == 2
    }
    references = [
        torch.optim.AdamW([one for one in theirs.parameters() if one not in hidden], 0.01, (0.8, 0.9), weight_decay=0)
    ]
    references += [torch.optim.Muon(list(hidden), 0.02, weight_decay=0)] if hidden else []
    starts = [one.detach().clone() for one in ours.parameters()]
    for step in range(1, 6):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = other.grad = torch.randn_like(one)
        set_rate(optimizer, 0.01, step)
        for own in (optimizer, *references):
            own.step()
    for one, other, start in zip(ours.parameters(), theirs.parameters(), starts, strict=True):
        if other in hidden:
            torch.testing.assert_close(one, other, atol=2e-3, rtol=0)  # Their Muon is in bf16.
            assert (one - other).norm() < 0.03 * (other - start).norm()
        else:
            torch.testing.assert_close(one, other, atol=1e-6, rtol=0)


def test_warm_up_hold_and_decay():
    schedule = Schedule(OptimConfig(scheduler="wsd", learning_rate=8, warmup=0.2, lr_decay=0.4), 10)
    assert list(map(schedule, range(11))) == [0, 4, 8, 8, 8, 8, 8, 6, 4, 2, 0]
    overlapping = Schedule(OptimConfig(scheduler="wsd", learning_rate=8, warmup=0.5, lr_decay=1), 4)
    assert list(map(overlapping, range(5))) == [0, 4, 8, 4, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_capped_logits(dtype):
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((40, 8), (11, 8), (11,)))
    targets = torch.randint(11, (40,))
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        term = linear_cross_entropy(hidden, weight, bias, targets, cap=3)
    plain = F.cross_entropy(3 * (F.linear(hidden, weight, bias) / 3).tanh(), targets, reduction="sum")
    assert_same_with_gradients(term.total, plain, [hidden, weight, bias], atol=1e-4 if dtype == torch.float32 else 0.1)


@pytest.mark.parametrize("is_cross", [False, True])
def test_qk_norm(is_cross):
    torch.manual_seed(0)
    attention = Attention(read_model_config("bert/tiny", **SMALL, heads_num=4, qk_norm=True, dropout=0))
    x, stream = torch.randn(7, 16, requires_grad=True), random_stream([7])
    memory, source = (torch.randn(5, 16), random_stream([5])) if is_cross else (x, stream)
    fast, _ = attention(x, plan_attention(stream, source, "fully_visible"), memory if is_cross else None)
    inputs = zip(attention.linear_layers, (x, memory, memory), strict=True)
    query, key, value = (layer(rows).unflatten(1, (4, 4)).transpose(0, 1) for layer, rows in inputs)
    weights = (2 * F.normalize(query, dim=2) @ F.normalize(key, dim=2).mT).softmax(2)
    assert_same_with_gradients(
        fast, attention.final_linear((weights @ value).transpose(0, 1).flatten(1)), [x], atol=2e-4
    )


@pytest.mark.parametrize("processor", long_except(["lm", "mlm"], "lm"))
def test_every_key_at_once_learns_resumes_and_predicts_its_own_loss(space, processor):
    space.dataset(processor, "--full_sentences")
    keys = {"qk_norm": True, "hidden_act": "relu_squared", "zero_init_outputs": True, "logit_softcap": 5}
    space.config(f"fast/{'gpt' if processor == 'lm' else 'bert'}_tiny", **keys, isolate_documents=True)
    plan = plan_for("--config_path config.json")
    assert not plan.model().encoder.transformer[1].feed_forward.linear_2.weight.any()
    train = f"{TRAIN} --total_steps 80 --split 9,1 --batch_tokens 300 --accumulation_steps 2 --peak_tflops 1"
    train += " --report_steps 6"
    space.run(f"{train} --output_model_path whole")
    first, last = space.metrics("whole", "valid")
    assert last["loss"] < 0.7 * first["loss"]
    assert all(0 < row["mfu"] < 1 for row in space.metrics("whole", "train"))
    space.run(f"{train} --output_model_path parts --stop_at_step 14 --loader_workers 1")
    space.run("pretrain --output_model_path parts --resume")
    space.assert_same_weights("whole-80", "parts-80")
    assert untimed(space.metrics("whole")) == untimed(space.metrics("parts"))
    model, batch = (
        plan_for("--pretrained_model_path whole-80").model(),
        plan.loaders["train"].batch(plan.order.draws(0), 0),
    )
    plain = F.cross_entropy(model(batch, predict=True)[processor], batch.labels[processor].values, reduction="sum")
    torch.testing.assert_close(model(batch)[processor].total, plain)


def test_batches_are_filled_to_the_budget_and_no_further(space):
    space.dataset("mlm")
    space.config_for("mlm")
    space.run(f"{TRAIN} --output_model_path out --total_steps 50 --batch_tokens 100 --report_steps 1")
    sizes = np.diff([0, *(row["tokens"] for row in space.metrics("out"))])
    assert 100 - 12 < sizes.min() <= sizes.max() == 100  # The longest row has 12 tokens.
    assert "another batch_tokens" in space.error(f"{TRAIN} --output_model_path out --resume --batch_tokens 90")
    space.run(f"{TRAIN} --output_model_path out --resume --batch_size 3")
    space.dataset("ict")
    space.config_for("ict")
    assert "number of negatives" in space.error(f"{TRAIN} --output_model_path ict --batch_tokens 100")


def test_a_recipe_that_wins_unexpectedly_is_pointed_out(space):
    space.dataset("mlm", "--mask_prob 0.5")
    space.config("fast/bert_tiny")
    assert (
        "mask_prob 0.3 in config.json overrides the 0.5"
        in space.run(f"{TRAIN} --output_model_path out --total_steps 1").log
    )
    space.write("data", table(8))
    tune = (
        "finetune classifier --pretrained_model_path out-1 --train_path data --dev_path data --output_model_path tuned"
    )
    assert "recipe for pre-training" not in space.run(tune).log
    assert "recipe for pre-training" in space.run(f"{tune} --config_path config.json").log


def test_isolated_documents_are_sequences_of_their_own(space):
    space.dataset("lm", "--full_sentences")
    space.config_for("lm")
    whole, apart = (
        plan_for(f"--config_path config.json {flag}").loaders["train"] for flag in ("", "--isolate_documents")
    )
    lengths = [sum(2 + len(line.split()) for line in document.splitlines()) for document in documents().split("\n\n")]
    for row in range(len(whole)):
        one, other = (loader.example(row, None) for loader in (whole, apart))
        assert np.concatenate([text.ids for text in other.texts("src")]).tolist() == one.texts("src")[0].ids.tolist()
        cuts = np.cumsum([len(text.ids) for text in other.texts("src")])[:-1]
        assert cuts.tolist() == [end - 33 * row for end in np.cumsum(lengths) if 0 < end - 33 * row < 32]


def test_mask_prob_leaves_validation_alone(space):
    space.dataset("mlm", "--full_sentences --seq_length 100")
    space.config_for("mlm")
    loaders = plan_for("--config_path config.json --mask_prob 0.4 --split 8,2").loaders.values()
    assert [len(one.example(0, np.random.default_rng(0)).labels["mlm"].values) for one in loaders] == [40, 15]


@pytest.mark.parametrize("processor", ["mlm", "bert"])
def test_flops_are_those_that_torch_counts(space, processor):
    space.dataset(processor, "--full_sentences")
    space.config_for(processor, dropout=0.1)  # Attention then goes through plain products, which torch can count.
    plan = plan_for("--config_path config.json --batch_size 1")
    model, batch = plan.model(), plan.loaders["train"].batch(plan.order.draws(0), 0)
    with FlopCounterMode(display=False) as counter:
        sum(logits.sum() for logits in model(batch, predict=True).values()).backward()
    assert FlopCounter(model)(batch) == counter.get_total_flops()


@pytest.mark.parametrize(("kind", "processor", "head"), [("gpt", "lm", "CausalLM"), ("bert", "mlm", "MaskedLM")])
def test_the_base_configs_export(space, kind, processor, head):
    space.dataset(processor)
    space.config(f"fast/{kind}_base", layers_num=2)
    space.run(f"{TRAIN} --output_model_path out --total_steps 20")
    space.run("convert_to_huggingface --input_model_path out-20 --output_model_path folder")
    plan = plan_for("--pretrained_model_path out-20 --batch_size 1")
    batch = plan.loaders["train"].batch(plan.order.draws(0), 0)
    theirs = (
        getattr(transformers, f"AutoModelFor{head}").from_pretrained("folder")(batch.streams["src"].ids[None]).logits
    )
    ours = plan.model().eval()(batch, predict=True)[processor]
    torch.testing.assert_close(ours, theirs[0, batch.labels[processor].rows], atol=1e-4, rtol=0)


def test_a_tied_head_has_no_rate_of_its_own(space):
    space.dataset("lm")
    space.config("fast/gpt_tiny")
    train = f"{TRAIN} --output_model_path out --total_steps 1 --head_lr_mult 2"
    assert "--head_lr_mult is needless" in space.run(train).log
    assert "--head_lr_mult is needless" not in space.run(f"{train} --no_tie_weights").log
