"""What the three wrappers share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from refzoo.loaders.registry import Task
from refzoo.loaders.saving import save
from refzoo.loaders.sources import Source
from refzoo.loaders.stored import Stored
from refzoo.loaders.tokenizer import Tokenizer

from .display import Shown, facts
from .fast.fast_steps import choose_step
from .steps import CachedStep


class Model(Shown):
    """A module with its tokenizer. `refzoo.load` makes one; so can anyone who has both."""

    task: ClassVar[Task]
    fused = True  # on the CPU, decode in compiled code while no hook watches the modules
    cuda_graph = False  # decode with a static cache, as a CUDA graph
    revision: str | None = None  # the commit that a model from the hub was loaded at

    def __init__(
        self, module: Any, tokenizer: Tokenizer, metadata: dict[str, Any] | None = None, source: str = ""
    ) -> None:
        self.module, self.tokenizer, self.metadata, self.source = module, tokenizer, metadata or {}, source
        self.stored: dict[str, Stored] = {}  # where and how the checkpoint holds each weight

    @property
    def config(self) -> Any:
        return self.module.config

    @property
    def name(self) -> str:
        return str(self.metadata.get("name") or Path(self.source).name or self.config.model_type)

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.module.parameters()).dtype

    @property
    def packed(self) -> bool:
        return any(hasattr(module, "pieces") for module in self.module.modules())

    def save(self, path: Source, quant: str | None = None) -> Path:
        """Writes a GGUF if the name ends in .gguf, else a hub folder. With no `quant`, the module's dtype is kept."""
        return save(self.module, self.tokenizer, self.metadata | {"name": self.name}, path, quant)

    def _step(self, lengths: Sequence[int], new_tokens: int, **bound: Any) -> CachedStep:
        return choose_step(self, lengths, new_tokens, **bound)

    def _facts(self) -> dict[str, Any]:
        return {
            "architecture": self.config.model_type,
            "dtype": str(self.dtype).removeprefix("torch."),
            "device": str(self.device),
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {', '.join(self._facts().values())})"

    def _html(self) -> str:
        return facts(
            f"{type(self).__name__}: {self.name}", self._facts() | vars(self.config) | {"tokenizer": self.tokenizer}
        )
