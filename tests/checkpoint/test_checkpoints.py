"""Loading is strict, runs no code, and understands the original's files."""

import json
import math
import re

import pytest
import torch

from tencentpretrain.batch import Batch, Layout, Stream
from tencentpretrain.checkpoint import load_weights, read_checkpoint, save_checkpoint
from tencentpretrain.config import read_model_config
from tencentpretrain.layers.pooling import pool
from tencentpretrain.model_builder import build_model
from tests.support import table
from tests.workflows.test_preprocess import Trap

LOAD = "pretrain --config_path config.json --output_model_path out --total_steps 1 --learning_rate 0"
LOAD += " --pretrained_model_path"


@pytest.fixture
def base(space):
    space.dataset("bert")
    space.config()
    # The first update's rate is 0, so with the default seed a run from scratch would have these weights too.
    space.run("pretrain --config_path config.json --output_model_path base --total_steps 1 --seed 1")
    return space.weights("base-1")


def small_model(name, **changes):
    torch.manual_seed(0)
    return build_model(read_model_config(name, vocab_size=30, **changes)).eval()


def states(model, ids, segments=None):
    stream = Stream(torch.tensor(ids), torch.tensor(segments or [1] * len(ids)), Layout.of([len(ids)]))
    return model.states(Batch({"src": stream}, {}), "src")


def test_a_sharded_checkpoint(space, base):
    shard_of = {name: f"tencentpretrain_model-{number % 3}.bin" for number, name in enumerate(base)}
    space.write("shards/tencentpretrain_model.bin.index.json", json.dumps({"weight_map": shard_of, "metadata": {}}))
    for shard in set(shard_of.values()):
        torch.save({name: base[name] for name in base if shard_of[name] == shard}, f"shards/{shard}")
    space.run(f"{LOAD} shards")
    space.assert_same_weights("base-1", "out-1")


def test_the_older_names_of_uer_in_torchs_older_format(space, base):
    def old(name):
        for new, uer in {"word": "word", "pos": "position", "seg": "segment"}.items():
            name = name.replace(f"{new}.embedding.", f"{uer}_embedding.")
        name = name.replace("target.mlm.layer_norm", "target.layer_norm")
        return name.replace("target.mlm.", "target.mlm_").replace("target.sp.", "target.nsp_")

    torch.save({old(name): weight for name, weight in base.items()}, "uer.bin", _use_new_zipfile_serialization=False)
    space.run(f"{LOAD} uer.bin")
    space.assert_same_weights("base-1", "out-1")


@pytest.mark.usefixtures("base")
@pytest.mark.parametrize(
    ("layers", "cause"), [(3, "lacks weights .*transformer.2"), (1, "has weights .*transformer.1")]
)
def test_f2_other_layers_need_allow_partial_load(space, layers, cause):
    assert re.search(cause, space.error(f"{LOAD} base-1 --layers_num {layers}"))
    assert re.search(cause, space.run(f"{LOAD} base-1 --layers_num {layers} --allow_partial_load").log)


def test_damaged_foreign_and_newer_files_are_refused(space, base):
    space.write("cut.bin", (space.folder / "base-1").read_bytes()[:5000])
    torch.save({"weight": Trap()}, "code.bin")
    torch.save({"fc.weight": torch.ones(2)}, "foreign.bin")
    torch.save({"model": base, "step": 3}, "wrapped.bin")
    base._metadata["tencentpretrain"]["version"] = 99
    torch.save(base, "newer.bin")
    causes = {"cut": "truncated", "code": "no code", "foreign": "none of", "wrapped": "not a checkpoint", "newer": "99"}
    for name, cause in causes.items():
        assert re.search(f"{name}.bin: .*{cause}", space.error(f"{LOAD} {name}.bin"))
    assert not (space.folder / "sprung").exists()
    space.write("base.state/state.pt", b"cut")
    assert "state.pt" in space.error("pretrain --output_model_path base --resume")


@pytest.mark.usefixtures("base")
def test_another_vocabulary_or_no_head_is_refused(space):
    space.write("test.tsv", table())
    assert "no classifier head" in space.error(
        "infer classifier --load_model_path base-1 --test_path test.tsv --prediction_path p"
    )
    space.write("other.txt", (space.folder / "vocab.txt").read_text().replace("red", "rot"))
    space.run("preprocess --corpus_path corpus.txt --vocab_path other.txt")
    assert re.search("dataset.pt and base-1 differ: .*'rot' against 'red'", space.error(f"{LOAD} base-1"))


def test_f10_lora_trains_only_adapters_and_works_with_grouped_queries(space):
    space.dataset("lm")
    space.config("llama2/tiny")
    train = "pretrain --learning_rate 1e-2 --batch_size 8 --split 9,1 --total_steps 20"
    space.run(f"{train} --config_path config.json --output_model_path base --total_steps 2 --learning_rate 1e-3")
    space.run(f"{train} --pretrained_model_path base-2 --use_lora --lora_r 4 --lora_alpha 64 --output_model_path tuned")
    before, after = (row["loss"] for row in space.metrics("tuned", "valid"))
    assert before == pytest.approx(space.metrics("base", "valid")[-1]["loss"], abs=1e-6)
    assert after < before - 0.01
    assert all(re.search(r"linear_layers\.[02]\.lora_[AB]$", name) for name in space.weights("tuned-20"))
    space.run(f"{train} --pretrained_model_path base-2 --lora_pretrained_model_path tuned-20 --output_model_path more")
    assert space.metrics("more", "valid")[0]["loss"] == pytest.approx(after, abs=1e-6)
    merged = "--pretrained_model_path base-2 --lora_pretrained_model_path tuned-20"
    space.run(f"{train} {merged} --no_use_lora --output_model_path merged --learning_rate 0")
    assert space.metrics("merged", "valid")[0]["loss"] == pytest.approx(after, abs=1e-5)
    tune = f"finetune classifier --train_path {space.write('t.tsv', table())} --dev_path t.tsv --pooling last"
    space.run(f"{tune} {merged} --learning_rate 0 --output_model_path classifier")
    adapted = "encoder.transformer.0.self_attn.linear_layers.0.weight"
    assert torch.equal(space.weights("classifier")[adapted], space.weights("merged-20")[adapted])
    assert "without its base" in space.error(f"{train} --pretrained_model_path tuned-20 --output_model_path x")
    alone = "--config_path config.json --lora_pretrained_model_path tuned-20"
    assert "without its base" in space.error(f"{train} {alone} --output_model_path x")
    adapted = small_model("llama2/tiny", use_lora=True)
    assert {bool(weight.any()) for name, weight in adapted.named_parameters() if "lora_B" in name} == {False}


def test_f4_the_live_relative_bias_is_loaded_and_saved_under_every_name(space):
    save_checkpoint("t5.bin", small_model("t5/tiny"), {})
    weights = space.weights("t5.bin")
    outer, *inner = [name for name in weights if "relative_pos_emb" in name]
    assert len(inner) == 2
    live = weights[outer] + 1
    converted = {name: weight for name, weight in weights.items() if name not in inner} | {outer: live}
    trained = {name: weight for name, weight in weights.items() if name != outer} | dict.fromkeys(inner, live)
    for stored in (converted, trained | {outer: live * 0}):
        torch.save(stored, "theirs.bin")
        load_weights(model := small_model("t5/tiny"), read_checkpoint("theirs.bin"))
        save_checkpoint("ours.bin", model, {})
        assert all(torch.equal(space.weights("ours.bin")[name], live) for name in (outer, *inner))


def test_f9_three_tables_are_one_unless_the_file_says_otherwise(space):
    space.dataset("bart")
    space.config("bart/tiny")
    train = "pretrain --config_path config.json --learning_rate 1e-3 --total_steps 6 --batch_size 4"
    names = ["embedding.word.embedding.weight", "tgt_embedding.word.embedding.weight", "target.lm.output_layer.weight"]
    space.run(f"{train} --output_model_path new")
    weights = dict(space.weights("new-6"))
    assert len({weights[name].data_ptr() for name in names}) == 1
    torch.save(weights | {names[2]: weights[names[2]] * 2}, "theirs.bin")
    space.run(f"{train} --pretrained_model_path theirs.bin --output_model_path whole")
    space.run(f"{train} --pretrained_model_path theirs.bin --output_model_path parts --stop_at_step 3")
    space.run(f"{train} --output_model_path parts --resume")
    space.assert_same_weights("whole-6", "parts-6")
    assert len({space.weights("whole-6")[name].std().item() for name in names}) == 2


def test_f3_sinusoids_count_positions_and_have_no_longest_length():
    model = small_model("transformer/tiny", max_seq_length=4)
    assert torch.equal(states(model, [0, *range(9)], [1] * 2 + [2] * 8), states(model, [0, *range(9)]))
    stream = Stream(torch.zeros(10, dtype=torch.long), torch.ones(10, dtype=torch.long), Layout.of([10]))
    assert model.embedding.sinusoidalpos(stream)[9, 0].item() == pytest.approx(math.sin(11))


def test_f5_rotary_combines_with_relative_positions_and_any_head_size():
    model = small_model("llama/tiny", relative_position_embedding=True, attention_head_size=10)
    states(model, [5, 6, 7])[-1, 0].backward()
    assert model.encoder.relative_pos_emb.relative_attention_bias.weight.grad.any()


def test_f6_alibi_tells_positions_apart_unless_turned_off():
    for alibi in (True, False):
        model = small_model("bloom/tiny", layers_num=1, alibi_position_embedding=alibi)
        assert torch.allclose(states(model, [5, 6, 7, 8])[-1], states(model, [7, 6, 5, 8])[-1], atol=1e-5) != alibi


def test_f8_max_pooling_of_a_pair_is_the_plain_maximum():
    stream = Stream(torch.zeros(5), torch.tensor([1, 2, 2, 1, 2]), Layout.of([3, 2]))
    assert pool(torch.tensor([[1.0], [3], [2], [-5], [-4]]), stream, "max").tolist() == [[3], [-4]]


def test_f21_adafactor_trains_convolutions(space):
    space.dataset("lm")
    flags = "--optimizer adafactor --learning_rate 1e-2 --total_steps 20 --split 9,1"
    space.run(f"pretrain --config_path {space.config('cnn/tiny')} --output_model_path out {flags}")
    first, last = space.metrics("out", "valid")
    assert last["loss"] < first["loss"] - 0.1


def test_f24_norm_weights_and_the_temperature_keep_their_start():
    norms = [weight for name, weight in small_model("t5/tiny").named_parameters() if "norm" in name]
    assert torch.cat(norms).unique().tolist() == [1]
    assert small_model("sbert/tiny", target="clr").target.clr.logit_scale.item() == pytest.approx(math.log(1 / 0.07))


@pytest.mark.usefixtures("base")
def test_lora_cannot_train_a_new_head(space):
    space.dataset("cls")
    assert "untrained" in space.error(f"{LOAD} base-1 --use_lora --target cls")
