"""--compile, and the fixed sizes that it shares with 16 bits on a CPU, against the plain eager step."""

import json
import re
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from tencentpretrain.batch import Batch, Labels, Layout, Stream
from tencentpretrain.config import read_model_config
from tencentpretrain.engines.prepare import tune
from tencentpretrain.layers.cross_entropy import cross_entropy, linear_cross_entropy
from tencentpretrain.layers.tuning import Tuning
from tencentpretrain.model_builder import build_model
from tencentpretrain.optim.muon import orthogonalize
from tests.support import Result, long_except, takes_long, torchrun, untimed

SMALL = {"emb_size": 16, "hidden_size": 16, "feedforward_size": 24, "vocab_size": 30, "heads_num": 2}
SMALL |= {"layers_num": 2, "dropout": 0, "zero_init_outputs": False, "init_method_std": 0.3}
WIDTH = 100
MAIN = {
    "gpt2": ("gpt2", {}),
    "llama2": ("llama2/tiny", {"local_kv_heads_num": 1}),
    "bert": ("bert/tiny", {}),
    "t5": ("t5/tiny", {"decoder_layers_num": 2}),
    "vit": ("vit/tiny", {"labels_num": 3, "cls_head": "tanh"}),
    "fast_gpt": ("fast/gpt_tiny", {}),
    "fast_bert": ("fast/bert_tiny", {}),
}
OTHERS = {
    "alibi": ("bloom/tiny", {}),
    "post_norm_decoder": ("bart/tiny", {"decoder_layers_num": 2}),
    "prefix_and_cap": ("gpt2", {"mask": "causal_with_prefix", "logit_softcap": 2, "label_smoothing": 0.1}),
    "residual_attention": ("bert/tiny", {"has_residual_attention": True, "layernorm_eps": 0.01}),
    "local_windows": ("fast/bert_base", {"local_attention_window": 4, "global_attention_every": 2}),
    "shared_and_lora": ("albert/base", {"emb_size": 8, "use_lora": True}),
}
MODELS = MAIN | OTHERS
TRAIN = "pretrain --config_path config.json --learning_rate 1e-3 --total_steps 8 --report_steps 2"


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()
    counters.clear()


@pytest.fixture
def traced():
    """Graphs are captured and differentiated as always, but no C++ is built."""
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


def model_of(name, **changes):
    torch.manual_seed(0)
    bundled, own = MODELS[name]
    return build_model(read_model_config(bundled, **SMALL | own | changes))


def batch_for(model, seed, is_full=False):
    """Rows, lengths and labels all vary with the seed."""
    rng, config = np.random.default_rng(seed), model.config
    torch.manual_seed(seed)
    count, streams, labels = rng.integers(2, 24), {}, {}
    if "patch" in config.embedding:
        layout, pixels = Layout.of([config.patches_num] * count), torch.randn(count, 3, 32, 32)
        streams["src"] = Stream(0 * layout.positions, 0 * layout.positions + 1, layout, media=pixels)
    else:
        for name in ("src", "tgt") if model.decoder else ("src",):
            lengths = np.full(count, WIDTH) if is_full else rng.lognormal(3, 0.9, count).clip(2, WIDTH - 1)
            layout = Layout.of(lengths, WIDTH)
            streams[name] = Stream(torch.randint(30, (layout.tokens,)), 1 + (layout.positions > 5), layout)
    for term in config.target:
        rows = {"lm": torch.arange(layout.tokens), "mlm": torch.randperm(layout.tokens)[: layout.tokens // 7]}
        own = rows.get(term, torch.from_numpy(layout.offsets[:-1]))
        labels[term] = Labels(own, torch.randint(30 if term in rows else 2, own.shape))
    return Batch(streams, labels)


def step(model, batch, tuning, dtype=None):
    """The loss, the hits and the gradients."""
    tune(model, tuning)
    torch.manual_seed(1)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        terms = model(batch).values()
    loss = sum(term.total / max(1, term.count) for term in terms)
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return loss, [term.correct for term in terms], dict(zip(trained, gradients, strict=True))


def assert_compiled_equals_eager(model, batch, **choices):
    fast, plain = step(model, batch, Tuning(compiles=True, **choices)), step(model, batch, Tuning())
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", long_except(MODELS, "llama2", "bert"))
def test_ragged_steps_compile_once_and_equal_eager_ones(traced, name):
    model, graphs = model_of(name), []
    for seed in range(50 if name in MAIN else 5):
        assert_compiled_equals_eager(model, batch_for(model, seed))
        graphs.append(counters["stats"]["unique_graphs"])
    assert not counters["graph_break"]
    assert set(graphs) == {graphs[0]}  # All were made in the first step: one per kind of block, and one for the loss.
    assert 2 <= graphs[0] <= 3


@pytest.mark.parametrize("name", long_except(["gpt2", "bert", "t5"], "gpt2"))
def test_full_rows_draw_the_eager_dropout_masks_also_when_recomputed(traced, name):
    model = model_of(name, dropout=0.2)
    for seed in range(3):
        assert_compiled_equals_eager(model, batch_for(model, seed, is_full=True), recomputes=seed > 0)
    assert 2 <= counters["stats"]["unique_graphs"] <= 3


@pytest.mark.parametrize(("name", "dropout"), [("fast_gpt", 0), pytest.param("bert", 0.2, marks=takes_long)])
def test_the_built_kernels_equal_eager_ones(name, dropout):
    model = model_of(name, layers_num=1, dropout=dropout)
    for seed in range(4):
        assert_compiled_equals_eager(model, batch_for(model, seed, is_full=dropout > 0))
    assert counters["stats"]["unique_graphs"] == 2


def test_the_loss_is_one_graph_within_a_users_own(traced):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((40, 8), (11, 8), (11,))]
    targets, results = torch.randint(11, (40,)), []
    for function in (linear_cross_entropy, torch.compile(linear_cross_entropy, fullgraph=True)):
        term = function(*inputs, targets, 0.1, 3, 5.0)
        results.append([term, torch.autograd.grad(term.total, inputs)])
    torch.testing.assert_close(*results)
    logits = torch.randn(40, 11)
    torch.testing.assert_close(
        torch.compile(cross_entropy, fullgraph=True)(logits, targets), cross_entropy(logits, targets)
    )


@pytest.fixture
def flash_on_a_cpu(monkeypatch):
    """FlashAttention's two operators, one sequence at a time, so that the GPU's path through a block runs here."""

    def attend(query, key, value, query_offsets, key_offsets, longest_query, longest_key, is_causal, scale):
        assert (query_offsets[-1], key_offsets[-1]) == (len(query), len(key))
        assert query_offsets.diff().max() <= longest_query and key_offsets.diff().max() <= longest_key
        lengths = [offsets.diff().tolist() for offsets in (query_offsets, key_offsets, key_offsets)]
        sequences = zip(*(one.transpose(0, 1).split(own, 1) for one, own in zip((query, key, value), lengths)))  # noqa: B905
        options = {"is_causal": is_causal, "scale": scale, "enable_gqa": True}
        return torch.cat([F.scaled_dot_product_attention(*one, **options).transpose(0, 1) for one in sequences])

    def forward(query, key, value, *more, scale, **_):
        state = torch.zeros(2, dtype=torch.uint64)
        context = attend(query, key, value, *more[:4], more[5], scale)
        return context, query.new_zeros(query.shape[1], len(query)), state, state[0].clone(), query.new_empty(0)

    def backward(grad, query, key, value, _context, _sums, *more, scale, **_):
        def of(*inputs):
            return attend(*inputs, *more[:4], more[5], scale)

        return tuple(one.contiguous() for one in torch.func.vjp(of, query, key, value)[1](grad))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield lambda: monkeypatch.setattr("tencentpretrain.layers.stack.can_attend_flat", lambda *_: True)


@pytest.mark.parametrize("name", long_except(["llama2", "bert", "t5", "post_norm_decoder"], "llama2"))
def test_the_gpus_attention_paths_compile_once_and_equal_the_rectangles(traced, flash_on_a_cpu, name):
    model = model_of(name)
    batches = [batch_for(model, seed, is_full=seed > 3) for seed in range(6)]
    plain = [step(model, batch, Tuning()) for batch in batches]
    flash_on_a_cpu()
    for tuning in (Tuning(), Tuning(compiles=True, cudnn_attention=True)):
        torch.testing.assert_close([step(model, batch, tuning) for batch in batches], plain, atol=1e-4, rtol=0)
    assert 3 <= counters["stats"]["unique_graphs"] <= 5  # Each kind of block for ragged and for full rows.


def test_muons_iteration_is_one_graph_for_all_shapes(traced):
    for shape in [(4, 8, 8), (2, 24, 8), (3, 8, 24)]:
        matrices = torch.randn(shape)
        torch.testing.assert_close(orthogonalize(matrices, compiles=True), orthogonalize(matrices))
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("name", MODELS)
def test_bf16_in_its_fixed_sizes_is_near_fp32(name):
    model = model_of(name, init_method_std=0.1, hidden_act="gelu")  # At ReLU's kink, rounding flips a gradient.
    for seed in range(3):
        batch = batch_for(model, seed)
        loss, _, plain = step(model, batch, Tuning())
        narrow_loss, _, narrow = step(model, batch, Tuning(bf16_residuals=True), torch.bfloat16)
        narrow, plain = (torch.cat([one.flatten() for one in own.values()]) for own in (narrow, plain))
        assert narrow_loss.item() == pytest.approx(loss.item(), abs=5e-3)
        assert (narrow - plain).norm() < 0.05 * plain.norm()


@pytest.mark.parametrize("name", MODELS)
def test_the_fixed_sizes_of_16_bits_are_exact(name, monkeypatch):
    model = model_of(name)
    batches = [batch_for(model, seed) for seed in range(6)]
    plain = [step(model, batch, Tuning()) for batch in batches]
    for module in ("stack", "cross_entropy"):
        monkeypatch.setattr(f"tencentpretrain.layers.{module}.builds_kernels", lambda *_: True)
    torch.testing.assert_close([step(model, batch, Tuning()) for batch in batches], plain, atol=1e-4, rtol=0)


def test_compiling_is_announced_and_left_out_of_the_rate(space, traced):
    space.dataset("lm")
    space.config("fast/gpt_tiny")
    started = time.perf_counter()
    log = space.run(f"{TRAIN} --output_model_path out --compile").log
    elapsed, compiling = time.perf_counter() - started, sum(map(float, re.findall(r"Compiled in ([\d.]+) s", log)))
    assert "Compiling during the first step" in log
    assert compiling > 0
    assert 0 < space.metrics("out")[-1]["seconds"] < elapsed - compiling + 0.2  # The log rounds.


@takes_long
def test_a_compiled_run_resumes_exactly(space, traced):
    space.dataset("bert")
    space.config()
    space.run(f"{TRAIN} --output_model_path whole --compile")
    space.run(f"{TRAIN} --output_model_path parts --compile --stop_at_step 3")
    torch.compiler.reset()
    assert "Compiled in" in space.run("pretrain --output_model_path parts --resume").log
    space.assert_same_weights("whole-8", "parts-8")


@takes_long
def test_without_a_cpp_compiler_it_says_so_and_trains_eagerly(space):
    space.dataset("lm")
    space.config("fast/gpt_tiny")
    space.run(f"{TRAIN} --output_model_path eager")
    process = space.start(f"{TRAIN} --output_model_path out --compile", env={"CXX": "no-such-compiler"})
    log = process.communicate(timeout=120)[0]
    assert process.returncode == 0, log
    assert re.search(r"WARNING.*--compile needs a C\+\+ compiler.*training eagerly", log)
    space.assert_same_weights("out-8", "eager-8")


@takes_long
def test_two_compiled_ranks_that_accumulate_and_recompute_equal_one_eager_process(space):
    space.dataset("lm")
    space.config("llama2/tiny")
    space.run(f"{TRAIN} --output_model_path alone --batch_size 16 --total_steps 4 --report_steps 1")
    flags = "--batch_size 4 --accumulation_steps 2 --checkpoint_activations --compile"
    space.write("lines.json", json.dumps({"run": f"{TRAIN} --output_model_path ranks {flags}"}))
    process = space.start("-m tests.rank_driver lines.json", torchrun(2))
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output[-6000:]
    result = Result(**json.loads((space.folder / "results0.json").read_text())["run"])
    assert "Compiled in" in result.log, result.log
    space.assert_same_weights("ranks-8", "alone-4", atol=1e-5)
    losses = ([row["loss"] for row in untimed(space.metrics(name))] for name in ("ranks", "alone"))
    assert next(losses) == pytest.approx(next(losses), abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--fast_paths bf16_residuals --precision fp32", "bf16_residuals is needless: the precision is fp32"),
        ("--fast_paths cudnn_attention --precision bf16", "cudnn_attention is needless: it serves a GPU"),
        ("--fast_paths fp32_accumulation --precision bf16", "fp32_accumulation is needless: it serves a GPU"),
    ],
)
def test_a_fast_path_that_cannot_serve_says_so(space, flags, reason):
    space.dataset("lm")
    space.config("gpt2", layers_num=1)
    assert reason in space.run(f"{TRAIN} --output_model_path out --dry_run {flags}").log
    assert "none must stand alone" in space.error(f"{TRAIN} --output_model_path out {flags} --fast_paths none auto")


def test_bf16_learns_and_resumes_exactly_with_either_residual_stream(space):
    space.dataset("lm")
    space.config("fast/gpt_tiny", dropout=0.1)
    losses = {}
    for name in ("auto", "none"):
        train = f"{TRAIN} --precision bf16 --fast_paths {name}"
        space.run(f"{train} --output_model_path {name}")
        space.run(f"{train} --output_model_path parts --overwrite --stop_at_step 3")
        space.run("pretrain --output_model_path parts --resume")
        space.assert_same_weights(f"{name}-8", "parts-8")
        losses[name] = [row["loss"] for row in space.metrics(name)]
    assert losses["auto"][-1] < losses["auto"][0]
    assert losses["auto"] != losses["none"]
    assert losses["auto"] == pytest.approx(losses["none"], abs=0.01)
