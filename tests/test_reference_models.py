"""Tiny models with the outputs, losses and gradients that the original computes, one folder each."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tencentpretrain.batch import Batch, Labels, Layout, Stream
from tencentpretrain.checkpoint import load_weights, read_checkpoint
from tencentpretrain.checkpoint.adapters import with_adapter
from tencentpretrain.config import read_model_config
from tencentpretrain.layers.pooling import pool, pooled_rows
from tencentpretrain.model_builder import build_model
from tests.support import COMPAT

CASES = Path(os.environ.get("GOLDEN_DIR", COMPAT / "golden"))
FOLDERS = sorted(path.parent for path in CASES.glob("*/case.safetensors"))
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason=f"no cases in {CASES}"))
STREAMS = {
    "src": ("src", "seg"),
    "tgt": ("tgt_in", "tgt_seg"),
    "src_0": ("src_0", "seg_0"),
    "src_1": ("src_1", "seg_1"),
}


def check(actual, expected, name):
    torch.testing.assert_close(actual, expected.to(actual.dtype), atol=5e-5, rtol=1e-4, msg=lambda text: name + text)


def load(folder, values, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(values))
    model = build_model(read_model_config(str(tmp_path / "config.json")), initialize=False).eval()
    checkpoint = read_checkpoint(folder / "model.bin")
    if (folder / "lora.bin").exists():
        checkpoint = with_adapter(checkpoint, read_checkpoint(folder / "lora.bin"), alpha=None)
    load_weights(model, checkpoint)
    return model


def unpadded_stream(source, seg, case):
    ids, media = torch.zeros_like(seg), source if source.is_floating_point() else case.get("src_image")
    if not source.is_floating_point():
        ids[:, : source.shape[1]] = source
    if "patch_mask" in case:
        ids.scatter_(1, case["patch_mask"], 1)
    layout = Layout((seg > 0).sum(1).numpy(), (seg > 0).nonzero()[:, 1], seg.shape[1])
    frames = torch.full((len(seg),), media.shape[1]) if media is not None and media.dim() == 3 else None
    return Stream(ids[seg > 0], seg[seg > 0], layout, media=media, frames=frames)


def unpadded_batch(case, model):
    """The batch, the segments of each stream, and which padded positions carry each token-level label."""
    case = case | ({"src": case["src_text"]} if "src_text" in case else {})
    segments = {name: case[seg] for name, (ids, seg) in STREAMS.items() if ids in case}
    streams = {name: unpadded_stream(case[STREAMS[name][0]], seg, case) for name, seg in segments.items()}
    output = Batch(streams, {}).output
    seg, first_rows = segments[output], torch.from_numpy(streams[output].layout.offsets[:-1])
    labels, selections = {}, {}
    for term in (term for target in model.targets.values() for term in target.terms):
        values = case.get(f"tgt_{term}", torch.arange(len(seg)))
        if values.dim() == 1:
            labels[term] = Labels(first_rows, values)
        else:
            selections[term] = chosen = values > 0 if term == "mlm" else seg > int(model.config.prefix_lm_loss)
            labels[term] = Labels(chosen[seg > 0].nonzero()[:, 0], values[chosen])
    return Batch(streams, labels), segments, selections


def check_states(model, batch, segments, case):
    for name, stream in batch.streams.items():
        real, suffix = segments[name] > 0, name[3:]
        if name == "tgt":
            embedded, keys = model.tgt_embedding(stream), ("tgt_embedding_output", "decoder_output")
        else:
            embedded = model.embedding(stream, *map(int, suffix[1:]))
            keys = f"embedding_output{suffix}", f"encoder_output{suffix}"
        check(embedded, case[keys[0]][real], keys[0])
        check(model.states(batch, name), case[keys[1]][real], keys[1])
    if "pooled" in case:
        stream, pooling = batch.streams["src"], model.config.pooling
        check(pool(model.states(batch, "src", pooled_rows(stream, pooling)), stream, pooling), case["pooled"], "pooled")


@pytest.mark.parametrize("folder", FOLDERS or [ABSENT], ids=lambda folder: folder and folder.name)
def test_golden(folder, tmp_path):
    values, case = json.loads((folder / "config.json").read_text()), load_file(folder / "case.safetensors")
    if folder.name.endswith("as_run"):  # The original ignores these keys; see docs/compatibility.md.
        values = {key: values[key] for key in values.keys() - {"alibi_position_embedding", "layer_number_scale"}}
    model = load(folder, values, tmp_path)
    batch, segments, selections = unpadded_batch(case, model)

    with torch.no_grad():
        check_states(model, batch, segments, case)
        logits = model(batch, predict=True)
        for term in (key.removeprefix("logits_") for key in case if key.startswith("logits_")):
            expected = case[f"logits_{term}"]
            check(logits[term], expected[selections[term]] if term in selections else expected, f"logits_{term}")

    terms = model(batch)
    losses = {name: term.total / term.count for name, term in terms.items()}
    for name, term in terms.items():
        check(losses[name], case[f"loss_{name}"].reshape(()), f"loss_{name}")
        assert term.correct == case[f"correct_{name}"]
        if name in selections:
            assert term.count == case.get(f"count_{name}", case.get("count_bilm"))
        else:
            assert term.count == len(segments[batch.output])
    check(sum(losses.values()), case["loss"].reshape(()), "loss")

    model.requires_grad_()
    sum(term.total / term.count for term in model(batch).values()).backward()
    gradients = {key.removeprefix("grad."): value for key, value in case.items() if key.startswith("grad.")}
    assert gradients
    for name, expected in gradients.items():
        check(model.get_parameter(name).grad, expected, f"gradient of {name}")
