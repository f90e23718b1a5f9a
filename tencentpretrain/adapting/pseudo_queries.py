"""Queries that a corpus supplies by itself: its titles and its sentences."""

import itertools
import random
import re
from collections.abc import Sequence
from typing import NamedTuple

from tencentpretrain.data.cutting import Passage
from tencentpretrain.data.prose import split_sentences
from tencentpretrain.retrieval.terms import words_of

_HEADINGS = re.compile(r"\A(\s*(#{1,6} .*|.+\n(=+|-+) *$))+", re.MULTILINE)
_FEWEST_WORDS = 4
_TITLE_SHARE = 0.3
_CROP_SENTENCES = 2  # Short texts make many more pairs in the same time.


class Pieces(NamedTuple):
    """A passage in parts, of which each could be a query for the others."""

    title: str
    sentences: list[str]

    @classmethod
    def of(cls, passage: Passage) -> "Pieces":
        """A short sentence joins the one before it. A lone one is halved."""
        sentences: list[str] = []
        body = _HEADINGS.sub("", passage.text) if passage.title else passage.text  # They would give the title away.
        for sentence in (" ".join(one.split()) for one in split_sentences(body)):
            if sentences and min(len(words_of(sentence)), len(words_of(sentences[-1]))) < _FEWEST_WORDS:
                sentences[-1] += f" {sentence}"
            else:
                sentences.append(sentence)
        if len(sentences) == 1 and len(words_of(text := sentences[0])) >= 2 * _FEWEST_WORDS:
            middle = text.find(" ", len(text) // 2, len(text) * 3 // 4)
            middle = len(text) // 2 if middle < 0 else middle
            sentences = [text[:middle], text[middle:].strip()]
        return cls(passage.title, sentences)

    @property
    def title_and_text(self) -> tuple[str, str]:
        """Towers encode this."""
        return self.title, " ".join(self.sentences)

    @property
    def parts(self) -> list[str]:
        """The title is one, if there is any."""
        return [self.title, *self.sentences] if self.title else self.sentences

    @property
    def makes_pairs(self) -> bool:
        """Tell whether there are two parts."""
        return len(self.parts) > 1

    def take_query(self, rng: random.Random) -> tuple[str, "Pieces"]:
        """Return a part, and the passage without it."""
        if self.title and (len(self.sentences) == 1 or rng.random() < _TITLE_SHARE):
            return self.title, Pieces("", self.sentences)
        others = list(self.sentences)
        return others.pop(rng.randrange(len(others))), Pieces(self.title, others)


def training_pairs(passages: Sequence[Pieces], count: int, rng: random.Random) -> list[dict[str, str]]:
    """Pair a query with a crop of the rest of its passage. The passages take turns."""
    pairs = []
    for passage in itertools.islice(itertools.cycle(one for one in passages if one.makes_pairs), count):
        query, rest = passage.take_query(rng)
        parts = rest.parts
        kept = sorted(rng.sample(range(len(parts)), min(len(parts), _CROP_SENTENCES)))
        pairs.append({"question": query, "context": " ".join(parts[at] for at in kept)})
    return pairs


def some_queries(passages: Sequence[Pieces], count: int, rng: random.Random) -> list[tuple[int, str]]:
    """Return up to `count` of all titles and sentences, each after the row of its passage."""
    parts = [(row, part) for row, passage in enumerate(passages) for part in passage.parts]
    return rng.sample(parts, min(count, len(parts)))
