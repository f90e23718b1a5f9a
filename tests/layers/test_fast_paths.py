"""Each fast path against the plain formula."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tencentpretrain.batch import Batch, Layout, Stream
from tencentpretrain.config import OptimConfig, read_model_config
from tencentpretrain.data.order import Order, permute
from tencentpretrain.layers import attention_plan, cross_entropy, dropout
from tencentpretrain.layers.attention import Attention
from tencentpretrain.layers.linear import Linear
from tencentpretrain.layers.norms import LayerNorm, str2norm
from tencentpretrain.layers.rectangles import EMPTY, pack
from tencentpretrain.layers.sizing import fixed_size
from tencentpretrain.model_builder import build_model
from tencentpretrain.optim import build_optimizer

SMALL = {"emb_size": 16, "hidden_size": 16, "feedforward_size": 24, "vocab_size": 30}
lengths_of_a_batch = st.lists(st.integers(1, 20), min_size=1, max_size=7)


def random_stream(lengths):
    layout = Layout.of(lengths)
    segments = 1 + (layout.positions > torch.tensor(np.repeat(lengths, lengths)) // 2)
    return Stream(torch.randint(30, (layout.tokens,)), segments, layout)


def assert_same_with_gradients(fast, plain, inputs, atol=2e-5):
    torch.testing.assert_close(fast, plain, atol=atol, rtol=1e-4)
    direction = torch.randn_like(plain)
    gradients = (torch.autograd.grad(output, inputs, direction) for output in (fast, plain))
    torch.testing.assert_close(*gradients, atol=atol, rtol=1e-4)


@pytest.mark.parametrize("eps", [1e-12, 1e-6, 0.05])
@pytest.mark.parametrize("scale", [0.03, 1, 50])
def test_layer_norm(eps, scale):
    torch.manual_seed(0)
    norm, x = LayerNorm(24, eps), torch.randn(9, 24, requires_grad=True)
    torch.nn.init.normal_(norm.gamma)
    scaled = x * scale
    plain = norm.gamma * (scaled - scaled.mean(-1, keepdim=True)) / (scaled.std(-1, keepdim=True) + eps) + norm.beta
    atol = 2e-5 + min(eps, 1e-6) / scale  # The fused kernel has eps under the root; see LayerNorm.
    assert_same_with_gradients(norm(x * scale), plain, [x, norm.gamma, norm.beta], atol)


@given(st.integers(0, 300), st.booleans(), st.sampled_from([0.0, 0.1]), st.sampled_from([None, 3]))
def test_fused_cross_entropy(rows, has_bias, smoothing, free_id):
    torch.manual_seed(rows)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((rows, 8), (11, 8), (11,)))
    targets, bias = torch.randint(11, (rows,)), bias if has_bias else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(cross_entropy._CHUNK_LOGITS, "cpu", 1)  # Several chunks.
        term = cross_entropy.linear_cross_entropy(hidden, weight, bias, targets, smoothing, free_id)
    surprisal = -F.linear(hidden, weight, bias).log_softmax(1)
    losses = (1 - smoothing * 1.1) * surprisal.gather(1, targets[:, None])[:, 0] + smoothing / 10 * surprisal.sum(1)
    plain = (losses * (targets != (free_id or -1))).sum()
    assert_same_with_gradients(term.total, plain, [hidden, weight, *[bias] * has_bias], atol=2e-4)
    assert (term.count, term.correct) == (rows, (surprisal.argmin(1) == targets).sum())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(  # An offset, because GPT-2's logits are all negative.
    ("offset", "smoothing", "cap"), [(0, 0, None), (-100, 0, None), (0, 0.1, None), (-100, 0.1, None), (0, 0, 15)]
)
def test_fused_cross_entropy_in_16_bits(dtype, offset, smoothing, cap):
    """Small whole numbers make the logits exact, so that only what follows them is compared."""
    torch.manual_seed(0)
    hidden, weight = (torch.randint(-2, 3, shape).float().requires_grad_() for shape in ((300, 4), (70, 4)))
    bias, targets = torch.full((70,), float(offset), requires_grad=True), torch.randint(70, (300,))
    with torch.autocast("cpu", dtype):
        term = cross_entropy.linear_cross_entropy(hidden, weight, bias, targets, smoothing, cap=cap)
    logits = F.linear(hidden, weight, bias)
    logits = cap * (logits / cap).tanh() if cap else logits
    plain = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing * 70 / 69)
    assert term.total.item() == pytest.approx(plain.item(), rel=2e-3)
    assert term.correct == (logits.argmax(1) == targets).sum()
    for fast, exact in zip(
        *(torch.autograd.grad(one, [hidden, weight, bias]) for one in (term.total, plain)), strict=True
    ):
        assert (fast - exact).norm() < 0.01 * exact.norm()


def test_a_confident_loss_keeps_its_digits_in_bf16():
    hidden, weight = torch.ones(1, 1, requires_grad=True), torch.tensor([[9.0], [0.0]], requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        term = cross_entropy.linear_cross_entropy(hidden, weight, None, torch.tensor([0]))
    lacking = 1 / (1 + math.exp(9))
    assert term.total.item() == pytest.approx(lacking, rel=0.01)
    assert torch.autograd.grad(term.total, weight)[0].flatten().tolist() == pytest.approx([-lacking, lacking], rel=0.01)


@pytest.mark.parametrize("name", ["normal", "standard", "standard_no_bias", "rms"])
def test_a_norm_in_bf16_sums_its_gradients_in_fp32(name):
    torch.manual_seed(0)
    norm, x = str2norm[name](32, 1e-6), torch.randn(8192, 32).bfloat16().requires_grad_()
    direction = (1 + x.detach() + torch.randn(8192, 32)).bfloat16()
    narrow, wide = (
        torch.autograd.grad(norm(x.to(dtype)), [x, *norm.parameters()], direction.to(dtype))
        for dtype in (torch.bfloat16, torch.float32)
    )
    for fast, exact in zip(narrow, wide, strict=True):
        assert (fast - exact).norm() < 0.01 * exact.norm()


@given(st.integers(0, 10**7))
def test_fixed_sizes_waste_little(count):
    size = fixed_size(count)
    assert max(2, count) <= size <= max(count + 16, count * 17 / 16)
    assert fixed_size(size) == size


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 30)), min_size=1, max_size=12))
def test_packing_places_each_row_once_and_beside_its_keys(lengths):
    layouts = [Layout.of(own) for own in zip(*lengths, strict=True)]
    lines = []
    for grid, layout in zip(pack(*layouts, 20, 30), layouts, strict=True):
        assert sorted(grid[grid != EMPTY]) == list(range(layout.tokens))
        places = np.array([np.argwhere(grid == row)[0] for row in range(layout.tokens)])
        starts = places[layout.offsets[:-1]]
        assert (places == np.repeat(starts, layout.lengths, 0) + np.outer(layout.positions, [0, 1])).all()
        lines.append(starts[:, 0].tolist())
    assert lines[0] == lines[1]


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout(rate):
    torch.manual_seed(0)
    x, residual = (torch.randn(501, 333, requires_grad=True) for _ in range(2))
    fast = dropout.Dropout(rate)(x, residual)
    kept = torch.autograd.grad(fast.sum(), x, retain_graph=True)[0] != 0
    assert_same_with_gradients(fast, residual + x * kept / (1 - rate), [x, residual], atol=1e-4)
    assert kept.float().mean() == pytest.approx(1 - rate, abs=0.005)
    assert (kept[:, 1:] & kept[:, :-1]).float().mean() == pytest.approx((1 - rate) ** 2, abs=0.005)
    assert not torch.equal(fast, dropout.Dropout(rate)(x, residual))


@given(
    lengths_of_a_batch,
    st.sampled_from(["fully_visible", "causal", "causal_with_prefix"]),
    st.sampled_from([0, 50, 10**9]),
    st.sampled_from([0.0, 1e-9]),  # The second drops nothing, but takes the path that dropout takes.
    st.sampled_from([1, 4]),
)
def test_grouped_attention_equals_one_sequence_at_a_time(lengths, mask, group_cost, rate, kv_heads):
    torch.manual_seed(sum(lengths))
    config = read_model_config("bert/tiny", **SMALL, heads_num=4, local_kv_heads_num=kv_heads, dropout=rate)
    attention, stream = Attention(config), random_stream(lengths)
    x = torch.randn(sum(lengths), 16, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(attention_plan._GROUP_COST, "cpu", group_cost)
        fast, _ = attention(x, attention_plan.plan_attention(stream, stream, mask))
    outputs = []
    for rows, segments in zip(x.split(lengths), stream.segments.split(lengths), strict=True):
        query, key, value = (layer(rows).unflatten(1, (-1, 4)).transpose(0, 1) for layer in attention.linear_layers)
        earlier = torch.ones(len(rows), len(rows)).tril().bool()
        visible = {"fully_visible": earlier | True, "causal": earlier}.get(mask, earlier | (segments == 1))
        weights = (query @ key.mT / math.sqrt(4) - 10000 * ~visible).softmax(-1)
        outputs.append(attention.final_linear((weights @ value).transpose(0, 1).flatten(1)))
    assert_same_with_gradients(fast, torch.cat(outputs), [x, *attention.parameters()])


@pytest.mark.parametrize("name", ["bert", "llama2", "bloom", "t5", "pegasus", "rnn", "cnn"])
def test_chosen_rows_and_single_sequences_equal_the_whole_batch(name):
    torch.manual_seed(0)
    model = build_model(read_model_config(f"{name}/tiny", **SMALL), initialize=False).eval()
    names = ["src", "tgt"] if model.decoder else ["src"]
    streams = dict(zip(names, map(random_stream, ([9, 1, 14, 3], [2, 8, 1, 5])), strict=False))
    whole = model.states(Batch(streams, {}), names[-1])
    rows = torch.tensor([11, 0, 9, 9])
    torch.testing.assert_close(model.states(Batch(streams, {}), names[-1], rows), whole[rows])

    def alone(stream, index):
        start, stop = stream.layout.offsets[index : index + 2]
        return Stream(stream.ids[start:stop], stream.segments[start:stop], Layout.of([stop - start]))

    batches = [Batch({key: alone(stream, index) for key, stream in streams.items()}, {}) for index in range(4)]
    torch.testing.assert_close(
        torch.cat([model.states(batch, names[-1]) for batch in batches]), whole, atol=1e-4, rtol=0
    )


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_the_product_for_few_rows(rows, width, threads, has_bias):
    layer, x = Linear(5, width, has_bias), torch.randn(rows, 5)
    with torch.inference_mode(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        torch.testing.assert_close(layer(x), F.linear(x, layer.weight, layer.bias))


def test_fused_adamw():
    torch.manual_seed(0)
    layer = torch.nn.Linear(7, 5, bias=False)
    optimizer = build_optimizer(layer, OptimConfig(learning_rate=0.1, weight_decay=0.3))
    plain, mean, square = layer.weight.detach().clone(), 0, 0
    for _ in range(20):
        layer.weight.grad = gradient = torch.randn(5, 7) * 1e-5
        optimizer.step()
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        plain = (plain - 0.1 * mean / (square.sqrt() + 1e-6)) * (1 - 0.1 * 0.3)
    torch.testing.assert_close(layer.weight.data, plain)


@given(st.integers(1, 3000), st.integers(0, 2**63 - 1))
def test_the_order_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, (seed, 0)).tolist()) == list(range(size))


@given(st.integers(1, 50), st.integers(1, 20), st.booleans())
def test_each_epoch_sees_each_example_once(size, batch, whole_epochs):
    order = Order(size, batch, 7, whole_epochs)
    draws = [draw for update in range(2 * order.updates_per_epoch) for draw in order.draws(update)]
    assert sorted(draws[: 2 * size]) == [(epoch, example) for epoch in (0, 1) for example in range(size)]


def test_f12_a_sorted_corpus_is_shuffled_anew_in_every_epoch():
    first, second = ([draw.example for draw in Order(1000, 1000, 7).draws(epoch)] for epoch in (0, 1))
    assert abs(np.corrcoef([first, second, range(1000)])[np.triu_indices(3, 1)]).max() < 0.1
