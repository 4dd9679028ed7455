"""What the wrappers share."""

import copy
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor

from refzoo.loaders.checkpoint import BaseName
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.dtypes import dtype_name
from refzoo.loaders.edits import EDITS_LISTED, other_settings
from refzoo.loaders.extras import require_extra
from refzoo.loaders.origin import IN_MEMORY, Origin
from refzoo.loaders.progress import progress
from refzoo.loaders.registry import Task
from refzoo.loaders.saving import save
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.loaders.wrappers import unwrapped, unwrapped_tree
from refzoo.models import Decodable, ModelConfig, ModelModule, backbone_of
from refzoo.models.parts import CausalStack, movable_parts
from refzoo.ops.devices import device_of
from refzoo.ops.errors import RefzooError, blame, require

from .arguments import require_count, require_list
from .batching import TokenRow, pad_right
from .display.showing import Shown, facts
from .fast.graph_step import GraphStep, Shelf
from .fast.packed import Packed
from .fast.static_decoder import Shortcuts
from .patterns import Patterns
from .peft_layers import save_as_adapter, split_adapters
from .recording import chosen_paths, record
from .steps import CachedStep
from .watching import Prompts, running

Module = TypeVar("Module", bound=ModelModule, covariant=True)
Config = TypeVar("Config", bound=ModelConfig, covariant=True)


class Model(Shown, Generic[Module, Config]):
    """A module with its tokenizer. `refzoo.load` makes one, or you can build one from the two."""

    task: ClassVar[Task]
    command: ClassVar[str]  # the CLI command that runs this kind of model
    decodes: ClassVar[bool] = True  # whether it makes its output a token at a time
    has_questions: ClassVar[bool] = False  # An input then has a row for each question. Any other has one row.
    fused = False  # On the CPU, decode in compiled code that reimplements the modules.
    cuda_graph = False  # Decode with a static cache, as a CUDA graph.
    compile = False  # Decode with a static cache, and `torch.compile` on each block.

    def __init__(
        self,
        module: Module,
        tokenizer: Tokenizer,
        metadata: dict[str, object] | None = None,
        origin: Origin = IN_MEMORY,
    ) -> None:
        self.module = module
        self.tokenizer = tokenizer
        self.metadata: dict[str, Any] = metadata or {}
        self.origin = origin
        self._reasons_given: set[str] = set()
        self._shelf = Shelf()
        self._known_config: object = unwrapped(module).config

    @property
    def source(self) -> str:
        return self.origin.source

    @property
    def revision(self) -> str | None:
        return self.origin.revision

    @property
    def base(self) -> BaseName | None:
        return self.origin.base

    @property
    def config(self) -> Config:
        module = cast(ModelModule, unwrapped(self.module))
        if module.config != self._known_config:
            kept = "; ".join(other_settings(module)[:EDITS_LISTED])
            cause = "module.config was replaced, but the modules keep the settings that they were built with"
            require(not kept, f"{cause}: {kept}; change those too, or build a new module from the config")
            self._known_config = module.config
        return cast(Config, module.config)

    @property
    def name(self) -> str:
        return str(self.metadata.get("name") or Path(self.source).name or self.config.model_type)

    @property
    def device(self) -> torch.device:
        """The device for inputs and results. For a model on several devices, it is the final norm's."""
        stacks = (part for part in self.module.modules() if isinstance(part, CausalStack))
        of_norms = (device for stack in stacks if (device := device_of(stack.norm)))
        return next(of_norms, None) or next(self.module.parameters()).device

    @property
    def devices(self) -> dict[str, torch.device]:
        """The device of each part, by module path. `refzoo.load` takes such a map as its `device`."""
        parts = movable_parts(unwrapped(self.module))
        return {path: device for path, part in parts.items() if (device := device_of(part))} or {"": self.device}

    @property
    def dtype(self) -> torch.dtype:
        return next(self.module.parameters()).dtype

    @property
    def packed(self) -> bool:
        return any(isinstance(module, Packed) for module in self.module.modules())

    @property
    def context(self) -> int | None:
        """The `context` that the model was loaded with."""
        backbone = backbone_of(self.config)
        return backbone.chosen_context if backbone else None

    def input_rows(self, given: object) -> dict[str, TokenRow]:
        """Step 1 of a forward pass: one input as rows of token ids, keyed by question id or else by ""."""
        raise NotImplementedError

    def run_rows(self, rows: Sequence[TokenRow], needs_output: bool = True) -> Tensor:
        """Step 2: the module's output for rows of one kind, with a batch axis and any padding."""
        with running(Prompts.of([len(row.ids) for row in rows])):
            return self._forward(pad_right([row.ids for row in rows], device=self.device), rows, needs_output)

    def _forward(self, ids: Tensor, rows: Sequence[TokenRow], needs_output: bool) -> Tensor:
        raise NotImplementedError

    def result_of(self, row: TokenRow, output: Tensor) -> Tensor:
        """Step 3: one row's output after any bias, temperature or truncation, and before any softmax."""
        return output

    def logit_names(self, row: TokenRow) -> list[str]:
        """The options or labels that a row's result has a logit for. There are none if it has tokens or a vector."""
        return []

    def one_row(self, given: object) -> TokenRow:
        rows = self.input_rows(given)
        require(len(rows) == 1, f"the request has {len(rows)} questions; give it one")
        return next(iter(rows.values()))

    def activations(
        self, inputs: Iterable[object], *patterns: Patterns, batch_size: int = 16
    ) -> list[dict[str, Tensor]]:
        """For each input, the matching modules' outputs by path: on the CPU, with no batch axis and no padding.

        An input is a text or a list of ids; for a reranker a pair of a query and a document; for speech a clip.
        """
        model = eager(self)
        paths = chosen_paths(model.module, patterns)
        batch_size = require_count("batch_size", batch_size)
        require_list(inputs, "input")
        by_input = []
        for index, given in enumerate(progress("Tokenizing", "inputs", inputs)):
            with blame(f"input {index}"):
                by_input.append(self.input_rows(given))
        every_row = [row for rows in by_input for row in rows.values()]
        outputs = iter(record(model.module, model.run_rows, paths, every_row, batch_size))
        if not self.has_questions:
            return list(outputs)
        return cast(list[dict[str, Tensor]], [{key: next(outputs) for key in rows} for rows in by_input])

    def save(self, path: Source, quant: str | None = None, *, adapter_only: bool = False) -> Path:
        """Writes a GGUF if the name ends in .gguf, else a hub folder. With no `quant`, the module's dtype is kept.

        peft's active LoRA adapters are merged into what is written. `adapter_only` writes them without their base.
        """
        metadata = self.metadata | {"name": self.name}
        adapted = split_adapters(self.module)
        if adapter_only:
            return save_as_adapter(adapted, self.tokenizer, metadata, path, quant, self.origin)
        merges = {f"{layer}.weight": pair.added_to for layer, pair in adapted.factors.items()}
        return save(adapted.base, self.tokenizer, metadata, path, quant, self.origin, merges)

    @classmethod
    def _without_encoder(cls, config: ModelConfig) -> ModelConfig:
        raise RefzooError("encoder=False is for speech models")

    def _step(self, module: Decodable, lengths: Sequence[int], new_tokens: int, **bound: object) -> CachedStep:
        """The modules' own step, unless the user has asked for the fused step, a CUDA graph or compiled blocks."""
        if self.cuda_graph or self.compile:
            shortcuts = Shortcuts(self.cuda_graph, self.compile)
            return GraphStep(module, lengths, new_tokens, shortcuts, self._shelf, **bound)
        self._shelf.take()  # This frees a graph that is not wanted any more.
        if self.fused and can_fuse(self.devices.values(), self.dtype):
            require_extra("fast", "fused=True")
            from .fast.fused.fused_step import FusedStep  # This imports numba.

            return FusedStep(module, lengths, self._fall_back, **bound)
        if self.fused:
            self._fall_back("it needs float32 on the CPU")
        return CachedStep(module, lengths, None, **bound)

    def _fall_back(self, reason: str) -> None:
        if reason not in self._reasons_given:
            self._reasons_given.add(reason)
            warnings.warn(f"the fused step falls back to the plain modules: {reason}", stacklevel=2)

    def _facts(self) -> dict[str, str]:
        devices = " and ".join(dict.fromkeys(map(str, self.devices.values())))
        return {"architecture": self.config.model_type, "dtype": dtype_name(self.dtype), "device": devices}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {', '.join(self._facts().values())})"

    def _settings(self) -> dict[str, object]:
        return vars(self.config)

    def _html(self) -> str:
        shown = {**self._facts(), **self._settings(), "tokenizer": self.tokenizer}
        return facts(f"{type(self).__name__}: {self.name}", shown)


AnyModel = Model[ModelModule, ModelConfig]
Wrapper = TypeVar("Wrapper", bound=AnyModel)


def eager(model: Wrapper) -> Wrapper:
    """The model without wrappers such as `torch.compile`'s, since a compiled module can skip a hook."""
    require(isinstance(model, Model), f"this needs a model from refzoo.load, not a {type(model).__name__}")
    twin = copy.copy(model)
    twin.module = cast(ModelModule, unwrapped_tree(model.module))
    return twin


def can_fuse(devices: Iterable[torch.device], dtype: torch.dtype) -> bool:
    return all(device.type == "cpu" for device in devices) and dtype == torch.float32
