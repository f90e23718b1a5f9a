"""Models that transformers runs, though they are not the usual class, config or set of files."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint.huggingface.test_huggingface import (
    EXPORT,
    IMPORT,
    assert_close,
    change_config,
    save_with_tokenizer,
)
from tests.huggingface_models import (
    load_whole,
    our_model,
    our_outputs,
    random_model,
    their_outputs,
    transformers,
    uneven_inputs,
)
from tests.support import VOCABULARY, table

GENERATE = "--load_model_path theirs --test_path lines.txt --prediction_path p --max_new_tokens 4 --seq_length 16"
FEATURES = "extract_features --test_path lines.txt --prediction_path vectors.pt --pooling mean --load_model_path"


def save_tokenizer(added=()):
    tokenizer = transformers.BertTokenizer(vocab={token: at for at, token in enumerate(VOCABULARY)})
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained("theirs")
    return tokenizer


def save_as(architecture, name):
    """Save the body of one of MODELS as another class."""
    random_model(name).save_pretrained("whole")
    theirs = getattr(transformers, architecture).from_pretrained("whole")
    theirs.save_pretrained("theirs")
    return theirs


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        *[("LlamaModel", "llama"), ("LlamaModel", "llama3"), ("Qwen2Model", "qwen2"), ("GPT2Model", "gpt2")],
        *[("BloomModel", "bloom"), ("T5EncoderModel", "t5"), ("T5EncoderModel", "t5_v1_1"), ("T5Model", "t5")],
        *[("BartModel", "bart"), ("PegasusModel", "pegasus"), ("RobertaModel", "roberta"), ("AlbertModel", "albert")],
        ("ModernBertModel", "modernbert"),
    ],
)
@torch.no_grad()
def test_a_headless_model_gives_their_states_and_so_does_its_export(space, architecture, name):
    theirs = save_as(architecture, name)
    tokenizer = save_tokenizer()
    if name == "qwen2":  # AutoTokenizer takes no other class for it.
        tokenizer = transformers.Qwen2Tokenizer(vocab={one: at for at, one in enumerate("Ġredcatblu")}, merges=[])
        tokenizer.save_pretrained("theirs")
    space.write("lines.txt", "red cat blue\n")

    def vector(model):
        encoder = model.encoder if model.config.is_encoder_decoder else model
        return encoder(torch.tensor([tokenizer("red cat blue").input_ids])).last_hidden_state.mean(1)

    space.run(f"{EXPORT} --input_model_path theirs")
    for folder in ("theirs", "exported"):
        space.run(f"{FEATURES} {folder}")
        assert_close(space.weights("vectors.pt"), vector(theirs))
    exported, report = type(theirs).from_pretrained("exported", output_loading_info=True)
    assert not report["missing_keys"]
    assert_close(vector(exported), vector(theirs))


@pytest.mark.parametrize(("architecture", "name"), [("LlamaModel", "llama"), ("T5EncoderModel", "t5")])
def test_a_headless_model_is_fine_tuned_but_does_not_generate(space, architecture, name):
    save_as(architecture, name)
    save_tokenizer()
    space.write("lines.txt", "red\n")
    for command in ("generate_lm", "generate_seq2seq"):
        assert "theirs" in space.error(f"{command} {GENERATE}")
    space.write("table.tsv", table(100))
    tables = "--train_path table.tsv --dev_path table.tsv --seq_length 32 --batch_size 8 --learning_rate 1e-3"
    space.run(f"finetune classifier --pretrained_model_path theirs {tables} --pooling mean --output_model_path out")
    assert space.metrics("out", "dev")[-1]["acc"] > 0.9


def test_a_language_model_that_lost_its_output_layer_is_refused(space):
    save_as("LlamaModel", "llama")
    change_config(space, architectures=["LlamaForCausalLM"])
    assert "lm_head.weight" in space.error(IMPORT)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *[(name, {"is_causal": False}) for name in ("gpt2", "llama", "qwen2")],
        ("roberta", {"hidden_act": "relu"}),
        ("llama", {"sliding_window": 64}),
        ("bloom", {"slow_but_exact": True}),
    ],
)
def test_a_key_survives_the_way_there_and_back(space, name, changes):
    plain = random_model(name)
    plain.save_pretrained("theirs")
    change_config(space, **changes)
    theirs = type(plain).from_pretrained("theirs")
    inputs = uneven_inputs(theirs.config)
    space.run(IMPORT)
    space.run(EXPORT)
    assert_close(our_outputs(our_model("ours.bin"), inputs), their_outputs(theirs, inputs))
    assert_close(their_outputs(load_whole("exported"), inputs), their_outputs(theirs, inputs))


def test_a_decoder_that_reads_both_ways_does_not_generate(space):
    save_with_tokenizer("llama")
    change_config(space, is_causal=False)
    space.write("lines.txt", "red\n")
    assert "left to right" in space.error(f"generate_lm {GENERATE}")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "is_causal", None),
        ("llama", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("bert", "configuration_files", ["config.4.0.0.json"]),
        ("bert", "quantization_config", {}),
        ("bert", "transformers_weights", "absent.safetensors"),
        ("bert", "transformers_weights", "../model.safetensors"),
        ("roberta", "pad_token_id", VOCABULARY.index("[CLS]")),
        ("gpt2_classifier", "pad_token_id", VOCABULARY.index("[SEP]")),
    ],
)
def test_a_key_is_refused_by_name(space, name, key, value):
    save_with_tokenizer(name)
    change_config(space, **{key: value})
    assert key in space.error(IMPORT)


@pytest.mark.parametrize("form", ["shards", "one file"])
def test_weights_in_files_of_other_names(space, form):
    theirs = random_model("bert")
    theirs.save_pretrained("theirs", max_shard_size="20KB" if form == "shards" else "1GB")
    for path in list(space.folder.glob("theirs/*.safetensors")):
        path.rename(path.with_name(path.name.replace("model", "part[a]")))
    if form == "shards":
        index = space.folder / "theirs/model.safetensors.index.json"
        index.write_text(index.read_text().replace('"model-', '"part[a]-'))
        assert len(set(json.loads(index.read_text())["weight_map"].values())) > 2
    else:
        change_config(space, transformers_weights="part[a].safetensors")
    inputs = uneven_inputs(theirs.config)
    assert_close(our_outputs(our_model("theirs"), inputs), their_outputs(theirs, inputs))


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [
        ("bart", "model.shared", "model.decoder.embed_tokens"),  # As in facebook/bart-large-cnn.
        ("t5", "shared", "lm_head"),
        ("llama3", "model.embed_tokens", "lm_head"),
        ("roberta", "roberta.embeddings.word_embeddings", "lm_head.decoder"),
    ],
)
def test_a_tied_table_under_any_one_of_its_names(space, name, usual, other):
    theirs = random_model(name)
    theirs.save_pretrained("theirs")
    tensors = load_file("theirs/model.safetensors")
    tensors[f"{other}.weight"] = tensors.pop(f"{usual}.weight")
    save_file({key: one.clone() for key, one in tensors.items()}, "renamed")
    space.write("theirs/model.safetensors", (space.folder / "renamed").read_bytes())
    inputs = uneven_inputs(theirs.config)
    assert_close(our_outputs(our_model("theirs"), inputs), their_outputs(theirs, inputs))


def test_the_hub_is_asked_for_the_shards_that_the_index_names(space, monkeypatch):
    theirs = random_model("bert")
    theirs.save_pretrained("hub", max_shard_size="20KB")
    for path in list(space.folder.glob("hub/*.safetensors")):
        path.rename(path.with_name(path.name.replace("model", "part")))
    index = space.folder / "hub/model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"part-'))

    def download(name, allow_patterns, **options):
        for path in (path for pattern in allow_patterns for path in space.folder.glob(f"hub/{pattern}")):
            (space.folder / "cache" / path.name).write_bytes(path.read_bytes())
        return space.folder / "cache"

    (space.folder / "cache").mkdir()
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    inputs = uneven_inputs(theirs.config)
    assert_close(our_outputs(our_model("hf:some/model"), inputs), their_outputs(theirs, inputs))


def test_a_tokenizer_larger_than_the_table_serves_until_a_missing_token_is_needed(space):
    theirs = random_model("bart", vocab_size=len(VOCABULARY))
    theirs.save_pretrained("theirs")
    tokenizer = save_tokenizer(added=["zebra"])
    space.write("lines.txt", "red cat\n")
    space.run(f"generate_seq2seq {GENERATE}")
    space.run(f"{FEATURES} theirs")
    states = theirs.model.encoder(torch.tensor([tokenizer("red cat").input_ids])).last_hidden_state
    assert_close(space.weights("vectors.pt"), states.mean(1))
    space.run(f"{EXPORT} --input_model_path theirs")
    assert load_whole("exported").config.vocab_size == len(VOCABULARY)
    assert len(transformers.AutoTokenizer.from_pretrained("exported")) == len(VOCABULARY) + 1

    space.write("lines.txt", "red zebra\n")
    assert "'zebra'" in space.error(f"generate_seq2seq {GENERATE}")
    assert "'zebra'" in space.error(f"{FEATURES} theirs")
    space.run("dynamic_vocab_adapter --old_model_path theirs --new_vocab_path theirs --new_model_path grown")
    space.run(f"{FEATURES} grown")


def test_a_dataset_must_not_hold_a_token_that_has_no_row(space):
    random_model("gpt2", vocab_size=len(VOCABULARY)).save_pretrained("theirs")
    save_tokenizer(added=["zebra"])
    preprocess = "preprocess --corpus_path corpus.txt --vocab_path theirs --data_processor lm --seq_length 16"
    train = "pretrain --pretrained_model_path theirs --output_model_path out --total_steps 1 --batch_size 2"
    space.write("corpus.txt", "red cat\n" * 9)
    space.run(preprocess)
    space.run(train)
    space.write("corpus.txt", "red cat\n" * 9 + "zebra\n")
    space.run(preprocess)
    assert "'zebra'" in space.error(train)
