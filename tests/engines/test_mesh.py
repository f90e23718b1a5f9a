"""FSDP, tensor and pipeline parallelism, alone and in pairs, give the run of one process. Real processes over gloo."""

import json
import re

import pytest
import torch

from tencentpretrain.objectives import str2objective
from tests.engines.cases import MODELS, OTHER_MODELS, TUNE, assert_same_run, gradients, prepare_models, pretrain
from tests.rank_objectives import OBJECTIVES
from tests.support import RUNS_LONG_TESTS, VOCABULARY, Workspace, table, takes_long

pytestmark = [pytest.mark.xdist_group("mesh"), takes_long]

TENSOR, PIPELINE = "--tensor_model_parallel_size 2", "--pipeline_model_parallel_size 2"
# The flags of each layout, its ranks, and how many of them see different batches.
LAYOUTS = {
    "fsdp": ("--fsdp", 2, 2),
    "tensor": (TENSOR, 2, 1),
    "pipeline": (PIPELINE, 2, 1),
    "interleaved": (f"{PIPELINE} --virtual_pipeline_model_parallel_size 2", 2, 1),
    "fsdp_tensor": (f"--fsdp {TENSOR}", 4, 2),
    "fsdp_pipeline": (f"--fsdp {PIPELINE}", 4, 2),
    "tensor_pipeline": (f"{TENSOR} {PIPELINE}", 4, 1),
    "hybrid": ("--fsdp_shard_size 2", 4, 4),
    "replicated_tensor": (TENSOR, 4, 2),
}
SINGLES, PAIRS = ["fsdp", "tensor", "pipeline"], ["fsdp_tensor", "fsdp_pipeline", "tensor_pipeline"]
RICH = "--tie_weights --qk_norm --qk_norm_gain --logit_softcap 5 --label_smoothing 0.1 --has_lmtarget_bias"
# The objective of each case, its flags, and the layouts that run it.
CASES = {
    "lm": ("lm", "--layers_num 5", list(LAYOUTS)),
    "bert": ("bert", "--tie_weights --max_grad_norm 0.1", [*SINGLES, *PAIRS]),
    "rich": ("lm", f"{RICH} --layers_num 4 --checkpoint_activations", [*SINGLES, "interleaved", "fsdp_tensor"]),
    "biased": ("lm", "--alibi_position_embedding --relative_position_embedding", SINGLES),
    "adafactor": ("lm", "--optimizer adafactor", ["fsdp_tensor"]),
    "vit": ("vit", "", SINGLES),
    "leader_only": ("leader_only", "", SINGLES),
    **{name: (name, "", ["fsdp", "tensor"]) for name in ("t5", "pairs", "albert")},
    "ict": ("ict", "", ["fsdp", "tensor", "fsdp_tensor"]),
    **{name: (name, "", ["fsdp"]) for name in ("clip", "llm_pretrain", "llm_sft", "vilt")},
    "lora": ("lm", "--layers_num 5 --use_lora --pretrained_model_path lm-10", ["fsdp", "pipeline"]),
}
MARKS = {layout: [takes_long] if ranks > 2 else [] for layout, (_, ranks, _) in LAYOUTS.items()}
EXACT = [pytest.param(case, layout, marks=MARKS[layout]) for case, (*_, layouts) in CASES.items() for layout in layouts]
NARROW = "--precision bf16 --dropout 0.1"


def line(objective, flags, layout=None):
    """Five updates of 8 examples, each in two steps."""
    own, _, data_ranks = LAYOUTS.get(layout, ("", 1, 1))
    steps = "--accumulation_steps 2 --total_steps 10 --report_steps 2 --save_checkpoint_steps 1000"
    if objective in ("pairs", "ict", "clip"):  # Accumulation would change their negatives.
        return pretrain(objective, 8 // data_ranks, f"{flags} {own}")
    return pretrain(objective, 4 // data_ranks, f"{steps} {flags} {own}")


def last_step(case):
    return "-5" if CASES[case][0] in ("pairs", "ict", "clip") else "-10"


def lines_of(layout):
    lines = {}
    for case, (objective, flags, layouts) in CASES.items():
        if layout is None or layout in layouts:
            lines[case] = line(objective, flags, layout)
            if case != "adafactor":
                lines[f"{case}_gradient"] = f"{lines[case]} --stop_at_step 1"
    if layout in (None, *SINGLES, *PAIRS):
        lines["muon"] = line("lm", "--optimizer muon", layout)
    if layout in (None, "fsdp", "tensor"):
        own, _, data_ranks = LAYOUTS.get(layout, ("", 1, 1))
        lines["tuned"] = f"{TUNE} --batch_size {8 // data_ranks} --pretrained_model_path bert-10 {own}"
    if layout in (None, "fsdp_tensor"):
        lines["half"] = line("bert", f"{CASES['bert'][1]} --stop_at_step 4", layout)
    if layout in ("pipeline", "tensor") and RUNS_LONG_TESTS:
        lines["moved"] = line("bert", "--resume_from_checkpoint half_fsdp_tensor.state", layout)
    if layout == "fsdp":
        lines["grown"] = line("bert", "--resume_from_checkpoint half.state", layout)
    if layout in SINGLES:
        lines["bf16"] = line("bert", NARROW, layout)
        lines["bf16_half"] = line("bert", f"{NARROW} --stop_at_step 4", layout)
        lines["bf16_rest"] = line("bert", f"{NARROW} --resume_from_checkpoint bf16_half_{layout}.state", layout)
        lines["diverged"] = line("bert", "--learning_rate 1e12", layout)
    if layout in SINGLES and RUNS_LONG_TESTS:
        lines["compiled"] = line("lm", "--layers_num 5 --compile", layout)
    if layout == "pipeline":
        lines["unfilled"] = pretrain("lm", 8, f"--layers_num 5 {PIPELINE}")
    named = {f"{name}_{layout}" if layout else name: own for name, own in lines.items()}
    return {name: f"{own} --output_model_path {name}" for name, own in named.items()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("mesh"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(space.folder)
        for name, objective in OBJECTIVES.items():
            patch.setitem(str2objective, name, objective)
        patch.setattr("tests.support.VOCABULARY", [*VOCABULARY, "odd"])  # So that no ranks divide it.
        prepare_models(space, MODELS | OTHER_MODELS)
        space.dataset("vit", name="vit.pt")
        space.config_for("vit", name="vit.json", dropout=0)
        space.write("train.tsv", table(35))
        space.write("dev.tsv", table(11, seed=1))
        for own in lines_of(None).values():
            space.run(own)
    space.results = {}
    for ranks in (4, 2) if RUNS_LONG_TESTS else (2,):
        layouts = [layout for layout, (_, own, _) in LAYOUTS.items() if own == ranks]
        lines = {name: own for layout in layouts for name, own in lines_of(layout).items()}
        space.results |= space.run_on_ranks(lines, ranks)
    return space


@pytest.mark.parametrize(("case", "layout"), EXACT)
def test_a_split_model_equals_one_process(runs, case, layout):
    assert_same_run(runs, f"{case}_{layout}", case, last_step(case))
    runs.assert_same_weights(f"{case}_{layout}-best", f"{case}-best", atol=1e-5)
    if case != "adafactor":
        expected = gradients(runs, f"{case}_gradient")
        torch.testing.assert_close(gradients(runs, f"{case}_gradient_{layout}"), expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("layout", [pytest.param(layout, marks=MARKS[layout]) for layout in (*SINGLES, *PAIRS)])
def test_muon(runs, layout):
    losses = [[row["loss"] for row in runs.metrics(name)] for name in (f"muon_{layout}", "muon")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    runs.assert_same_weights(f"muon_{layout}-10", "muon-10", atol=1e-4)


@takes_long
@pytest.mark.parametrize("layout", SINGLES)
def test_compiling_changes_nothing(runs, layout):
    assert_same_run(runs, f"compiled_{layout}", "lm", "-10")
    assert "Compiled in" in runs.results[f"compiled_{layout}"].log


@pytest.mark.parametrize("layout", ["fsdp", "tensor"])
def test_fine_tuning(runs, layout):
    assert_same_run(runs, f"tuned_{layout}", "tuned", suffix="")


@takes_long
def test_a_run_moves_between_layouts_and_engines(runs, monkeypatch):
    for name in ("moved_pipeline", "moved_tensor", "grown_fsdp"):
        assert_same_run(runs, name, "bert", "-10")
    monkeypatch.chdir(runs.folder)
    runs.run("pretrain --output_model_path alone --resume_from_checkpoint half_fsdp_tensor.state --batch_size 4")
    runs.assert_same_weights("alone-10", "bert-10", atol=1e-5)


@takes_long
def test_each_rank_writes_its_share_and_none_twice(runs):
    sizes = [
        [sum(piece.numel() for piece in torch.load(path).values()) for path in runs.folder.glob(f"{name}.state/opt*")]
        for name in ("half_fsdp_tensor", "half")
    ]
    assert len(sizes[0]) == 4
    assert sum(sizes[0]) == sizes[1][0]
    assert max(sizes[0]) < 0.35 * sizes[1][0]
    assert len(list(runs.folder.glob("half_fsdp_tensor.state/weights-*"))) == 4


@pytest.mark.parametrize("layout", SINGLES)
def test_bf16_with_dropout_learns_and_resumes_exactly(runs, layout):
    first, last = (row["loss"] for row in runs.metrics(f"bf16_{layout}", "valid"))
    assert last < first - 0.02
    runs.assert_same_weights(f"bf16_{layout}-10", f"bf16_rest_{layout}-10")


@pytest.mark.parametrize("layout", SINGLES)
def test_divergence_stops_every_rank(runs, layout):
    other = json.loads((runs.folder / "results1.json").read_text())[f"diverged_{layout}"]
    for log in (runs.results[f"diverged_{layout}"].log, other["log"]):
        assert re.search(r"error: step \d: .* finite", log)


def test_a_pipeline_with_too_few_batches_warns_and_stays_exact(runs):
    assert "--accumulation_steps fills only 1" in runs.results["unfilled_pipeline"].log
    runs.assert_same_weights("unfilled_pipeline-5", "lm-10", atol=1e-5)
