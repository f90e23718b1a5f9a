"""The terms in which a family of Hugging Face models is described."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tencentpretrain.checkpoint.huggingface.codecs import SAME, Codec, read_activation, write_activation
from tencentpretrain.checkpoint.huggingface.config_keys import TheirConfig
from tencentpretrain.checkpoint.keys import ATTENDED, POOLER, QKV
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.options import as_tuple
from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers import Tokenizer

Values = dict[str, Any]

_ENDINGS = {"gamma": "weight", "beta": "bias"}


class Rule(NamedTuple):
    """A rule pairs a module or a single tensor of theirs with ours that it holds.

    `#` stands for a layer's number, and `^` for the body's prefix.
    """

    theirs: str
    ours: str | tuple[str, ...]
    codec: Codec = SAME


class Link(NamedTuple):
    """A link is a rule spelled out for one tensor of theirs, by its whole name."""

    theirs: str
    ours: tuple[str, ...]
    codec: Codec


class Head(NamedTuple):
    """A head holds the rules for what one of transformers' classes adds to the body."""

    architecture: str  # What follows the family's name in the name of transformers' class.
    rules: Sequence[Rule]


@dataclass(frozen=True)
class Family:
    """A family says what one model_type is in our terms, in tables that serve both import and export."""

    model_type: str
    name: str  # Begins the names of transformers' classes.
    prefix: str  # Of the body's weights, in a model with a head.
    structure: Values
    """Every model of the family has these settings of ours."""
    settings: Mapping[str, str]
    """Maps each attribute of their config to our setting. Attributes that share a setting must be equal."""
    dropouts: Sequence[str]
    """Names their rates. We have one, and read it from the first."""
    body: Sequence[Rule]
    heads: Mapping[str, Head]
    """Maps our target to their head."""
    required: Values = field(default_factory=dict)
    """We can express only one value of these attributes of theirs."""
    harmless: Collection[str] = ()
    """Names their keys that change nothing that we compute, besides those that are harmless in every family."""
    harmless_values: Values = field(default_factory=dict)
    """Gives a value that changes nothing, besides the default, for keys that are otherwise refused."""
    check_tokenizer: Callable[[Any, ModelConfig, Tokenizer], None] = lambda theirs, ours, tokenizer: None
    """Refuses a token id of their config that makes their model treat this tokenizer's texts otherwise than we do."""
    read_more: Callable[[Any], Values] = lambda theirs: {}
    write_more: Callable[[ModelConfig], Values] = lambda ours: {}
    unused: Callable[[ModelConfig], list[str]] = lambda ours: []
    """Returns the parts of their names whose rules do not apply to this model."""
    pooler: str | None = None
    """Names a layer that their bare model has, though only some heads use it."""
    takes_any_size: bool = False
    """Whether their model resizes its positions to each image, so that its processor alone decides the size."""

    @functools.cached_property
    def input_kind(self) -> str:
        """What the family's models read."""
        return ModelConfig(**self.structure).input_kind

    def has_spare_pooler(self, ours: ModelConfig) -> bool:
        """Say whether their model has a pooler that none of our model's heads uses."""
        return self.pooler is not None and all(rule.theirs != self.pooler for rule in self._head_rules(ours))

    def links(self, ours: ModelConfig, names: Iterable[str], prefix: str) -> Iterator[Link]:
        """Spell the rules out for the tensors that our model has."""
        rules = [*self.body, *self._head_rules(ours)]
        if self.pooler:
            rules.append(Rule(self.pooler, POOLER))
        unused = self.unused(ours)
        return (link for link in _spell_out(rules, names, prefix) if not any(part in link.theirs for part in unused))

    def _head_rules(self, ours: ModelConfig) -> list[Rule]:
        return [rule for target in ours.target for rule in self.heads[target].rules]

    def read_config(self, parsed: Any) -> Values:
        """Return our settings for their config, or refuse by name a key that we cannot express."""
        theirs = TheirConfig(parsed)
        ours = self._read_keys(theirs)
        theirs.refuse_unread({*self.harmless, *self.dropouts}, self.harmless_values, generates="lm" in self.heads)
        return ours

    def _read_keys(self, theirs: TheirConfig) -> Values:
        for name, value in self.required.items():
            if (found := getattr(theirs, name, value)) != value:
                raise InputError(f"{name} {found!r} cannot be imported, only {value!r}")
        ours: Values = {"huggingface_type": self.model_type}
        if self.dropouts:
            ours["dropout"] = getattr(theirs, self.dropouts[0])
        first_names: dict[str, str] = {}
        for name, own in self.settings.items():
            value = read_activation(getattr(theirs, name), name) if own == "hidden_act" else getattr(theirs, name)
            first = first_names.setdefault(own, name)
            if ours.setdefault(own, value) != value:
                raise InputError(f"{name} {value} cannot be imported, since {first} is {ours[own]}")
        # A model of images has no vocabulary, and one of two towers has none of these at its top.
        common = {
            "emb_size": ours.get("hidden_size"),
            "vocab_size": getattr(theirs, "vocab_size", 0),
            "unweighted_pooling": True,
            "pad_id": max(0, getattr(theirs, "pad_token_id", None) or 0),
        }
        return common | self.structure | ours | self.read_more(theirs)

    def write_config(self, ours: ModelConfig) -> Values:
        """Return the attributes of their config for our model, without checking that the family fits it."""
        theirs: Values = {"model_type": self.model_type}
        if ours.vocab_size and ours.encoder != "dual":
            theirs |= {"vocab_size": ours.vocab_size, "pad_token_id": ours.pad_id}
        for name, own in self.settings.items():
            theirs[name] = write_activation(ours.hidden_act) if own == "hidden_act" else getattr(ours, own)
        theirs = {name: value for name, value in theirs.items() if value is not None}
        return theirs | dict.fromkeys(self.dropouts, ours.dropout) | self.required | self.write_more(ours)


def require_equal(theirs: Any, first: str, second: str) -> None:
    """Refuse their config if two attributes differ that one setting of ours stands for."""
    if getattr(theirs, first) != getattr(theirs, second):
        raise InputError(f"{first} and {second} can be imported only if they are equal")


def within(theirs: str, ours: str, *rules: Rule) -> list[Rule]:
    """Return the same rules below a prefix on each side."""
    return [
        Rule(theirs + rule.theirs, tuple(ours + name for name in as_tuple(rule.ours)), rule.codec) for rule in rules
    ]


def _spell_out(rules: Sequence[Rule], our_names: Iterable[str], prefix: str) -> Iterator[Link]:
    patterns = [(re.escape(as_tuple(rule.ours)[0]).replace(r"\#", r"(?P<layer>\d+)"), rule) for rule in rules]
    for name in our_names:
        for pattern, rule in patterns:
            if found := re.fullmatch(rf"{pattern}(?:\.(?P<ending>weight|bias|gamma|beta))?", name):
                layer, ending = found.groupdict().get("layer", ""), found["ending"]
                theirs = rule.theirs.replace("#", layer).replace("^", prefix)
                ours = tuple(own.replace("#", layer) for own in as_tuple(rule.ours))
                if ending:
                    theirs += f".{_ENDINGS.get(ending, ending)}"
                    ours = tuple(f"{own}.{ending}" for own in ours)
                yield Link(theirs, ours, rule.codec)


def attention(theirs: str, names: str, ours: str = "self_attn") -> list[Rule]:
    """Return the rules of an attention layer, given their `names` for its query, key, value and output projections."""
    own = (name.removeprefix("self_attn") for name in (*QKV, ATTENDED))
    return within(theirs, ours, *map(Rule, names.split(), own))
