"""Tokenizers, and the vocabularies that build_vocab.py makes for them."""

import string
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tencentpretrain.config import TokenizerConfig
from tencentpretrain.data.store import Dataset
from tencentpretrain.tokenizers import TokenizerSpec, load_tokenizer, restore_tokenizer, str2tokenizer
from tests.support import SPECIALS, TOPICS, documents

PIECES = [*SPECIALS, "a", "ab", "##b", "##e", "e", "E", "é", "σ", "##ς", "中", "文", ",", "$", "[", "]"]


def plain_word_pieces(text, lower_case):
    """BERT's tokenizer, step by step."""
    spaced = ""
    for char in text:
        if char in "\t\n\r" or unicodedata.category(char) == "Zs":
            spaced += " "
        elif char != "\ufffd" and unicodedata.category(char) not in ("Cc", "Cf"):
            spaced += f" {char} " if "\u4e00" <= char <= "\u9fff" else char
    if lower_case:
        spaced = " ".join(unicodedata.normalize("NFD", word.lower()) for word in spaced.split())
        spaced = "".join(char for char in spaced if unicodedata.category(char) != "Mn")
    tokens = []
    for word in "".join(
        f" {c} " if c in string.punctuation or unicodedata.category(c)[0] == "P" else c for c in spaced
    ).split():
        pieces, mark = [], ""
        while word and (end := max((n for n in range(1, len(word) + 1) if mark + word[:n] in PIECES), default=0)):
            pieces, word, mark = [*pieces, mark + word[:end]], word[end:], "##"
        tokens += ["[UNK]"] if word else pieces
    return tokens


@given(
    st.lists(st.text("abbeEéΣ\u0301中文,$，[] \t\xa0\u2028\u200b\x00\x1c\ufffd", max_size=12), max_size=20),
    st.booleans(),
)
def test_the_cached_tokenizer_equals_the_plain_one(texts, lower_case):
    tokenizer = str2tokenizer["bert"](TokenizerSpec("bert", PIECES, lower_case=lower_case), "pieces")
    for text in texts * 2:
        assert [PIECES[number] for number in tokenizer.encode(text)] == plain_word_pieces(text, lower_case)


@pytest.mark.parametrize(
    ("delimiter", "flags"),
    [
        ("char", "--tokenizer char --vocab_path"),
        ("space", "--tokenizer space --vocab_path"),
        ("wordpiece", "--vocab_path"),
        ("bpe", "--vocab_path"),
        ("sentencepiece", "--spm_model_path"),
    ],
)
def test_a_built_vocabulary_is_reproducible_and_covers_its_corpus(space, delimiter, flags):
    space.write("corpus.txt", documents())
    for name, workers in (("first", 1), ("second", 1 if delimiter == "sentencepiece" else 2)):
        options = f"--delimiter {delimiter} --workers_num {workers} --sentinels_num 4"
        space.run(f"build_vocab --corpus_path corpus.txt --output_path {name} {options}")
    assert (space.folder / "first").read_bytes() == (space.folder / "second").read_bytes()
    assert "0.00% unknown" in space.run(f"preprocess --corpus_path corpus.txt --data_processor t5 {flags} first").log
    tokenizer = restore_tokenizer(Dataset(space.folder / "dataset.pt").about["tokenizer"], "dataset")
    assert tokenizer.decode(tokenizer.encode(" ".join(TOPICS[0]).encode())) == " ".join(TOPICS[0])


def test_f11_counting_reads_the_last_line_and_sorts_by_count(space):
    space.write("corpus.txt", "rare b\na a\nb a")
    space.run("build_vocab --corpus_path corpus.txt --output_path vocab.txt --delimiter space --min_count 2")
    assert (space.folder / "vocab.txt").read_text().splitlines()[100:] == [*SPECIALS[1:], "a", "b"]


def test_xlmroberta_renumbers_the_pieces(space):
    import sentencepiece

    lines = iter(documents().split("\n"))
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix="spm", vocab_size=30, minloglevel=2)
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer="xlmroberta", spm_model_path="spm.model"))
    assert [tokenizer.special(role) for role in ("cls", "pad", "sep", "unk", "mask")] == [0, 1, 2, 3, 31]
    plain = sentencepiece.SentencePieceProcessor("spm.model").encode("red fox Z")
    assert tokenizer.encode("red fox Z") == [number + 1 if number else 3 for number in plain]


def test_a_hugging_face_tokenizer_gives_its_own_ids_and_travels_with_the_dataset(space):
    import transformers

    theirs = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(PIECES)})
    theirs.save_pretrained("folder")
    space.write("corpus.txt", "Abb 中, x")
    space.run("preprocess --corpus_path corpus.txt --data_processor mlm --tokenizer hfpretrained --vocab_path folder")
    dataset = Dataset(space.folder / "dataset.pt")
    assert dataset.item(0).tolist() == theirs("Abb 中, x").input_ids
    assert SPECIALS.index("[SEP]") not in restore_tokenizer(dataset.about["tokenizer"], "dataset").encode("[SEP]")


def test_f20_each_side_of_mt_has_its_own_merges(space):
    space.write("vocab.txt", "\n".join(["<s>", "<pad>", "</s>", "<unk>", "a", "b", "c", "ab", "bc"]))
    space.write("source.txt", "#version\na b\n")
    space.write("target.txt", "#version\nb c\n")
    space.write("pairs.tsv", "abc\tabc\n")
    flags = "--tokenizer bpe --vocab_path vocab.txt --merges_path source.txt"
    flags += " --tgt_tokenizer bpe --tgt_vocab_path vocab.txt --tgt_merges_path target.txt"
    space.run(f"preprocess --corpus_path pairs.tsv --data_processor mt {flags}")
    assert [ids.tolist() for ids in Dataset(space.folder / "dataset.pt").example(0)] == [[0, 7, 6, 2], [0, 4, 8, 2]]


def test_a_word_is_looked_up_as_it_stands_after_a_space():
    spec = TokenizerSpec("bpe", ["<unk>", "Ġ", "a", "b", "ab", "Ġab"], merges=["a b", "Ġ ab"])
    assert list(map(str2tokenizer["bpe"](spec, "pieces").find_word, ["ab", "b", "ba"])) == [5, 3, None]
