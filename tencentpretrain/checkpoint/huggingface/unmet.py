"""Find the keys of a Hugging Face file that we can neither honour nor ignore."""

import json
from collections.abc import Collection, Mapping
from typing import Any


def unmet_keys(theirs: Mapping[str, Any], known: Collection[str], required: Mapping[str, Any]) -> list[str]:
    """Spell, with its value, each key that differs from its `required` value, or that is set and not `known`."""
    unmet = []
    for key, value in theirs.items():
        differs = key in required and value not in (None, required[key])
        is_unknown = key not in required and key not in known
        if differs or (is_unknown and value):
            unmet.append(spell(key, value))
    return unmet


def spell(key: str, value: Any) -> str:
    """Spell a key with its value, for a message."""
    return f"{key} {json.dumps(value)[:80]}"
