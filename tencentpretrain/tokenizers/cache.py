"""Text repeats itself, so a tokenizer keeps the ids of the chunks that it has met."""

from collections.abc import Callable, Iterable

_LONGEST_CACHED_CHUNK = 64


class ChunkCache(dict[str, tuple[int, ...]]):
    """This cache is bounded, and unlike functools.lru_cache no dearer than a dict on a hit."""

    def __init__(self, encode: Callable[[str], tuple[int, ...]], capacity: int) -> None:
        self._encode, self._capacity = encode, capacity

    def __missing__(self, chunk: str) -> tuple[int, ...]:
        if len(self) >= self._capacity:
            self.clear()
        ids = self._encode(chunk)
        if len(chunk) <= _LONGEST_CACHED_CHUNK:
            self[chunk] = ids
        return ids

    def ids_of(self, chunks: Iterable[str]) -> list[int]:
        """Return the ids of the chunks, end to end."""
        ids: list[int] = []
        for chunk in chunks:
            ids += self[chunk]
        return ids
