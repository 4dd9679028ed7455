"""Float32 that is float32, whatever PyTorch has been allowed for speed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Protocol, cast

import torch
from torch import backends


class _Operation(Protocol):
    fp32_precision: str


@contextmanager
def true_float32() -> Iterator[None]:
    """Inside the block there is no TF32, which is cuDNN's default, no bfloat16 in oneDNN, and no autocast."""
    with ExitStack() as stack:
        operations = _operations()
        for operation in operations:
            stack.callback(_restore, operation, operation.fp32_precision)
        _switch(stack, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")
        _switch(stack, lambda: backends.cudnn.allow_tf32, partial(setattr, backends.cudnn, "allow_tf32"), False)
        for operation in operations:
            operation.fp32_precision = "ieee"
        for device_type in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _operations() -> list[_Operation]:
    by_library = ((backends.cuda, ["matmul"]), (backends.cudnn, ["conv", "rnn"]), (backends.mkldnn, ["matmul", "conv"]))
    return [cast(_Operation, getattr(library, name)) for library, names in by_library for name in names]


def _switch(stack: ExitStack, read: Callable[[], object], write: Callable[..., None], value: object) -> None:
    """Sets one of the older switches, which must agree with the newer ones for PyTorch to read it.

    Where the user has set the newer ones, it cannot be read already, and is left alone.
    """
    with suppress(RuntimeError):
        stack.callback(write, read())
        write(value)


def _restore(operation: _Operation, precision: str) -> None:
    """A setting that was only inherited from its library goes on inheriting."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
