"""The words that BM25 matches: lower case, without stop words, and stemmed where the language has a stemmer."""

import functools
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from tencentpretrain.data.matches import key_of
from tencentpretrain.errors import InputError, import_extra, suggest

# Where no spaces divide the words, each character and each pair of them counts as one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_STOP_WORD_LISTS = {
    "english": "STOPWORDS_EN",
    **{name: f"STOPWORDS_{name.upper()}" for name in ("dutch", "french", "german", "italian", "norwegian")},
    **{name: f"STOPWORDS_{name.upper()}" for name in ("portuguese", "russian", "spanish", "swedish", "turkish")},
}
_SAMPLED_WORDS = 20_000
_LEAST_STOP_SHARE = 0.15


class Terms:
    """Turns texts into the keys of their terms. An index stores the language and its stop words."""

    def __init__(self, language: str, stop_words: Iterable[str]) -> None:
        self.language, self._stop_words = language, frozenset(stop_words)
        self._stemmer = None
        if language != "none":
            library = import_extra("Stemmer", "retrieval", "BM25")
            if language not in (known := library.algorithms()):
                raise InputError(f"--language {language}: has no stemmer{suggest(language, known)} (none needs none)")
            self._stemmer = library.Stemmer(language)
        self._key = functools.lru_cache(1 << 15)(self._key_of)

    @classmethod
    def of_language(cls, language: str, texts: Iterable[str]) -> "Terms":
        """Take the usual stop words. For `auto`, the first of the texts show the language."""
        lists = import_extra("bm25s.stopwords", "retrieval", "BM25")
        stop_words = {name: frozenset(getattr(lists, attribute)) for name, attribute in _STOP_WORD_LISTS.items()}
        if language == "auto":
            # The short list of English would lose to the long ones of other languages.
            language = _likeliest_language(texts, stop_words | {"english": frozenset(lists.STOPWORDS_EN_PLUS)})
        return cls(language, stop_words.get(language, ()))

    def to_dict(self) -> dict[str, Any]:
        """Return the arguments that make the same again."""
        return {"language": self.language, "stop_words": sorted(self._stop_words)}

    def keys(self, text: str) -> list[int]:
        """Return a key for each term of the text."""
        words = words_of(text)
        if not text.isascii():
            words += _patterns()[1].findall(unicodedata.normalize("NFKC", text))
        return [key for key in map(self._key, words) if key is not None]

    def _key_of(self, word: str) -> int | None:
        if word in self._stop_words or (len(word) == 1 and word.isalpha() and word.isascii()):
            return None
        return key_of((self._stemmer.stemWord(word) if self._stemmer else word).encode())


def words_of(text: str) -> list[str]:
    """Return all words in their order, in lower case."""
    return _patterns()[0].findall(unicodedata.normalize("NFKC", text).lower())


def holds_phrase(text: str, phrase: Sequence[str]) -> bool:
    """Tell whether the text has these words in a row, whatever the marks between them."""
    return f" {' '.join(phrase)} " in f" {' '.join(words_of(text))} "


@functools.cache
def _patterns() -> tuple[Any, Any]:
    regex = import_extra("regex", "retrieval", "BM25")  # Python's own \w ends a Hindi word at each vowel sign.
    return regex.compile(rf"(?V1)[\w--{_UNSPACED}]+|{_UNSPACED}"), regex.compile(f"(?=({_UNSPACED}{{2}}))")


def _likeliest_language(texts: Iterable[str], stop_words: dict[str, frozenset[str]]) -> str:
    """Without clear signs it is English, whose stemmer leaves other scripts alone."""
    words: list[str] = []
    for text in texts:
        words += words_of(text[:2000])
        if len(words) > _SAMPLED_WORDS:
            break
    counts = {language: sum(word in own for word in words) for language, own in stop_words.items()}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] > _LEAST_STOP_SHARE * len(words) else "english"
