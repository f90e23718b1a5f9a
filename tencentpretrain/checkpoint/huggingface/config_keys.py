"""Every key of their config is honoured, known to be harmless, or refused by name.

A key is honoured if the family reads it. One that transformers itself never reads cannot change a result, and passes.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

from tencentpretrain.errors import InputError

_HARMLESS = frozenset(
    {
        # How transformers runs a model, and what else it returns.
        *("transformers_version", "dtype", "return_dict", "output_hidden_states", "use_cache"),
        *("chunk_size_feed_forward", "is_encoder_decoder"),
        # How weights were first drawn.
        *("initializer_range", "initializer_factor", "initializer_cutoff_factor", "init_std", "logit_scale_init_value"),
        # These act only in training, where we have one rate.
        *("classifier_dropout", "classifier_dropout_prob", "activation_dropout", "attention_dropout"),
        *("encoder_layerdrop", "decoder_layerdrop"),
        # These are read with the heads and with the tokenizer.
        *("architectures", "id2label", "label2id", "problem_type", "tie_word_embeddings"),
        *("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "decoder_start_token_id"),
        "forced_eos_token_id",  # It ends a text at the length limit, as we do without it.
    }
)
_ABSENT = object()
# No config class declares these, but code that all models share reads them. Each has the value that does nothing.
_UNDECLARED = {"is_causal": _ABSENT, "configuration_files": None}
# Its cache for generation reads these, and then forgets tokens or layers.
_OF_THE_CACHE = dict.fromkeys(("sliding_window", "attention_chunk_size", "layer_types", "kv_sharing_modes"))


class TheirConfig:
    """Stands for one of transformers' configs, and remembers which keys were read."""

    def __init__(self, config: Any, path: str = "") -> None:
        if getattr(config, "is_heterogeneous", False):
            raise InputError(f"{path}per_layer_config cannot be imported, since all our layers are alike")
        self._config, self._path = config, path
        self._read: set[str] = set()
        self._nested = {name: TheirConfig(getattr(config, name), f"{path}{name}.") for name in config.sub_configs}

    def __getattr__(self, name: str) -> Any:
        self._read.add(name)
        return self._nested[name] if name in self._nested else getattr(self._config, name)

    def refuse_unread(self, harmless: Collection[str], harmless_values: Mapping[str, Any], generates: bool) -> None:
        """Refuse a key that was not read, unless it has its default or is harmless. Nested keys have dotted names."""
        defaults = _UNDECLARED | {field.name: field.default for field in dataclasses.fields(self._config)}
        if generates:
            defaults = _OF_THE_CACHE | defaults
        for name, default in defaults.items():
            key, value = self._path + name, getattr(self._config, name, default)
            if name in self._read or name in _HARMLESS or key in harmless or self._changes_nothing(name, value):
                continue
            if value not in (default, harmless_values.get(key, default)):
                raise InputError(f"{key} {value!r} cannot be imported")
        for nested in self._nested.values():
            nested.refuse_unread(harmless, harmless_values, generates)

    def _changes_nothing(self, name: str, value: Any) -> bool:
        if name == "layer_types":
            return isinstance(value, list) and all(kind == "full_attention" for kind in value)
        if name in ("sliding_window", "attention_chunk_size") and isinstance(value, int):
            return value >= getattr(self._config, "max_position_embeddings", math.inf)
        return False
