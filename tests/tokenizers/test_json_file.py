"""Anyone's tokenizer.json serves wherever a vocabulary does."""

import json
import pickle

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors

from tencentpretrain.checkpoint import read_checkpoint
from tencentpretrain.config import TokenizerConfig
from tencentpretrain.tokenizers import load_tokenizer
from tests.support import documents, table


def save(specials, template=None, words="ab", **options):
    backend = tokenizers.Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, [], **options))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(specials)
    if template:
        ends = [(token, backend.token_to_id(token)) for token in specials]
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=ends)
    backend.enable_truncation(3)
    backend.enable_padding(length=9)
    backend.save("tokenizer.json")


def load():
    return load_tokenizer(TokenizerConfig(vocab_path="tokenizer.json"))


@pytest.mark.parametrize(
    ("specials", "template", "cls", "sep"),
    [
        (["<|endoftext|>"], None, "<|endoftext|>", "<|endoftext|>"),
        (["<BOS>", "<EOS>"], None, "<BOS>", "<EOS>"),
        (["<eos>"], None, "<eos>", "<eos>"),
        (["<|begin_of_text|>", "<|end_of_text|>"], "<|begin_of_text|> $A", "<|begin_of_text|>", "<|end_of_text|>"),
        (["<pad>", "</s>"], "$A </s>", "<pad>", "</s>"),
        (["<cls>", "<sep>"], "$A <sep> <cls>", "<cls>", "<sep>"),
        (["GO", "STOP"], "GO $A STOP", "GO", "STOP"),
    ],
)
def test_the_special_tokens_are_found(space, specials, template, cls, sep):
    save(specials, template, words=["a", "b", "<s>"])
    tokenizer = load()
    assert [tokenizer.tokens[tokenizer.special(role)] for role in ("cls", "sep")] == [cls, sep]
    assert tokenizer.encode("ab ab a") == [0, 1, 0, 1, 0]  # Neither cut nor padded.


def test_a_config_or_a_map_names_unusual_special_tokens(space):
    save(["GO", "STOP"])
    space.write("corpus.txt", "ab")
    command = "preprocess --corpus_path corpus.txt --vocab_path tokenizer.json --data_processor lm"
    assert "--special_tokens_map" in space.error(command)
    space.write("map.json", json.dumps({"cls_token": "GO", "sep_token": "STOP"}))
    space.run(f"{command} --special_tokens_map map.json")
    space.write("tokenizer_config.json", json.dumps({"eos_token": {"content": "GO"}}))
    assert load().special("sep") == 2


def test_a_vocabulary_without_the_letter_a_frames_its_text(space):
    save(["[CLS]", "[SEP]"], "[CLS] $A [SEP]", words="ACGT")
    tokenizer = load()
    assert tokenizer.frame([tokenizer.encode("GT")], 10).ids == [4, 2, 3, 5]


def test_dropout_is_turned_off_with_a_warning(space):
    save(["<eos>"], dropout=0.5)
    space.write("corpus.txt", "ab")
    log = space.run("preprocess --corpus_path corpus.txt --vocab_path tokenizer.json --data_processor lm").log
    assert "dropout is turned off" in log
    assert json.loads(load().spec.huggingface)["model"]["dropout"] is None


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"merges": []', '"merges": [', "is not a usable tokenizer.json"),
        ('"unk_token": null', '"unk_token": "absent"', "is not a usable tokenizer.json"),
        ('"normalizer": null', '"normalizer": {"type": "Precompiled", "precompiled_charsmap": null}', "not a usable"),
        ('"b": 1', '"b": 4000000000', "an id of 4,000,000,"),
    ],
)
def test_a_broken_file_is_refused_in_one_line(space, old, new, cause):
    save(["<eos>"])
    space.write("broken.json", (space.folder / "tokenizer.json").read_text().replace(old, new))
    message = space.error("diff_vocab --vocab_1 broken.json --vocab_2 tokenizer.json")
    assert "broken.json: " in message
    assert cause in message


def test_every_kind_of_command_takes_one(space):
    space.write("corpus.txt", documents())
    space.write("table.tsv", table(8))
    space.write("words.txt", "fox\tred fox\n")
    space.run("build_vocab --corpus_path corpus.txt --delimiter bpe --output_path tokenizer.json")
    space.run("build_vocab --corpus_path corpus.txt --delimiter bpe --output_path small.json --vocab_size 270")
    tokenizer, config = load(), space.config(target=["mlm"], data_processor="mlm")
    counts = space.run("diff_vocab --vocab_1 tokenizer.json --vocab_2 small.json").out
    assert f"vocab_1: {len(tokenizer)}\nvocab_2: 270\n" in counts

    flags = "--vocab_path tokenizer.json --data_processor mlm --whole_word_masking"
    space.run(f"preprocess --corpus_path corpus.txt {flags}")
    space.run(
        f"pretrain --dataset_path dataset.pt --config_path {config} {flags} --output_model_path m --total_steps 1"
    )
    flags = "--pretrained_model_path m-1 --vocab_path tokenizer.json --epochs_num 1"
    space.run(f"finetune classifier {flags} --train_path table.tsv --dev_path table.tsv --output_model_path tuned")
    flags = "--load_model_path m-1 --test_path words.txt --cand_vocab_path small.json --topn 3"
    assert len(space.run(f"topn_words_dep {flags}").out.strip().splitlines()) == 4

    flags = "--old_vocab_path tokenizer.json --new_vocab_path small.json"
    space.run(f"dynamic_vocab_adapter --old_model_path m-1 --new_model_path adapted {flags}")
    adapted = read_checkpoint("adapted")
    assert len(adapted.tensors["embedding.word.embedding.weight"]) == 270
    assert len(json.loads(adapted.about["tokenizer"]["huggingface"])["model"]["vocab"]) == 270

    space.write("old.pt", pickle.dumps(((tokenizer.encode("red\nfox"), 0), 4)))
    assert r"example 0: red\nfox | 4" in space.run("info old.pt --vocab_path tokenizer.json").out
