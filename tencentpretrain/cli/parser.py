"""Build a command's flags from its config dataclasses."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from tencentpretrain.config.options import REQUIRED, Config, Option, options_of
from tencentpretrain.errors import InputError, suggest

_EPILOG = "Any switch is turned off by --no_<name>. The original's other flags are accepted, or refused with a reason."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def parse_flags(program: str, summary: str, kinds: Sequence[type[Config]], arguments: Sequence[str]) -> dict[str, Any]:
    """Only the typed flags, since one that is typed beats the config file even at its default value."""
    usage = f"{program} [flags]"
    parser = _Parser(program, usage, summary, _EPILOG, argument_default=argparse.SUPPRESS)
    flags = []
    for kind in kinds:
        group = parser.add_argument_group((kind.__doc__ or "").partition("\n")[0])
        for option in options_of(kind).values():
            # Objects can only be set in a config file, and two groups may share a flag.
            if option.type is not dict and f"--{option.name}" not in flags:
                _add_flag(group, option)
                flags.append(f"--{option.name}")
    typed, unknown = parser.parse_known_args([_with_underscores(argument) for argument in arguments])
    if unknown:
        word = unknown[0].partition("=")[0]
        raise InputError(f"unknown {'flag' if word.startswith('-') else 'argument'} {word}{suggest(word, flags)}")
    return vars(typed)


def _add_flag(group: argparse._ArgumentGroup, option: Option) -> None:
    flag, described = f"--{option.name}", _describe(option)
    if option.type is bool:
        group.add_argument(flag, action="store_true", help=described)
        group.add_argument(f"--no_{option.name}", dest=option.name, action="store_false", help=argparse.SUPPRESS)
        return
    metavar = "|".join(option.choices) or {int: "N", float: "X"}.get(option.type, "PATH" if "path" in flag else "TEXT")
    spellings, nargs = [flag, *(f"--{name}" for name in option.also)], "+" if option.is_list else None
    group.add_argument(*spellings, type=option.type, nargs=nargs, metavar=metavar, help=described)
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
