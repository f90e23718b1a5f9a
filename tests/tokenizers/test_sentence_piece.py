"""The SentencePiece models that build_vocab trains keep text as it is."""

import json
import random

import pytest
import tokenizers

from tencentpretrain.config import TokenizerConfig
from tencentpretrain.inference.encoding import encode_with_mask
from tencentpretrain.tokenizers import export, load_tokenizer, sentence_piece_training
from tests.support import documents
from tests.tokenizers.test_byte_level import CODE, mixed_texts

NUMBERS = "def f():\n    return [12, 3²,4],12,\n" * 50


def train(space, corpus, flags=""):
    space.write("corpus.txt", corpus)
    log = space.run(f"build_vocab --corpus_path corpus.txt --delimiter sentencepiece --output_path sp {flags}").log
    return load_tokenizer(TokenizerConfig(spm_model_path="sp")), log


@pytest.mark.parametrize("size", [262, 270, 30000])
def test_text_comes_back_whole(space, size):
    tokenizer, log = train(space, documents() + NUMBERS, f"--vocab_size {size}")
    assert len(tokenizer) <= size
    assert "no room" not in log
    samples = [
        CODE,
        NUMBERS,
        "x=12,",
        " red  ",
        "<0x41>",
        *(text.replace("▁", "") for text in mixed_texts(500, seed=0)),
    ]
    assert [tokenizer.decode(tokenizer.encode(text)) for text in samples] == samples


def test_indentation_is_learned_and_exported(space):
    tokenizer, _ = train(space, documents() + "".join(f"if a:\n        {word}\n" for word in documents().split()))
    assert len(tokenizer.encode("a\n        red")) <= len(tokenizer.encode("a\n red")) + 1
    exported = tokenizers.Tokenizer.from_str(export.rebuild(tokenizer, is_prompted=True).to_str())
    for text in (CODE, " red\t\r\n  fox "):
        assert exported.encode(text, add_special_tokens=False).ids == tokenizer.encode(text)
        assert exported.decode(tokenizer.encode(text)) == text


def test_a_space_before_a_word_counts_once(space):
    tokenizer, _ = train(space, "".join(f"red red{end} fox fox{end}\n" for end in "abcdefgh") * 20)
    red, fox = tokenizer.ids["▁red"], tokenizer.ids["▁fox"]
    assert tokenizer.find_word("fox") == fox
    assert encode_with_mask(tokenizer, "red [MASK] fox") == [red, tokenizer.special("mask"), fox]
    assert tokenizer.decode(tokenizer.encode("gr") + tokenizer.encode_continuation("gr", "een\n")) == "green\n"


def test_a_size_too_small_for_the_bytes_is_kept_with_a_warning(space):
    tokenizer, log = train(space, documents(), "--vocab_size 30")
    assert len(tokenizer) <= 30
    assert "--vocab_size 30 leaves no room for the 256 bytes" in log
    assert tokenizer.decode(tokenizer.encode("red\n  fox 🙂")) == "red fox [UNK]"
    command = "build_vocab --corpus_path corpus.txt --delimiter sentencepiece --output_path sp --vocab_size 8"
    assert "corpus.txt: SentencePiece cannot train" in space.error(command)


def test_a_large_corpus_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(sentence_piece_training, "_MOST_LINES", 200)
    sample = sentence_piece_training.sample_lines(map(str, range(10_000)))
    assert len(set(sample)) == 200
    assert 70 < sum(int(line) < 5000 for line in sample) < 130


def test_a_long_line_is_cut_and_not_lost():
    line = "".join(random.Random(0).choices("ab ", k=3000)) + "中" * 2500
    parts = sentence_piece_training.sample_lines([line])
    assert max(map(len, parts)) == 1000
    assert "".join(parts).replace(" ", "") == line.replace(" ", "")


@pytest.mark.parametrize(("delimiter", "flag", "gap"), [("sentencepiece", "spm_model", " "), ("bpe", "vocab", "")])
def test_info_shows_line_ends_and_special_tokens(space, delimiter, flag, gap):
    space.write("code.jsonl", json.dumps({"text": f"{CODE}\r\n\t'\\n'\x1b[2J"}))
    space.run(f"build_vocab --corpus_path code.jsonl --delimiter {delimiter} --output_path vocab")
    space.run(f"preprocess --corpus_path code.jsonl --{flag}_path vocab --data_processor lm")
    shown = rf"example 0: [CLS]{gap}def F(x):\n    return x² 🙂\r\n\t'\\n'\x1b[2J[SEP]"
    assert shown in space.run("info dataset.pt").out.splitlines()
