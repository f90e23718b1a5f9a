"""Hugging Face models in and out, against transformers itself. Nothing here needs a network."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tencentpretrain.checkpoint import read_checkpoint, save_checkpoint
from tencentpretrain.config import TokenizerConfig, read_model_config
from tencentpretrain.model_builder import build_model
from tencentpretrain.tokenizers import load_tokenizer
from tests.huggingface_models import (
    MODELS,
    load_whole,
    our_model,
    our_outputs,
    random_model,
    their_outputs,
    transformers,
    uneven_inputs,
)
from tests.support import COMPAT, DATA, VOCABULARY, documents, needs_shared, table
from tests.workflows.test_preprocess import Trap

IMPORT = "convert_from_huggingface --input_model_path theirs --output_model_path ours.bin"
EXPORT = "convert_to_huggingface --input_model_path ours.bin --output_model_path exported"


def assert_close(actual, expected, atol=1e-5):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def save_with_tokenizer(name):
    random_model(name).save_pretrained("theirs")  # Its table has spare rows.
    transformers.BertTokenizer(vocab={token: at for at, token in enumerate(VOCABULARY)}).save_pretrained("theirs")


def change_config(space, **changes):
    path = space.folder / "theirs/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", MODELS)
def test_import_and_export_agree_with_transformers(space, name):
    theirs = random_model(name)
    theirs.save_pretrained("theirs")
    inputs = uneven_inputs(theirs.config)
    expected = their_outputs(theirs, inputs)
    space.run(IMPORT)
    assert_close(our_outputs(our_model("ours.bin"), inputs), expected)
    space.run(EXPORT)
    exported = load_whole("exported")
    assert type(exported) is type(theirs)
    assert_close(their_outputs(exported, inputs), expected)
    assert exported.config.id2label == theirs.config.id2label


@pytest.mark.parametrize(
    "family", ["bert", "albert", "xlm-roberta", "gpt2", "llama", "llama2", "t5", "t5-v1_1", "bart", "pegasus"]
)
def test_a_model_of_the_originals_kind_exports(space, family):
    model = build_model(read_model_config(str(space.config(f"{family}/tiny")), vocab_size=50)).eval()
    for name, weight in model.named_parameters():  # Embeddings keep their small start, where epsilon matters most.
        weight.data += torch.randn_like(weight) * 0.1 * ("embedding.weight" not in name)
    save_checkpoint("ours.bin", model, {})
    torch.save(dict(space.weights("ours.bin")), "ours.bin")
    space.run(f"{EXPORT} --config_path config.json")
    exported = load_whole("exported")
    inputs = uneven_inputs(exported.config)
    assert_close(their_outputs(exported, inputs), our_outputs(model, inputs), atol=2e-5)


@needs_shared
@pytest.mark.parametrize("case", ["bert", "albert", "gpt2", "llama_gqa", "t5", "t5_v1_1", "bart", "pegasus"])
def test_an_export_gives_the_logits_that_the_original_computed(space, case):
    folder = COMPAT / "golden" / case
    space.run(f"{EXPORT} --input_model_path {folder}/model.bin --config_path {folder}/config.json")
    values, exported = load_file(folder / "case.safetensors"), load_whole("exported")
    inputs = {"input_ids": values["src"], "attention_mask": (values["seg"] > 0).long()}
    if "tgt_in" in values:
        inputs |= {"decoder_input_ids": values["tgt_in"], "decoder_attention_mask": (values["tgt_seg"] > 0).long()}
    if "logits_mlm" in values:
        inputs["token_type_ids"] = (values["seg"] == 2).long()
    expected = values.get("logits_mlm", values.get("logits_lm"))[values.get("tgt_seg", values["seg"]) > 0]
    assert_close(their_outputs(exported, inputs)[0], expected, atol=5e-5)


@pytest.mark.parametrize(
    ("bundled", "changes", "key"),
    [
        ("bert/tiny", {"has_residual_attention": True}, "has_residual_attention"),
        ("bert/tiny", {"layernorm_eps": 0.05}, "layernorm_eps"),
        ("gpt2/tiny", {"mask": "causal_with_prefix"}, "mask"),
        ("bloom/tiny", {"hidden_act": "gelu_fast", "feedforward_size": 128}, "remove_embedding_layernorm"),
        ("transformer/tiny", {}, "share_embedding"),
        ("rnn/tiny", {}, "encoder"),
        ("bert/tiny", {"target": ["classifier"], "labels_num": 2, "pooling": "max"}, "pooling"),
    ],
)
def test_what_no_family_can_express_is_refused_by_its_key(space, bundled, changes, key):
    save_checkpoint(
        "ours.bin", build_model(read_model_config(str(space.config(bundled, **changes)), vocab_size=50)), {}
    )
    assert key in space.error(EXPORT)
    assert not (space.folder / "exported").exists()


@pytest.mark.parametrize("form", ["shards", "old names in a pickle", "no prefix"])
def test_other_forms_of_the_same_weights(space, form):
    theirs = random_model("gpt2" if form == "no prefix" else "bert")
    theirs.save_pretrained("theirs", max_shard_size="20KB" if form == "shards" else "1GB")
    if form == "shards":
        assert len(list(space.folder.glob("theirs/*.safetensors"))) > 2
    elif form == "no prefix":
        weights = {
            key.removeprefix("transformer."): one.clone() for key, one in load_file("theirs/model.safetensors").items()
        }
        save_file(weights, "theirs/model.safetensors")
    else:
        (space.folder / "theirs/model.safetensors").unlink()
        old = {
            key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): one
            for key, one in theirs.state_dict().items()
        }
        torch.save(old, "theirs/pytorch_model.bin")
    inputs = uneven_inputs(theirs.config)
    assert_close(our_outputs(our_model("theirs"), inputs), their_outputs(theirs, inputs))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba' is not available"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "trap.Config"}}, "'own' is not available"),
        ({"num_hidden_layers": 3}, "lacks weights"),
        ({"num_hidden_layers": 1}, "does not call for"),
        ({"intermediate_size": 7}, "at odds"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"hidden_act": "mish"}, "mish"),
        ({"hidden_size": "wide"}, "config.json"),
    ],
)
def test_a_model_that_cannot_be_imported_says_why(space, changes, cause):
    random_model("bert").save_pretrained("theirs")
    space.write("theirs/trap.py", "open('sprung', 'w')")
    change_config(space, **changes)
    assert cause in space.error(IMPORT)
    assert not (space.folder / "sprung").exists()


def test_damaged_weights_and_pickled_code_are_refused(space):
    random_model("bert").save_pretrained("theirs")
    path = space.folder / "theirs/model.safetensors"
    path.write_bytes(path.read_bytes()[:9000])
    assert "truncated" in space.error(IMPORT)
    path.unlink()
    torch.save({"weight": Trap()}, "theirs/pytorch_model.bin")
    assert "no code" in space.error(IMPORT)
    assert not (space.folder / "sprung").exists()


@pytest.mark.parametrize("name", ["bert_bare", "roberta", "modernbert", "gpt2"])
def test_a_folder_is_fine_tuned_and_comes_back_as_a_pipeline(space, name):
    save_with_tokenizer(name)
    space.write("table.tsv", table(100, labels=("colour", "animal")))
    tables = "--train_path table.tsv --dev_path table.tsv --seq_length 32 --batch_size 8 --learning_rate 1e-3"
    space.run(f"finetune classifier --pretrained_model_path theirs {tables} --output_model_path ours.bin")
    space.run("infer classifier --load_model_path ours.bin --test_path table.tsv --prediction_path p --output_prob")
    ours = [line.split("\t") for line in (space.folder / "p").read_text().splitlines()[1:]]
    space.run(EXPORT)
    texts = [line.split("\t")[1] for line in table(100).splitlines()[1:]]
    theirs = transformers.pipeline("text-classification", "exported")(texts)
    assert [one["label"] for one in theirs] == [label for label, _ in ours]
    assert [one["score"] for one in theirs] == pytest.approx(
        [max(map(float, row.split())) for _, row in ours], abs=1e-5
    )
    assert space.metrics("ours.bin", "dev")[-1]["acc"] > 0.9


def test_an_imported_classifier_predicts_with_its_own_labels(space):
    save_with_tokenizer("bert_classifier")
    pairs = [("red " * 9, "cat"), ("owl", "blue " * 20), ("red " * 20, "cat " * 20), ("fox", "fox")]
    space.write("pairs.tsv", "text_a\ttext_b\n" + "".join(f"{first}\t{second}\n" for first, second in pairs))
    flags = "--test_path pairs.tsv --prediction_path p --output_logits --seq_length 12"
    space.run(f"infer classifier --load_model_path theirs {flags}")
    inputs = transformers.AutoTokenizer.from_pretrained("theirs")(
        pairs, truncation=True, max_length=12, padding=True, return_tensors="pt"
    )
    (expected,) = their_outputs(random_model("bert_classifier"), inputs)
    rows = [line.split("\t") for line in (space.folder / "p").read_text().splitlines()[1:]]
    assert_close(torch.tensor([list(map(float, logits.split())) for _, logits in rows]), expected)
    assert [label for label, _ in rows] == [("no", "yes", "maybe")[at] for at in expected.argmax(1)]


@pytest.mark.parametrize(
    ("name", "processor"),
    [("bert_bare", "bert"), ("modernbert", "mlm"), ("qwen2", "lm"), ("t5", "mt"), ("bart", "bart")],
)
def test_continued_pre_training_improves_and_exports(space, name, processor):
    save_with_tokenizer(name)
    space.dataset(processor, "--vocab_path theirs --tgt_seq_length 32")
    flags = "--total_steps 20 --batch_size 8 --learning_rate 1e-3 --split 9,1"
    space.run(f"pretrain --pretrained_model_path theirs --output_model_path out {flags}")
    first, last = space.metrics("out", "valid")
    assert last["loss"] < first["loss"] - 0.2
    space.run(f"{EXPORT} --input_model_path out-20")
    exported = load_whole("exported")
    inputs = uneven_inputs(exported.config)
    assert_close(their_outputs(exported, inputs), our_outputs(our_model("out-20"), inputs))


def test_a_dataset_made_with_the_same_vocabulary_file_fits_and_another_does_not(space):
    save_with_tokenizer("bert")
    space.dataset("bert")
    train = "pretrain --pretrained_model_path theirs --output_model_path out --dry_run"
    space.run(train)
    space.write("vocab.txt", "\n".join(VOCABULARY).replace("red", "rot"))
    space.run("preprocess --corpus_path corpus.txt --vocab_path vocab.txt")
    assert "differ" in space.error(train)


def test_sentence_transformers_modules_come_along(space):
    save_with_tokenizer("bert_bare")
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    space.write(
        "theirs/modules.json",
        json.dumps([{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]),
    )
    space.write("theirs/1_Pooling/config.json", '{"pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true}')
    space.write("lines.txt", "red green blue\n")
    states = their_outputs(
        random_model("bert_bare"),
        transformers.AutoTokenizer.from_pretrained("theirs")("red green blue", return_tensors="pt"),
    )
    space.run(f"{EXPORT} --input_model_path theirs")
    stated = {"pooling": "mean", "normalize": True, "seq_length": 512, "similarity": "cosine"}
    assert read_checkpoint("exported").about["sentence"] == stated
    space.run("extract_features --load_model_path exported --test_path lines.txt --prediction_path vectors.pt")
    assert_close(space.weights("vectors.pt")[0], torch.nn.functional.normalize(states[0].mean(0), dim=0))


def exported_tokenizer_agrees(space, texts, **flags):
    tokenizer = load_tokenizer(TokenizerConfig(**flags))
    model = build_model(read_model_config(str(space.config()), vocab_size=len(tokenizer)))
    save_checkpoint("ours.bin", model, {"tokenizer": tokenizer.to_dict()})
    space.run(EXPORT)
    theirs = transformers.AutoTokenizer.from_pretrained("exported")
    assert theirs(texts).input_ids == [tokenizer.frame([tokenizer.encode(text)], 10**6).ids for text in texts]
    pair = tokenizer.frame([tokenizer.encode(text) for text in texts[:2]], 10**6)
    assert theirs(*texts[:2]).token_type_ids == [int(at >= pair.first_segment) for at in range(len(pair.ids))]


@pytest.mark.parametrize("kind", ["wordpiece", "char", "space", "bpe", "sentencepiece"])
def test_our_own_tokenizers_export(space, kind):
    space.write("corpus.txt", documents())
    space.run(f"build_vocab --corpus_path corpus.txt --output_path vocab --delimiter {kind}")
    flags = {"spm_model_path" if kind == "sentencepiece" else "vocab_path": "vocab"}
    texts = ["red green .", "Cat, dogs é and 狐", "blue bee"]
    exported_tokenizer_agrees(space, texts, **flags, tokenizer=kind if kind in ("char", "space") else "bert")


@needs_shared
@pytest.mark.parametrize(
    "flags",
    [
        {"vocab_path": "google_zh_vocab.txt"},
        {"vocab_path": "huggingface_gpt2_vocab.txt", "merges_path": "huggingface_gpt2_merges.txt", "tokenizer": "bpe"},
        {"spm_model_path": "cluecorpussmall_spm.model"},
    ],
    ids=["bert", "bpe", "sentencepiece"],
)
def test_the_originals_tokenizers_export(space, flags):
    lines = (DATA / "book_review/dev.tsv").read_text().split("\n")[1:60] + (DATA / "sst2/dev.tsv").read_text().split(
        "\n"
    )[1:60]
    paths = {key: DATA / "vocab" / name for key, name in flags.items() if key.endswith("_path")}
    exported_tokenizer_agrees(space, [line[2:] for line in lines], **flags | paths)


def test_no_conversion_overwrites_its_input_or_mixes_two_models(space):
    save_with_tokenizer("bert")
    before = {path: path.read_bytes() for path in space.folder.glob("theirs/*")}
    space.run(IMPORT)
    assert "also an input" in space.error(f"{IMPORT} --output_model_path theirs/model.safetensors")
    assert "also an input" in space.error(f"{EXPORT} --input_model_path hf:theirs --output_model_path theirs")
    assert "another model" in space.error(f"{EXPORT} --output_model_path theirs")
    assert before == {path: path.read_bytes() for path in space.folder.glob("theirs/*")}
    space.run(EXPORT)
    random_model("gpt2").save_pretrained("bare")
    space.run(f"{EXPORT} --input_model_path bare")
    names = sorted(path.name for path in space.folder.glob("exported/*"))
    assert names == ["config.json", "generation_config.json", "model.safetensors"]


@pytest.mark.parametrize(("bundled", "processor"), [("t5", "t5"), ("bart", "bart"), ("gpt2", "lm")])
def test_an_export_scores_as_its_checkpoint_does(space, bundled, processor):
    space.dataset(processor)
    space.run(f"pretrain --config_path {space.config(f'{bundled}/tiny')} --output_model_path out --total_steps 5")
    space.run(f"{EXPORT} --input_model_path out-5")
    first, second = (
        space.run(f"evaluate --load_model_path {name} --dataset_path dataset.pt").out for name in ("out-5", "exported")
    )
    assert json.loads(second) == pytest.approx(json.loads(first), rel=1e-4)


def test_a_multi_label_head_keeps_its_kind_and_is_not_read_as_one_class(space):
    save_with_tokenizer("bert_classifier")
    change_config(space, problem_type="multi_label_classification")
    space.run(f"{EXPORT} --input_model_path theirs")
    assert load_whole("exported").config.problem_type == "multi_label_classification"
    space.write("table.tsv", table())
    assert "multi_label" in space.error(
        "infer classifier --load_model_path theirs --test_path table.tsv --prediction_path p"
    )


def test_another_target_vocabulary_is_refused(space):
    save_with_tokenizer("t5")
    space.write("lines.txt", "red")
    space.write("other.txt", "\n".join(VOCABULARY[:9]))
    flags = "--test_path lines.txt --prediction_path p --tgt_vocab_path other.txt"
    assert "differ" in space.error(f"generate_seq2seq --load_model_path theirs {flags}")


@pytest.mark.parametrize("name", ["qwen2", "llama", "gpt2", "bloom", "t5", "bart", "pegasus", "xlm_roberta", "albert"])
def test_our_tokenizer_gives_the_same_ids_whatever_the_family(space, name):
    tokenizer = load_tokenizer(TokenizerConfig(vocab_path=str(space.vocabulary())))
    random_model(name).save_pretrained("theirs")
    save_checkpoint("ours.bin", our_model("theirs"), {"tokenizer": tokenizer.to_dict()})
    space.run(EXPORT)
    theirs, text = transformers.AutoTokenizer.from_pretrained("exported"), "Red fox, cat ."
    assert theirs(text, add_special_tokens=False).input_ids == tokenizer.encode(text)
    assert theirs(text).input_ids[0] == tokenizer.special("cls")


def test_generation_defaults_and_token_ids_outlast_training(space):
    save_with_tokenizer("qwen2")
    change_config(space, pad_token_id=4)
    defaults = {"do_sample": True, "temperature": 0.7, "eos_token_id": [3, 4], "pad_token_id": 4}
    space.write("theirs/generation_config.json", json.dumps(defaults))
    space.dataset("lm", "--vocab_path theirs")
    space.run("pretrain --pretrained_model_path theirs --output_model_path out --total_steps 1 --batch_size 2")
    for source in ("theirs", "out-1"):
        space.run(f"{EXPORT} --input_model_path {source}")
        assert json.loads((space.folder / "exported/generation_config.json").read_text()) == defaults
        assert transformers.AutoConfig.from_pretrained("exported").pad_token_id == 4


@pytest.mark.parametrize(
    "keys",
    [
        {"do_lower_case": False},
        {"truncation_side": "left"},
        {"model_input_names": ["input_ids", "attention_mask"]},
        {"clean_up_tokenization_spaces": True},
    ],
    ids=str,
)
def test_a_key_of_a_tokenizer_is_honoured_and_exported(space, keys):
    save_with_tokenizer("bert")
    path = space.folder / "theirs/tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    space.run(f"{EXPORT} --input_model_path theirs")
    ours, pair = load_tokenizer(TokenizerConfig(vocab_path="theirs")), ["red green blue Pink .", "cat dog fox owl ."]
    framed = ours.frame(list(map(ours.encode, pair)), 11)
    for theirs in map(transformers.AutoTokenizer.from_pretrained, ("theirs", "exported")):
        expected = theirs(*pair, truncation=True, max_length=11)
        assert framed.ids == expected.input_ids
        assert len(framed.ids) - framed.first_segment == sum(expected.get("token_type_ids", []))
        assert ours.decode(framed.ids) == theirs.decode(framed.ids)
