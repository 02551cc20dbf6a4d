"""Kernel launches that `torch.compile` calls without looking inside."""

from collections.abc import Callable
from typing import Any

import torch


def operator[**P, R](
    name: str, allocate: Callable[..., Any]
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a launch as a custom operator. `allocate` makes its results from its arguments.

    Outside the compiler it is called directly: the dispatcher's Python costs more than a small
    kernel does.
    """

    def register(launch: Callable[P, R]) -> Callable[P, R]:
        op: Any = torch.library.custom_op(f"gwkernels::{name}", launch, mutates_args=())
        op.register_fake(allocate)

        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return (op if torch.compiler.is_compiling() else launch)(*args, **kwargs)

        return call

    return register
