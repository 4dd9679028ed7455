"""A packed matrix on a GPU. Each Triton kernel must first equal the plain path, which otherwise takes over."""

import warnings
from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor

from refzoo.fast.matrices import Matrix
from refzoo.ops.blocks import FORMATS, dequantize

KINDS = (*FORMATS, "F16", "BF16")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
GROUP = 16  # The kernels read this many weights together.
LARGEST_BATCH = 8  # The product reads the weights again for each row of x, so for more they are unpacked once.
CHECKED_ROWS = 67  # They fill no whole number of tiles.
SUMMING_ERROR = 1e-5  # of Σ |x| · |w|

# Whether each compiled kernel has passed: by type, columns and device, and for a product the dtype of x.
_verdicts: dict[tuple[str, int, torch.device, torch.dtype | None], bool] = {}


class GpuMatrix(Matrix):
    values_in_a_piece = 2**25  # A GPU gains from few and large products.

    @property
    def has_kernel(self) -> bool:
        return self.kind in KINDS and self.columns % GROUP == 0

    @property
    def fits_a_graph(self) -> bool:
        own = (self.kind, self.columns, self.device)
        return self.has_kernel and all(passed for (*key, _), passed in _verdicts.items() if tuple(key) == own)

    def unpacked(self, blocks: Tensor) -> Tensor:
        if len(blocks) and self._may_use(None, self._unpacking_agrees):
            return torch.ops.refzoo.unpack(blocks, self.columns, self.kind)
        return super().unpacked(blocks)

    def _product(self, x: Tensor) -> Tensor:
        is_for_kernel = 0 < len(x) <= LARGEST_BATCH and x.dtype in KERNEL_DTYPES
        if is_for_kernel and self._may_use(x.dtype, lambda: self._product_agrees(x.dtype)):
            return torch.ops.refzoo.packed_product(self.parts[0], x.contiguous(), self.kind)
        return super()._product(x)

    def _may_use(self, dtype: torch.dtype | None, agrees: Callable[[], bool]) -> bool:
        if not self.has_kernel:
            return False
        key = (self.kind, self.columns, self.device, dtype)
        if key not in _verdicts:
            fault = _fault(agrees)
            if fault:
                effect = "so its matrices are unpacked by PyTorch at every step, which is very slow"
                warnings.warn(f"the Triton kernel for {self.kind} {fault}, {effect}", stacklevel=2)
            _verdicts[key] = not fault
        return _verdicts[key]

    def _unpacking_agrees(self) -> bool:
        blocks = self.parts[0][:CHECKED_ROWS]
        plain = dequantize(blocks, self.kind).float()
        return torch.equal(torch.ops.refzoo.unpack(blocks, self.columns, self.kind), plain)

    def _product_agrees(self, dtype: torch.dtype) -> bool:
        blocks = self.parts[0][:CHECKED_ROWS]
        weights = dequantize(blocks, self.kind).double()
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(2, self.columns, generator=generator, device="cpu").to(self.device, dtype)
        plain = x.double() @ weights.T
        formats = torch.finfo(dtype)
        rounding = formats.eps * (plain.abs() + formats.tiny) + SUMMING_ERROR * (x.double().abs() @ weights.abs().T)
        return bool(((torch.ops.refzoo.packed_product(blocks, x, self.kind) - plain).abs() <= rounding).all())


def _fault(agrees: Callable[[], bool]) -> str | None:
    try:
        import_module(".kernels", __package__)  # This imports Triton, and defines the operators.
        return None if agrees() else "disagrees with the plain path"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton may be absent, lack a C compiler or not know this GPU, each with its own error.
        last_line = f"{error}".strip().rpartition("\n")[2]
        return f"cannot run ({type(error).__name__}: {last_line})"
