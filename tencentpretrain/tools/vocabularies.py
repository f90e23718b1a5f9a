"""Build a vocabulary from a corpus: count characters or words, or train WordPiece, BPE or SentencePiece."""

import contextlib
import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable

from tencentpretrain.config.data import CorpusConfig, ReadingConfig, VocabularyConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.corpus import LINES, Corpus, CorpusFormat, Row
from tencentpretrain.data.tally import Tally
from tencentpretrain.data.workers import map_corpus
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.tokenizers.base import BERT_SPECIALS
from tencentpretrain.tokenizers.bpe_training import count_chunks, train_bpe_on_counts
from tencentpretrain.tokenizers.sentence_piece_training import sample_lines, train_sentencepiece
from tencentpretrain.tokenizers.simple import CharTokenizer, SpaceTokenizer
from tencentpretrain.tokenizers.word_piece import CHUNK, split_chunk

logger = logging.getLogger(__name__)

_ANY_TEXT = dataclasses.replace(
    LINES, optional=("text", "instruction", "input", "output", "source", "target", "text_a", "text_b")
)
_DEFAULT_SUBWORDS = 30000
_SPECIALS = [BERT_SPECIALS[role] for role in ("pad", "unk", "cls", "sep", "mask")]
# Counted vocabularies begin as Google's do.
_RESERVED = [_SPECIALS[0], *(f"[unused{number}]" for number in range(1, 100)), *_SPECIALS[1:]]


def build_vocabulary(settings: Settings) -> None:
    """Write a vocabulary or a SentencePiece model for a corpus, by the method that --delimiter names."""
    config, reading = settings.build(VocabularyConfig), settings.build(ReadingConfig)
    tally = Tally(reading.skip_bad_rows)
    corpus = Corpus(settings.build(CorpusConfig), reading, _corpus_format(reading), tally)
    settings.log_needless()
    sentinels = [f"<extra_id_{number}>" for number in range(config.sentinels_num)]
    if config.delimiter == "sentencepiece":
        content, size = _train_sentencepiece(corpus, config, sentinels)
    elif config.delimiter == "bpe":
        content, size = _train_bpe(corpus, config)
    else:
        build = _train_wordpiece if config.delimiter == "wordpiece" else _count_tokens
        tokens = build(corpus, config, sentinels) + sentinels
        if config.vocab_size and len(tokens) > config.vocab_size:
            raise InputError(f"--vocab_size {config.vocab_size} is too small: this corpus needs {len(tokens)} or more")
        content, size = "".join(f"{token}\n" for token in tokens).encode(), len(tokens)
    with write_atomically(config.output_path) as file:
        file.write(content)
    tally.warn_of_losses(corpus.name)
    logger.info("Wrote %s: %d tokens, from %d lines (%d skipped)", config.output_path, size, tally.read, tally.skipped)


def _corpus_format(reading: ReadingConfig) -> CorpusFormat:
    """Read the columns that flags name, or else those of every objective."""
    flags = {"text": reading.text_column, "text_b": reading.text_b_column, "output": reading.label_column}
    named = [column for column, name in flags.items() if name is not None]
    return dataclasses.replace(LINES, optional=tuple(dict.fromkeys(["text", *named]))) if named else _ANY_TEXT


def _count_tokens(corpus: Corpus, config: VocabularyConfig, sentinels: list[str]) -> list[str]:
    split = CharTokenizer.split if config.delimiter == "char" else SpaceTokenizer.split
    taken = {*_RESERVED, *sentinels}
    counts = _count(corpus, split, config.workers_num)
    frequent = (token for token, count in counts.most_common() if count >= config.min_count)
    tokens = [token for token in frequent if token not in taken and _fits_a_line(token)]
    room = max(1, config.vocab_size - len(taken)) if config.vocab_size else len(tokens)
    return _RESERVED + tokens[:room]


def _fits_a_line(token: str) -> bool:
    """A vocabulary line ends at the token's first white space, so it must have none, or nothing else."""
    return token.split() == [token] or (token.isspace() and not set(token) & set("\r\n"))


def _train_wordpiece(corpus: Corpus, config: VocabularyConfig, sentinels: list[str]) -> list[str]:
    import tokenizers

    words: Counter[str] = Counter()
    for chunk, count in _count(corpus, CHUNK.findall, config.workers_num).items():
        for word in split_chunk(chunk, config.do_lower_case == "true"):
            words[word] += count
    # The trainer would number these in hash order, and break ties by number. Listing them makes it reproducible.
    alphabet = sorted({char for word in words for char in word})
    continuations = sorted({f"##{char}" for word in words for char in word[1:]})
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=max(1, (config.vocab_size or _DEFAULT_SUBWORDS) - len(sentinels)),
        min_frequency=config.min_count,
        special_tokens=_SPECIALS + alphabet + continuations,
        show_progress=False,
    )
    learner = tokenizers.Tokenizer(tokenizers.models.WordPiece())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    repeats = ((word, min(1000, count - done)) for word, count in words.items() for done in range(0, count, 1000))
    learner.train_from_iterator((f"{word} " * count for word, count in repeats), trainer)
    ids = learner.get_vocab()
    return sorted(ids, key=ids.__getitem__)


def _train_bpe(corpus: Corpus, config: VocabularyConfig) -> tuple[bytes, int]:
    import tokenizers

    with contextlib.closing(map_corpus(corpus, _count_bpe_block, config.workers_num)) as results:
        blocks, size = (counts for _, counts in results), config.vocab_size or _DEFAULT_SUBWORDS
        content = train_bpe_on_counts(blocks, size, config.sentinels_num, config.min_count)
    _check_not_empty(corpus)
    return content.encode(), tokenizers.Tokenizer.from_str(content).get_vocab_size()


def _count_bpe_block(rows: list[Row]) -> Counter[str]:
    return count_chunks(text for row in rows for text in row.cells.values())


def _train_sentencepiece(corpus: Corpus, config: VocabularyConfig, sentinels: list[str]) -> tuple[bytes, int]:
    import sentencepiece

    lines = sample_lines(text for row in corpus for text in row.cells.values())
    _check_not_empty(corpus)
    try:
        model = train_sentencepiece(lines, config.vocab_size or _DEFAULT_SUBWORDS, sentinels, config.workers_num)
    except InputError as error:
        raise InputError(f"{corpus.name}: {error}") from error
    return model, sentencepiece.SentencePieceProcessor(model_proto=model).get_piece_size()


def _count(corpus: Corpus, split: Callable[[str], list[str]], processes: int) -> Counter[str]:
    """Count the corpus's tokens. Equal counts stay in order of first appearance."""
    counts: Counter[str] = Counter()
    with contextlib.closing(map_corpus(corpus, functools.partial(_count_block, split), processes)) as results:
        for _, block_counts in results:
            counts.update(block_counts)
    _check_not_empty(corpus)
    return counts


def _count_block(split: Callable[[str], list[str]], rows: list[Row]) -> Counter[str]:
    return Counter(token for row in rows for text in row.cells.values() for token in split(text))


def _check_not_empty(corpus: Corpus) -> None:
    if corpus.tally.read == corpus.tally.dropped:
        raise InputError(f"{corpus.name}: holds no text; expected {LINES.description}")
