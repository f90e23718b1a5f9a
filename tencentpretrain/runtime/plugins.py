"""Import the modules that --plugins names."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from tencentpretrain.errors import InputError
from tencentpretrain.files.text import check_file


def import_plugins(names: Iterable[str]) -> None:
    """The only place where a user's code runs, and only a typed flag leads here."""
    for name in names:
        folder, module = (check_file(name).parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
        if not module or module.startswith("."):
            raise InputError(f"--plugins {name!r}: is neither the name of a module nor a .py file")
        if (entry := str(folder.resolve())) not in sys.path:
            sys.path.append(entry)
        try:
            imported = importlib.import_module(module)
        except (ImportError, SyntaxError) as error:
            raise InputError(f"--plugins {name}: {error}") from error
        if name.endswith(".py") and not (imported.__file__ and Path(name).samefile(imported.__file__)):
            raise InputError(f"--plugins {name}: another module is already called {module}; rename the file")
