"""A decorator that disables the caller's autocast."""

import functools
from collections.abc import Callable

import torch


def without_autocast[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` with autocast off on the device of its first tensor argument."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        with torch.autocast(first.device.type, enabled=False):
            return function(*args, **kwargs)

    return wrapped
