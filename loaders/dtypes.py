"""The floating-point types, and how people and files spell them."""

import torch

from refzoo.ops.errors import RefzooError

DType = torch.dtype | str
# Each type's name in GGUF and safetensors. PyTorch's own name and this one with "FP" for "F" are accepted too.
KINDS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.float64: "F64"}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def find_dtype(spelt: object) -> torch.dtype | None:
    """The dtype that "float16", "fp16", "F16" or torch.float16 means, if any."""
    plain = str(spelt).lower().removeprefix("torch.").replace("fp", "f")
    return next((dtype for dtype, kind in KINDS.items() if plain in (dtype_name(dtype), kind.lower())), None)


def parse_dtype(spelt: DType) -> torch.dtype:
    dtype = find_dtype(spelt)
    if dtype is None:
        raise RefzooError(f"the dtype must be float32, bfloat16, float16 or float64, not {spelt}")
    return dtype
