"""Build a command's flags from its config dataclasses."""

import argparse
import functools
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NoReturn

from tencentpretrain.config.options import REQUIRED, Config, Option, options_of
from tencentpretrain.errors import InputError, suggest

Groups = dict[str, list[Option]]

_EPILOG = "Any switch is turned off by --no_<name>. The original's other flags are accepted, or refused with a reason."
_FIRST_SCREENS = 50  # Flags.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def parse_flags(program: str, summary: str, kinds: Sequence[type[Config]], arguments: Sequence[str]) -> dict[str, Any]:
    """Return only the typed flags, since one that is typed beats the config file even at its default value."""
    groups = _groups(kinds)
    parser = _parser(program, summary, groups, _EPILOG)
    for at, argument in enumerate(arguments):
        if argument in ("-h", "--help"):
            topic = "".join(arguments[at + 1 : at + 2]).lstrip("-").replace("-", "_")
            shown, epilog = _choose_help(groups, topic)
            _parser(program, summary, shown, epilog).print_help()
            parser.exit()
    flags = [f"--{option.name}" for options in groups.values() for option in options]
    typed, unknown = parser.parse_known_args([_with_underscores(argument) for argument in arguments])
    if unknown:
        word = unknown[0].partition("=")[0]
        raise InputError(f"unknown {'flag' if word.startswith('-') else 'argument'} {word}{suggest(word, flags)}")
    return vars(typed)


def _groups(kinds: Sequence[type[Config]]) -> Groups:
    groups, seen = defaultdict(list), set()
    for kind in kinds:
        for option in options_of(kind).values():
            # Objects can only be set in a config file, and two groups may share a flag.
            if option.type is not dict and option.name not in seen:
                groups[(kind.__doc__ or "").partition("\n")[0]].append(option)
                seen.add(option.name)
    return groups


def _parser(program: str, summary: str, groups: Groups, epilog: str) -> _Parser:
    words = [_metavar(option) for options in groups.values() for option in options if option.is_positional]
    layout = functools.partial(argparse.HelpFormatter, max_help_position=36, width=120)
    usage = " ".join([program, *words, "[flags]"])
    parser = _Parser(
        program, usage, summary, epilog, formatter_class=layout, argument_default=argparse.SUPPRESS, add_help=False
    )
    for title, options in groups.items():
        group = parser.add_argument_group(title)
        for option in options:
            _add_flag(group, option)
    return parser


def _choose_help(groups: Groups, topic: str) -> tuple[Groups, str]:
    """The groups that fit on two screens, all of them, or the flags that mention `topic`."""
    groups = {title: described for title, own in groups.items() if (described := [one for one in own if one.help])}
    if topic == "all":
        return groups, _EPILOG
    if topic:
        found = {
            title: [one for one in own if topic.lower() in f"{title} {one.name} {one.help}".lower()]
            for title, own in groups.items()
        }
        return found, "" if any(found.values()) else f"No flag mentions {topic!r}."
    totals = accumulate(map(len, groups.values()))
    shown = {title: own for (title, own), total in zip(groups.items(), totals, strict=True) if total <= _FIRST_SCREENS}
    rest = "; ".join(title for title in groups if title not in shown)
    return shown, f"More: {rest}. See them with --help WORD, or --help all. {_EPILOG}" if rest else _EPILOG


def _metavar(option: Option) -> str:
    of_text = "PATH" if "path" in option.name else "TEXT"
    return "|".join(option.choices) or {int: "N", float: "X"}.get(option.type, of_text)


def _add_flag(group: argparse._ArgumentGroup, option: Option) -> None:
    flag, described, nargs = f"--{option.name}", _describe(option), "+" if option.is_list else None
    if option.is_positional:
        group.add_argument(option.name, nargs=nargs, metavar=_metavar(option), help=described)
        return
    if option.type is bool:
        group.add_argument(flag, action="store_true", help=described)
        group.add_argument(f"--no_{option.name}", dest=option.name, action="store_false", help=argparse.SUPPRESS)
        return
    spellings = [flag, *(f"--{name}" for name in option.also)]
    group.add_argument(*spellings, type=option.type, nargs=nargs, metavar=_metavar(option), help=described)
    if option.name == "precision":
        group.add_argument("--fp16", dest="precision", action="store_const", const="fp16", help="--precision fp16")


def _describe(option: Option) -> str:
    if not option.help:
        return argparse.SUPPRESS
    text = option.help.replace("%", "%%")
    if option.default is REQUIRED:
        return f"{text} (required)"
    if option.default in (None, ()) or option.type is bool:
        return text
    return f"{text} (default: {' '.join(map(str, option.default)) if option.is_list else option.default})"


def _with_underscores(argument: str) -> str:
    """Megatron's users type --seq-length."""
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"
