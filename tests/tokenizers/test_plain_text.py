"""Text stays the text that it was, under every kind of tokenizer."""

import base64
import io
import json
import string

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tencentpretrain.data.store import Dataset
from tencentpretrain.tokenizers import TokenizerSpec, restore_tokenizer, str2tokenizer
from tests.support import SPECIALS, VOCABULARY, documents

ANGLED = ["<pad>", "<s>", "</s>", "<unk>", "<mask>", "<extra_id_0>", "<extra_id_1>"]
CHARACTERS = [char for char in string.printable if not char.isspace()]
KINDS = ["wordpiece", "char", "space", "bpe", "spm", "spm_bpe", "xlmroberta", "hf_unigram", "hf_word", "hf_bytes"]
LOSSLESS = ["bpe", "spm", "spm_bpe", "xlmroberta", "hf_unigram", "hf_bytes"]


def sentencepiece_model(**options):
    model, lines = io.BytesIO(), [*documents().split("\n"), *[" ".join(CHARACTERS)] * 3]
    options |= {"vocab_size": 130, "hard_vocab_limit": False, "character_coverage": 1.0, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **options)
    return model.getvalue()


def huggingface_json(model, splitter, decoder=None):
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer, backend.decoder = normalizers.NFKC(), splitter, decoder
    backend.add_special_tokens([*ANGLED, "<|im_start|>"])
    ends = [(token, backend.token_to_id(token)) for token in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", ends)
    return backend.to_str()


@pytest.fixture(scope="module")
def built():
    def spm(kind, **options):
        return TokenizerSpec(kind, sentencepiece=base64.b64encode(sentencepiece_model(**options)).decode())

    def hf(*parts):
        return TokenizerSpec("hfpretrained", huggingface=huggingface_json(*parts))

    def numbered(tokens):
        return {token: number for number, token in enumerate(tokens)}

    symbols, alphabet = [SPECIALS[0], *SPECIALS[2:], *ANGLED[-2:]], sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [(token, 0.0) for token in (*ANGLED, "<|im_start|>")] + [(one, -5.0) for one in ("▁", "</", *CHARACTERS)]
    specs = {
        "wordpiece": TokenizerSpec("bert", [*VOCABULARY, *CHARACTERS], lower_case=False),
        "char": TokenizerSpec("char", [*VOCABULARY, *CHARACTERS]),
        "space": TokenizerSpec("space", VOCABULARY),
        "bpe": TokenizerSpec("bpe", [*ANGLED, *alphabet], merges=[]),
        "spm": spm("bert", user_defined_symbols=symbols, unk_piece="[UNK]"),
        "spm_bpe": spm("bert", user_defined_symbols=symbols, unk_piece="[UNK]", model_type="bpe"),
        "xlmroberta": spm("xlmroberta", user_defined_symbols=["<pad>", "<mask>"]),
        "hf_unigram": hf(models.Unigram(pieces, 3), pre_tokenizers.Metaspace(), decoders.Metaspace()),
        "hf_word": hf(models.WordLevel(numbered([*ANGLED, "red"]), "<unk>"), pre_tokenizers.WhitespaceSplit()),
        "hf_bytes": hf(models.BPE(numbered(alphabet), []), pre_tokenizers.ByteLevel(), decoders.ByteLevel()),
    }
    return {name: str2tokenizer[spec.kind](spec, name) for name, spec in specs.items()}


def special_tokens(tokenizer):
    spellings = {*SPECIALS, *ANGLED, "<|im_start|>"} - {tokenizer.spec.special_tokens["unk"]}
    if not tokenizer.spec.huggingface:  # A piece is special only by its role.
        spellings &= {*tokenizer.spec.special_tokens.values(), "<extra_id_1>"}
    return {tokenizer.ids[token] for token in spellings if token in tokenizer.ids}


fragments = st.sampled_from([*SPECIALS, *ANGLED, "<|im_start|>", "red", " ", " ", "<", "/s>"])


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(fragments | st.sampled_from(["＜/s＞", "［MASK］", "\n", "中"]), max_size=12).map("".join))
def test_no_text_yields_a_special_id(built, kind, text):
    tokenizer = built[kind]
    spanned = [token.id for token in tokenizer.encode_with_spans(text)]
    ids = [*tokenizer.encode(text), *spanned, *tokenizer.encode_continuation("red", text)]
    assert special_tokens(tokenizer).isdisjoint(ids)


@pytest.mark.parametrize("kind", LOSSLESS)
@given(st.lists(fragments, max_size=12).map("".join))
def test_a_spelled_token_decodes_as_it_was_written(built, kind, text):
    tokenizer = built[kind]
    assert tokenizer.find_special("unk") not in tokenizer.encode(text)
    assert tokenizer.decode(tokenizer.encode(text)).split() == text.split()


@pytest.mark.parametrize("kind", ["space", "spm", "hf_unigram", "hf_bytes"])
def test_a_prompt_may_spell_a_special_token(built, kind):
    assert built[kind].ids["<extra_id_1>"] in built[kind].encode_prompt("red <extra_id_1> red")


@pytest.mark.parametrize("kind", LOSSLESS)
@pytest.mark.parametrize(("before", "text"), [("red gr", "een"), ("red ", "green"), ("red", " green"), ("", "red")])
def test_a_continuation_gains_and_loses_no_space(built, kind, before, text):
    tokenizer = built[kind]
    ids = tokenizer.encode(before) + tokenizer.encode_continuation(before, text)
    assert tokenizer.decode(ids).lstrip() == before + text


@pytest.mark.parametrize("kind", ["wordpiece", "hf_unigram"])
@given(st.integers(1, 40), st.integers(1, 40), st.integers(5, 40))
def test_the_longer_text_of_a_pair_is_cut_first(built, kind, first, second, limit):
    framed = built[kind].frame([[-1] * first, [-2] * second], limit)
    half = (limit - 3) // 2
    assert framed.ids.count(-1) >= min(first, half)
    assert framed.ids.count(-2) >= min(second, half)
    assert len(framed.ids) == min(limit, first + second + 3)
    assert framed.was_cut == (first + second + 3 > limit)
    assert framed.ids[framed.first_segment] == -2


def test_cls_keeps_the_second_text_after_a_long_first(space):
    space.vocabulary()
    space.write("corpus.txt", f"0\t{'red ' * 50}\tcat dog\n")
    log = space.run(
        "preprocess --corpus_path corpus.txt --vocab_path vocab.txt --data_processor cls --seq_length 8"
    ).log
    first, second, _ = Dataset(space.folder / "dataset.pt").example(0)
    assert " ".join(VOCABULARY[number] for number in (*first, *second)) == "[CLS] red red red [SEP] cat dog [SEP]"
    assert "1 truncated" in log


def sft_rows(space, rows, flags=""):
    space.write("sp.model", sentencepiece_model(normalization_rule_name="identity", user_defined_symbols=["\n"]))
    space.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    log = space.run(
        f"preprocess --corpus_path rows.jsonl --spm_model_path sp.model --data_processor llm_sft {flags}"
    ).log
    dataset = Dataset(space.folder / "dataset.pt")
    tokenizer = restore_tokenizer(dataset.about["tokenizer"], "dataset")
    examples = map(dataset.example, dataset.examples_of(range(dataset.documents_num)))
    return [tokenizer.readable([*prompt, *output]) for prompt, output in examples], log


def test_sft_takes_the_text_as_it_is_and_drops_what_teaches_nothing(space):
    rows = [
        {"instruction": "red", "input": "fox: ", "output": "C:\\new"},
        {"instruction": "red\n", "input": "gr", "output": "een"},
        {"instruction": "red", "output": " "},
        {"instruction": "red " * 40, "output": "fox"},
    ]
    texts, log = sft_rows(space, rows, "--seq_length 32")
    assert texts == ["red fox: C:\\new", "red\ngreen"]
    assert "2 dropped" in log
    assert sft_rows(space, rows[:1], "--unescape_newlines")[0] == ["red fox: C:\new"]


def test_a_blank_vocabulary_line_keeps_its_id_and_is_named(space):
    space.write("vocab.txt", "\n".join([*SPECIALS, "", "red"]))
    space.write("corpus.txt", "red")
    log = space.run("preprocess --corpus_path corpus.txt --vocab_path vocab.txt --data_processor lm").log
    assert "vocab.txt:6: is blank" in log
    assert Dataset(space.folder / "dataset.pt").item(0).tolist() == [2, 6, 3]
