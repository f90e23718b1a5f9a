"""Cut running text into sentences, in any script."""

from collections.abc import Iterator

from tencentpretrain.errors import import_extra

# The library's time grows faster than the text, and a stray quotation mark can make it join all that follows.
_WINDOW = 4000


def split_sentences(text: str) -> Iterator[str]:
    """Yield the sentences that are not blank, in time that grows only with the length of the text."""
    segment = import_extra("sentencex", "retrieval", "splitting sentences").segment
    start = 0
    while start < len(text):
        window = text[start : start + _WINDOW]
        sentences = [sentence for sentence in segment("en", window) if sentence.strip()]  # Its rules cover Chinese too.
        if start + _WINDOW < len(text) and len(sentences) > 1:  # The last may go on in the next window.
            window = window[: window.rindex(sentences.pop())]
        start += len(window)
        yield from sentences
