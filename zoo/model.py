"""What the wrappers share."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor

from refzoo.loaders.adapter import Adapter
from refzoo.loaders.checkpoint import BaseName
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.dtypes import dtype_name
from refzoo.loaders.edits import EDITS_LISTED, other_settings
from refzoo.loaders.extras import require_extra
from refzoo.loaders.other_keys import OtherKeys
from refzoo.loaders.registry import Task
from refzoo.loaders.saving import save
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.loaders.wrappers import unwrapped
from refzoo.models import Decodable, ModelConfig, ModelModule
from refzoo.models.parts import CausalStack
from refzoo.ops.devices import device_of
from refzoo.ops.errors import RefzooError

from .devices import described, devices_of
from .display import Shown, facts
from .fast.cuda.graph_step import GraphStep
from .fast.packed import Packed
from .hooks import Patterns
from .steps import PREFILL_TOKENS, CachedStep

Module = TypeVar("Module", bound=ModelModule, covariant=True)
Config = TypeVar("Config", bound=ModelConfig, covariant=True)


class Model(Shown, Generic[Module, Config]):
    """A module with its tokenizer. `refzoo.load` makes one; so can anyone who has both."""

    task: ClassVar[Task]
    command: ClassVar[str]  # the one that runs this kind of model
    decodes: ClassVar[bool] = True  # whether it makes its output a token at a time
    fused = False  # On the CPU, decode in compiled code that restates the modules.
    cuda_graph = False  # Decode with a static cache, as a CUDA graph.
    revision: str | None = None  # the commit that a model from the hub was loaded at
    adapter: Adapter | None = None  # where the source is one
    base: BaseName | None = None  # the model that `adapter` was applied to

    def __init__(
        self, module: Module, tokenizer: Tokenizer, metadata: dict[str, object] | None = None, source: str = ""
    ) -> None:
        self.module = module
        self.tokenizer = tokenizer
        self.metadata: dict[str, Any] = metadata or {}
        self.source = source
        self.stored: dict[str, Stored] = {}  # where and how the checkpoint holds each weight
        self.other_keys = OtherKeys()
        self._reasons_given: set[str] = set()
        self._known_config: object = unwrapped(module).config

    @property
    def config(self) -> Config:
        module = cast(ModelModule, unwrapped(self.module))
        was_replaced = module.config != self._known_config
        self._known_config = module.config
        if was_replaced and (kept := other_settings(module)):
            cause = "module.config was replaced, but the modules keep the settings that they were built with"
            advice = "change those too, or build a new module from the config"
            warnings.warn(f"{cause}: {'; '.join(kept[:EDITS_LISTED])}; {advice}", stacklevel=2)
        return cast(Config, module.config)

    @property
    def name(self) -> str:
        return str(self.metadata.get("name") or Path(self.source).name or self.config.model_type)

    @property
    def device(self) -> torch.device:
        """Where inputs are best put, and results then lie. With several devices, it is that of the final norm."""
        stacks = (part for part in self.module.modules() if isinstance(part, CausalStack))
        of_norms = (device for stack in stacks if (device := device_of(stack.norm)))
        return next(of_norms, None) or next(self.module.parameters()).device

    @property
    def devices(self) -> dict[str, torch.device]:
        """Where each part lies, by module path. `refzoo.load` takes such a map as its `device`."""
        return devices_of(unwrapped(self.module)) or {"": self.device}

    @property
    def dtype(self) -> torch.dtype:
        return next(self.module.parameters()).dtype

    @property
    def packed(self) -> bool:
        return any(isinstance(module, Packed) for module in self.module.modules())

    def activations(
        self, inputs: Iterable[object], *patterns: Patterns, batch_size: int = 16
    ) -> list[dict[str, Tensor]]:
        """For each input, the matching modules' outputs by path: on the CPU, with no batch axis and no padding.

        An input is a text or a list of ids; for a reranker a pair of a query and a document; for speech a clip.
        """
        from .exploring.activations import activations  # That module imports the wrappers.

        return cast(list[dict[str, Tensor]], activations(self, inputs, patterns, batch_size))

    def save(self, path: Source, quant: str | None = None) -> Path:
        """Writes a GGUF if the name ends in .gguf, else a hub folder. With no `quant`, the module's dtype is kept."""
        metadata = self.metadata | {"name": self.name}
        return save(self.module, self.tokenizer, metadata, path, quant, other_keys=self.other_keys)

    @classmethod
    def _without_encoder(cls, config: ModelConfig) -> ModelConfig:
        raise RefzooError("encoder=False is for speech models")

    def _step(self, module: Decodable, lengths: Sequence[int], new_tokens: int, **bound: object) -> CachedStep:
        """The modules' own step, unless the user has asked for one that restates them."""
        if self.cuda_graph:
            return GraphStep(module, lengths, new_tokens, **bound)
        if self.fused:
            try:
                require_fusable(self.devices.values(), self.dtype)
            except RefzooError as error:
                self._give_way(str(error))
            else:
                from .fast.cpu.fused_step import FusedStep  # This imports numba.

                return FusedStep(module, lengths, self._give_way, **bound)
        return CachedStep(module, lengths, PREFILL_TOKENS, **bound)

    def _give_way(self, reason: str) -> None:
        if reason not in self._reasons_given:
            self._reasons_given.add(reason)
            warnings.warn(f"the fused step gives way to the modules: {reason}", stacklevel=2)

    def _facts(self) -> dict[str, str]:
        devices = described(self.devices)
        return {"architecture": self.config.model_type, "dtype": dtype_name(self.dtype), "device": devices}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {', '.join(self._facts().values())})"

    def _settings(self) -> dict[str, object]:
        return vars(self.config)

    def _html(self) -> str:
        shown = {**self._facts(), **self._settings(), "tokenizer": self.tokenizer}
        return facts(f"{type(self).__name__}: {self.name}", shown)


AnyModel = Model[ModelModule, ModelConfig]


def can_fuse(devices: Iterable[torch.device], dtype: torch.dtype) -> bool:
    return all(device.type == "cpu" for device in devices) and dtype == torch.float32


def require_fusable(devices: Collection[torch.device], dtype: torch.dtype) -> None:
    if not can_fuse(devices, dtype):
        places = " and ".join(dict.fromkeys(map(str, devices)))
        raise RefzooError(f"fused=True needs float32 on the CPU, not {dtype_name(dtype)} on {places}")
    require_extra("fast", "fused=True")
