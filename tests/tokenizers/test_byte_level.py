"""A byte-level BPE returns any text unchanged, and gives the ids of the plain library."""

import json
import random
import sysconfig
from pathlib import Path

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers

from tencentpretrain.data.store import Dataset
from tencentpretrain.tokenizers import TokenizerSpec, byte_level, str2tokenizer
from tencentpretrain.tokenizers.bpe_training import train_bpe
from tests.support import SPECIALS

CODE = "def F(x):\n    return x² 🙂"
FRAGMENTS = [
    *"aSs1²٣.'(中é🙂𝐀ſ\0\x1c\x85\xa0\u180e\u2028\u3000\ufeff\ue000▁Ġ\t\r\n",
    *(" ", " ", "  ", "\r\n", "'s", "'LL", " the", "self", "12345", "e\u0301", "<think>", "<extra_id_0>", *SPECIALS),
]
texts = st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=40).map("".join)


def mixed_texts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(12))) for _ in range(count)]


@pytest.fixture(scope="module")
def sources():
    """Files of Python's standard library, with their line ends as they are."""
    paths = sorted(path for path in Path(sysconfig.get_path("stdlib")).glob("*.py") if path.stat().st_size < 30_000)
    return [path.read_bytes().decode() for path in random.Random(0).sample(paths, 12)]


@pytest.fixture(scope="module")
def content(sources):
    # Many runs of the fragments become tokens, so that a wrong cut changes the ids.
    return train_bpe([*sources[:3], *mixed_texts(2000, seed=0)], 2000, sentinels_num=2)


def ours_for(content):
    return str2tokenizer["hfpretrained"](TokenizerSpec("hfpretrained", huggingface=content), "tokenizer.json")


@pytest.fixture(scope="module")
def tokenizer(content):
    return ours_for(content)


def plain_ids(backend, texts):
    backend.encode_special_tokens = True
    return [backend.encode(text, add_special_tokens=False).ids for text in texts]


@given(texts)
@example(CODE)
def test_any_string_comes_back_unchanged(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


def split_by(pattern):
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
THINK = tokenizers.AddedToken("<think>", normalized=False, lstrip=True)
VARIANTS = {  # The pre-tokenizer, the normalizer, added tokens, and whether the fast path serves.
    "llama3": (split_by(byte_level.LLAMA3_PATTERN), None, [], True),
    "qwen2": (split_by(byte_level.QWEN2_PATTERN), normalizers.NFC(), [THINK], True),
    "gpt2": (GPT2, None, ["  "], True),
    "added after NFC": (GPT2, normalizers.NFC(), ["é."], False),
    "prefix space": (pre_tokenizers.ByteLevel(), None, [], False),
    "digits first": (pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT2]), None, [], False),
    "lower case": (GPT2, normalizers.Lowercase(), [], False),
    "other pattern": (split_by(r"\S+\s*"), None, [], False),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_ids_are_those_of_the_plain_library(content, sources, variant, monkeypatch):
    monkeypatch.setattr(byte_level, "_CACHED_CHUNKS", 500)  # It overflows.
    backend = tokenizers.Tokenizer.from_str(content)
    backend.pre_tokenizer, normalizer, added, is_fast = VARIANTS[variant]
    if normalizer:
        backend.normalizer = normalizer
    backend.add_tokens(added)
    ours, samples = ours_for(backend.to_str()), [sources[4], *mixed_texts(1500 if is_fast else 100, seed=1)]
    assert list(map(ours.encode, samples)) == plain_ids(backend, samples)
    assert (ours._byte_level is not None) == is_fast


@pytest.mark.parametrize("pattern", [byte_level.GPT2_PATTERN, byte_level.LLAMA3_PATTERN], ids=["gpt2", "llama3"])
def test_every_character_is_cut_as_the_library_cuts_it(pattern):
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    characters = [*map(chr, (*range(0xD800), *range(0xE000, 0x10000)))]
    near_ascii = "".join(f"'{char}a{char}1{char}.{char} {char}{char}" for char in characters[:0x200])
    for text in ("".join(characters), near_ascii, near_ascii[: 11 * 0x80]):
        words = byte_level._compile(pattern, text.isascii()).findall(text)
        assert words == [word for word, _ in split.pre_tokenize_str(text)]


def test_a_vocabulary_with_merges_gives_the_ids_of_the_plain_library(content):
    model = json.loads(content)["model"]
    merges = list(map(tuple, model["merges"]))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(model["vocab"], merges))
    backend.pre_tokenizer = GPT2
    spec = TokenizerSpec("bpe", sorted(model["vocab"], key=model["vocab"].get), list(map(" ".join, merges)))
    samples = mixed_texts(500, seed=2)
    assert list(map(str2tokenizer["bpe"](spec, "vocab.txt").encode, samples)) == plain_ids(backend, samples)


def test_the_standard_library_is_stored_whole(space, sources, content, tokenizer):
    space.write("tokenizer.json", content)
    space.write("code.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in sources))
    flags = "--data_processor lm --full_sentences --processes_num 2"
    space.run(f"preprocess --corpus_path code.jsonl --vocab_path tokenizer.json {flags}")
    dataset = Dataset(space.folder / "dataset.pt")
    stored = [dataset.item(number).tolist()[1:-1] for number in range(dataset.documents_num)]
    assert list(map(tokenizer.decode, stored)) == sources
    assert stored == plain_ids(tokenizers.Tokenizer.from_str(content), sources)


@pytest.mark.parametrize(("bundled", "processor"), [("gpt2/tiny", "lm"), ("bert/tiny", "mlm")])
def test_the_export_gives_the_same_ids(space, sources, content, tokenizer, bundled, processor):
    import transformers

    space.write("tokenizer.json", content)
    space.write("corpus.txt", CODE)
    space.run(f"preprocess --corpus_path corpus.txt --vocab_path tokenizer.json --data_processor {processor}")
    config = space.config(bundled, target=[processor], data_processor=processor)
    space.run(f"pretrain --dataset_path dataset.pt --config_path {config} --output_model_path m --total_steps 1")
    space.run("convert_to_huggingface --input_model_path m-1 --output_model_path exported")
    theirs = transformers.AutoTokenizer.from_pretrained("exported")
    assert [theirs.bos_token, theirs.eos_token, theirs.cls_token, theirs.mask_token] == [
        "[CLS]",
        "[SEP]",
        "[CLS]",
        "[MASK]",
    ]
    closing = [] if processor == "lm" else [theirs.sep_token_id]  # A prompt must stay open.
    spelling = mixed_texts(300, seed=3)
    for samples, options in (([CODE, *sources[:6]], {}), (spelling, {"split_special_tokens": True})):
        ids = theirs(samples, verbose=False, **options).input_ids
        assert ids == [[theirs.cls_token_id, *tokenizer.encode(text), *closing] for text in samples]
        assert [theirs.decode(one, skip_special_tokens=True) for one in ids] == samples
