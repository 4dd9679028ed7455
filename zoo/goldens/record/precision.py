"""Turns off PyTorch's faster, less precise modes of float32."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import backends

OPERATIONS: tuple[Any, ...] = (
    backends.cuda.matmul,
    *(getattr(backends.cudnn, name) for name in ("conv", "rnn")),
    *(getattr(backends.mkldnn, name) for name in ("matmul", "conv")),
)


@contextmanager
def true_float32() -> Iterator[None]:
    """Inside the block there is no TF32, which is cuDNN's default, no bfloat16 in oneDNN, and no autocast."""
    with ExitStack() as stack:
        for operation in OPERATIONS:
            stack.callback(_restore, operation, operation.fp32_precision)
        _switch(stack, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")
        _switch(stack, lambda: backends.cudnn.allow_tf32, partial(setattr, backends.cudnn, "allow_tf32"), False)
        for operation in OPERATIONS:
            operation.fp32_precision = "ieee"
        for device_type in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _switch(stack: ExitStack, read: Callable[[], object], write: Callable[..., None], value: object) -> None:
    """Sets one of the older switches, which must agree with the newer ones for PyTorch to read it.

    Where the user has set the newer ones, it cannot be read already, and is left alone.
    """
    with suppress(RuntimeError):
        stack.callback(write, read())
        write(value)


def _restore(operation: Any, precision: str) -> None:
    """A setting that was only inherited from its library goes on inheriting."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
