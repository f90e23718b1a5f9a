"""Tables from a name in a config to the part that it stands for."""

from collections.abc import Mapping
from typing import TypeVar

from tencentpretrain.errors import InputError

Part = TypeVar("Part")


class Registry(dict[str, Part]):
    """Maps names to parts. A missing key is the user's mistake, and is answered with the choices."""

    def __init__(self, setting: str, parts: Mapping[str, Part]) -> None:
        super().__init__(parts)
        self.setting = setting

    def __missing__(self, name: str) -> Part:
        raise InputError(f"{self.setting} {name!r} is not available; choose from {', '.join(self)}")
