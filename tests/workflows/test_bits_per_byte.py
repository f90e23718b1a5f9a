"""Bits per byte count the bytes of the text, under any lossless tokenizer."""

import json
import math

import pytest
import sentencepiece
import torch

from tests.support import documents
from tests.test_docs import code_blocks

TEXTS = [*documents(6).split("\n\n"), "Café  x²:\n\t中文 🙂 [SEP]", "a"]
SIZE = sum(len(text.encode()) for text in TEXTS)
TRAIN = "pretrain --config_path config.json --total_steps 3 --batch_size 4 --learning_rate 1e-2 --output_model_path out"


def prepare(space, delimiter="bpe", flags="--data_processor lm --seq_length 512"):
    space.write("texts.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    vocabulary = "--vocab_path vocab"
    if delimiter == "sentencepiece":  # As LLaMA's.
        lossless = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS[:6]), model_prefix="sp", vocab_size=300, model_type="bpe", **lossless
        )
        vocabulary = "--spm_model_path sp.model"
    else:
        space.run(f"build_vocab --corpus_path texts.jsonl --delimiter {delimiter} --vocab_size 320 --output_path vocab")
    space.run(f"preprocess --corpus_path texts.jsonl {vocabulary} {flags}")
    space.config("llama2/tiny")


def evaluate(space, flags):
    return json.loads(space.run(f"evaluate --load_model_path out-3 {flags}").out)


@pytest.mark.parametrize("delimiter", ["bpe", "sentencepiece"])
def test_validation_and_evaluate_count_the_bytes_of_the_text(space, delimiter):
    prepare(space, delimiter)
    log = space.run(f"{TRAIN} --valid_dataset_path dataset.pt").log
    row, scores = space.metrics("out", "valid")[-1], evaluate(space, "--dataset_path dataset.pt")
    assert scores["bytes"] == SIZE
    assert row["bpb"] == pytest.approx(row["loss"] * scores["labels"] / math.log(2) / SIZE)
    assert scores["bpb"] == pytest.approx(row["bpb"], rel=1e-3)
    assert f"| bpb: {row['bpb']:.4f}" in log
    space.write("copy.pt", (space.folder / "dataset.pt").read_bytes())
    twice = evaluate(space, "--dataset_path dataset.pt copy.pt")
    assert (twice["bytes"], twice["bpb"]) == (2 * SIZE, pytest.approx(scores["bpb"]))


def test_only_labelled_text_counts_and_the_report_shows_it(space):
    prepare(space)
    space.run(f"{TRAIN} --valid_dataset_path dataset.pt")
    space.write("chat.jsonl", '{"instruction": "red green", "output": "é🙂"}\n')
    space.write("pairs.tsv", "red green\té🙂\n")
    chat = "--corpus_path chat.jsonl --data_processor llm_sft"
    assert [evaluate(space, f"{chat} {flags}")["bytes"] for flags in ("", "--prefix_lm_loss")] == [15, 6]
    assert evaluate(space, "--corpus_path pairs.tsv --data_processor prefixlm")["bytes"] == 6
    packed = "--corpus_path texts.jsonl --full_sentences --seq_length 16"
    assert evaluate(space, packed)["bytes"] == evaluate(space, f"{packed} --isolate_documents")["bytes"] < SIZE
    space.run("report out --output_path report.html")
    assert "<figcaption>bpb</figcaption>" in (space.folder / "report.html").read_text()


def test_a_lossy_tokenizer_or_a_smoothed_loss_gets_none(space):
    prepare(space, "wordpiece")
    assert space.run(f"{TRAIN} --valid_dataset_path dataset.pt").log.count("There is no bpb") == 1
    assert "bpb" not in space.metrics("out", "valid")[-1]
    prepare(space)
    space.run(f"{TRAIN} --valid_dataset_path dataset.pt --label_smoothing 0.1 --overwrite")
    assert "bpb" not in space.metrics("out", "valid")[-1]


def test_the_manuals_code_gives_our_figure_from_the_export(space):
    transformers = pytest.importorskip("transformers")
    prepare(space, flags="--data_processor lm --seq_length 16")
    space.run(TRAIN)
    space.run("convert_to_huggingface --input_model_path out-3 --output_model_path exported")
    names = {"texts": TEXTS, "seq_length": 16, "torch": torch, "math": math}
    names["tokenizer"] = transformers.AutoTokenizer.from_pretrained("exported")
    names["model"] = transformers.AutoModelForCausalLM.from_pretrained("exported")
    (code,) = (block for block in code_blocks("docs/pretraining.md", "python") if "bpb" in block)
    exec(code, names)
    scores = evaluate(space, "--corpus_path texts.jsonl --seq_length 16 --precision fp32")
    assert (scores["bytes"], scores["bpb"]) == (names["size"], pytest.approx(names["bpb"], abs=1e-5))


def test_evaluate_takes_the_models_own_length_and_records_it(space):
    pytest.importorskip("transformers")
    prepare(space, flags="--data_processor lm --seq_length 16")
    space.run(f"{TRAIN} --max_seq_length 40")
    own = evaluate(space, "--corpus_path texts.jsonl")
    assert own["seq_length"] == 16
    assert own == evaluate(space, "--dataset_path dataset.pt")
    longer = evaluate(space, "--corpus_path texts.jsonl --seq_length 40 --precision fp32")
    assert longer["seq_length"] == 40 and longer["examples"] < own["examples"]
    space.run("convert_to_huggingface --input_model_path out-3 --output_model_path exported")
    assert evaluate(space, "--corpus_path texts.jsonl --load_model_path exported --precision fp32") == pytest.approx(
        longer
    )
    torch.save(dict(space.weights("out-3")), "bare.bin")
    bare = "--load_model_path bare.bin --config_path config.json --vocab_path vocab --max_seq_length 300"
    assert evaluate(space, f"--corpus_path texts.jsonl {bare}")["seq_length"] == 128
