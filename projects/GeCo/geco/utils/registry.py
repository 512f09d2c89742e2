"""Registry lookup, and the import of user modules that register components."""

import importlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from detectron2.utils.registry import Registry

from geco.errors import GeCoError

IMPORTED_MODULES: list[str] = []  # recorded by `import_modules`, for child processes


def get_registered(registry: Registry, name: str, key: str, base_class: type = object) -> Any:
    """Return the component `name`, which is the value of config `key` and must subclass `base_class`."""
    valid_names = [
        registered_name
        for registered_name, component in registry
        if base_class is object or (isinstance(component, type) and issubclass(component, base_class))
    ]
    if name in valid_names:
        return registry.get(name)
    reason = f"is not a subclass of geco.{base_class.__name__}" if name in registry else "is not registered"
    raise GeCoError(
        f"{key} names {name}, which {reason}. Registered names: {', '.join(sorted(valid_names))}. "
        "To use a custom one, import its module first: `--import MODULE` on the command line."
    )


def import_modules(names: Iterable[str]) -> None:
    """Import `.py` files, or modules by name, also from the current directory. No config triggers this."""
    for name in names:
        is_file = name.endswith(".py")
        directory, module = (Path(name).absolute().parent, Path(name).stem) if is_file else (Path.cwd(), name)
        if is_file and not os.path.isfile(name):
            raise GeCoError(f"--import {name}: there is no such file.")
        if str(directory) not in sys.path:
            sys.path.append(str(directory))
        try:
            imported = importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise GeCoError(f"--import {name}: {error}. Pass a module name or a .py file.") from error
        if is_file and not os.path.samefile(imported.__file__ or "", name):
            raise GeCoError(f"--import {name}: another module is called {module}. Rename the file.")
        if name not in IMPORTED_MODULES:
            IMPORTED_MODULES.append(name)
