"""`make env` installs this as `detectron2._C`, in place of the compiled operators, of which GeCo calls none.

Compiled, they would tie the environment to one old pair of Python and PyTorch.
"""

from typing import NoReturn


def get_compiler_version() -> str:
    return "none"


def get_cuda_version() -> str:
    return "none"


def has_cuda() -> bool:
    return False


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"This Detectron2 has no compiled operators, so no {name}. "
        "To build them, delete .venv and run `make env CONDA=`."
    )
