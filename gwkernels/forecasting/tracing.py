"""Keeping torch's compiler out of calls that run the engines, which it cannot trace."""

from collections.abc import Callable
from functools import wraps

import torch


def untraced[**P, R](method: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, but without its slow import where nothing is being compiled."""

    @wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not torch.compiler.is_compiling():
            return method(*args, **kwargs)
        if torch.compiler.is_exporting():
            raise TypeError("a Forecaster cannot be exported: export its module()")
        return torch.compiler.disable(method)(*args, **kwargs)

    return call
