"""Ask charset-normalizer how a text file is encoded."""

import logging
from pathlib import Path

from charset_normalizer import from_bytes

logger = logging.getLogger(__name__)

_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_LEGACY = ["gb18030", "cp950", "cp1252"]  # cp950 is Big5 as Windows writes it.


def detect_encoding(path: Path, sample: bytes, declared: str | None) -> str:
    """Return the sample's encoding. `declared` (--encoding) serves the files that do not show themselves as Unicode."""
    # Without the threshold, what does not look like prose, such as a vocabulary, is not taken for UTF-8.
    matches = from_bytes(sample, cp_isolation=_UNICODE + _LEGACY, threshold=100, preemptive_behaviour=False)
    if b"\0" not in sample and any("utf_8" in match.could_be_from_charset for match in matches):
        return "utf-8"
    best = matches.best()
    if best and (best.bom or best.encoding == "utf_8"):
        return best.encoding
    if declared or not best:
        return declared or "utf-8"  # The reader names the first line that does not fit.
    logger.warning("%s: is not UTF-8; reading as %s. If that is wrong, give --encoding", path, best.encoding)
    return best.encoding
