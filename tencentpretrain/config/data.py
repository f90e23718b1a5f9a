"""Settings of tokenizers, corpora and the examples drawn from them."""

from functools import partial
from pathlib import Path

from tencentpretrain.config.options import MAX_PROCESSES, MAX_SEED, REQUIRED, Config, option
from tencentpretrain.errors import InputError
from tencentpretrain.files.text import TextFile

_NO_CODES = "only training beit and dalle, and generating with the latter, use an image tokenizer"
_SPAN = {"span_masking": True}
_fixed = partial(option, fixed_by_dataset=True)


class TokenizerConfig(Config):
    """Tokenizer (datasets and checkpoints carry their own)"""

    tokenizer: str = option("bert", "kind of tokenizer, such as bert, char or space")
    vocab_path: str | None = option(
        None, "a tokenizer.json, a text file with a token per line, a checkpoint or hf:NAME"
    )
    merges_path: str | None = option(None, "merges of the bpe tokenizer", when={"tokenizer": "bpe"})
    spm_model_path: str | None = option(None, "SentencePiece model, in place of a vocabulary")
    do_lower_case: str = option("true", "lower-case and strip accents", choices=("true", "false"))
    special_tokens_map: str | None = option(None, "JSON file that names the special tokens, if they are unusual")


class TargetTokenizerConfig(Config):
    """Target-side tokenizer of mt"""

    tgt_tokenizer: str = option("bert", "as --tokenizer")
    tgt_vocab_path: str | None = option(None, "as --vocab_path")
    tgt_merges_path: str | None = option(None, "as --merges_path", when={"tgt_tokenizer": "bpe"})
    tgt_spm_model_path: str | None = option(None, "as --spm_model_path")
    tgt_do_lower_case: str = option("true", "as --do_lower_case", choices=("true", "false"))
    tgt_special_tokens_map: str | None = option(None, "as --special_tokens_map")


class ImageTokenizerConfig(Config):
    """Image tokenizer of beit and dalle (checkpoints remember theirs)"""

    vqgan_model_path: str | None = option(
        None,
        "from train_image_tokenizer.py, a diffusers VQModel (folder or hf:NAME), or a taming-transformers checkpoint",
        needless=_NO_CODES,
    )
    vqgan_config_path: str | None = option(
        None, "the YAML file of a taming-transformers checkpoint", needless=_NO_CODES
    )


class EncodingConfig(Config):
    """Reading text"""

    encoding: str | None = option(None, "encoding of the files that are not Unicode, in place of detection")
    lone_cr: str = option(
        "auto",
        "what a CR with no LF is; auto takes it for a line end only where all lines end so",
        choices=("auto", "space", "line_end"),
    )

    def open(self, path: str | Path) -> TextFile:
        """Open a text file as these settings ask."""
        try:
            "".encode(self.encoding or "utf-8")  # Unlike a lookup, this refuses codecs that are not for text.
        except (LookupError, ValueError):
            raise InputError(f"--encoding {self.encoding}: no such encoding") from None
        return TextFile(path, self.encoding, self.lone_cr)


class ReadingConfig(EncodingConfig):
    """Reading text"""

    text_column: str | None = option(None, "column of the text (default: text_a, or else text, content or sentence)")
    text_b_column: str | None = option(None, "column of the second text, or of the target (default: text_b)")
    label_column: str | None = option(None, "column of the label (default: label, or else category)")
    skip_bad_rows: bool = option(False, "count and skip unreadable rows instead of stopping")
    literal_quotes: str = option(
        "auto", "whether a table's quotation marks are text, and enclose no cells", choices=("auto", "true", "false")
    )


class EmptyRowsConfig(Config):
    """Reading text"""

    empty_rows: str = option(
        "auto",
        "whether blank rows of --test_path get an output; auto keeps those within a table of one column",
        choices=("auto", "keep", "skip"),
    )


class DataConfig(Config):
    """Examples (stored in the dataset)"""

    data_processor: str = _fixed("bert", "objective, such as bert, mlm or lm")
    seq_length: int = _fixed(128, "most tokens in an example", minimum=2)
    tgt_seq_length: int = _fixed(128, "most tokens on the decoder's side", minimum=3)
    full_sentences: bool = _fixed(False, "join lines, so that every row is full")
    sentence_selection_strategy: str = _fixed("lead", "which sentences gsg hides", choices=("lead", "random"))
    unescape_newlines: bool = _fixed(False, "llm_sft reads a backslash and an n as a line end, as the original does")
    short_seq_prob: float = option(0.1, "share of sentence pairs that aim at a shorter length", minimum=0, maximum=1)
    isolate_documents: bool = option(
        False, "in a full row, no token sees another document", when={"full_sentences": True}
    )
    mask_prob: float = option(
        0.15, "share of the tokens to mask in training; validation keeps 0.15", minimum=0.001, maximum=1
    )
    whole_word_masking: bool = option(False, "mask whole words")
    span_masking: bool = option(False, "mask spans of tokens")
    span_geo_prob: float = option(0.2, "chance that a span ends at each token", minimum=1e-6, maximum=1, when=_SPAN)
    span_max_length: int = option(10, "longest span", minimum=1, when=_SPAN)
    query_in_block_prob: float = option(0.1, "chance that ict leaves the query in its block", minimum=0, maximum=1)
    use_one_sent_docs: bool = _fixed(False, "ict also takes documents and blocks of one sentence")
    mask_same_document: bool = option(False, "other blocks of an ict query's document are no negatives")


class CorpusConfig(Config):
    """Corpus"""

    corpus_path: tuple[str, ...] = option(
        REQUIRED, "text, JSON, CSV, Parquet, Arrow or .xlsx files, or folders of them"
    )
    file_as_document: bool = option(
        False, "read each file whole, with its line ends, as one text: for code or Markdown"
    )
    json_format_corpus: bool = option(False, "read JSON Lines even where the name and first line do not show it")
    max_text_bytes: int | None = option(
        None,
        "read about this much text, from the start of each file in proportion to its size",
        minimum=1,
        maximum=1e15,
    )
    titles: bool = option(False, "for ict, the first line of each document is its title")


class FolderConfig(Config):
    """Folders of images"""

    classes_fraction: float = option(1.0, "use this share of the classes", minimum=0, maximum=1)
    data_per_class_fraction: float = option(1.0, "and of each class's training images", minimum=0, maximum=1)


class PreprocessConfig(Config):
    """Preprocessing"""

    dataset_path: str = option("dataset.pt", "dataset to write", writes="file")
    processes_num: int = option(
        1, "tokenizing processes; the dataset does not depend on it", minimum=1, maximum=MAX_PROCESSES
    )
    seed: int = option(
        7, "seed of gsg's random selection; all else is drawn during training", minimum=0, maximum=MAX_SEED
    )
    dup_factor: int = option(
        5, "how many random selections gsg stores; all else is drawn in every epoch", minimum=1, maximum=10_000
    )
    deduplicate: bool = option(False, "drop each document whose text repeats an earlier one's")
    dynamic_masking: bool = option(False, needless="masking is always dynamic")
    docs_buffer_size: int = option(100000, needless="preprocessing streams, and pairs draw on all documents")


class VocabularyConfig(Config):
    """Vocabulary"""

    output_path: str = option(REQUIRED, "vocabulary, tokenizer.json or SentencePiece model to write", writes="file")
    delimiter: str = option(
        REQUIRED,
        "count characters or words, or train subwords",
        choices=("char", "space", "wordpiece", "bpe", "sentencepiece"),
    )
    vocab_size: int | None = option(
        None, "most entries (default: 30000 subwords, or all that are counted)", minimum=8, maximum=100_000_000
    )
    min_count: int = option(
        1, "leave out rarer tokens", minimum=1, when={"delimiter": ("char", "space", "wordpiece", "bpe")}
    )
    do_lower_case: str = option(
        "true", "lower-case and strip accents", choices=("true", "false"), when={"delimiter": "wordpiece"}
    )
    sentinels_num: int = option(
        0, "add <extra_id_0> and so on, which the t5 objective needs", minimum=0, maximum=1_000_000
    )
    workers_num: int = option(1, "counting processes, or SentencePiece's threads", minimum=1, maximum=MAX_PROCESSES)
