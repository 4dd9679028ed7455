"""The computation that a golden records, and that a replay repeats. Each task has its own in `tasks/`."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.registry import Task
from refzoo.loaders.wrappers import unwrapped_tree
from refzoo.model import AnyModel, eager
from refzoo.models import ModelModule
from refzoo.models.parts import blocks_of
from refzoo.ops import Attention, Rope
from refzoo.ops.errors import require
from refzoo.ops.experts import ExpertList
from refzoo.ops.placement import QUERIES_AT_ONCE
from refzoo.patterns import callable_modules
from refzoo.watching import hooked

from .inputs import Inputs, PassNames
from .keys import split_key
from .precision import true_float32

Visit = Callable[[str, Tensor], Tensor | None]
UNSEEN = "unseen."  # the prefix of a pass that is not visited


class Run(ABC):
    """One model on one golden's inputs. A subclass holds all that is particular to its task.

    What a wrapper computes from the model's output becomes a module in `root`, so that a golden has a key for it.
    """

    task: ClassVar[Task]
    pass_names: ClassVar[PassNames]
    logits_path: ClassVar[str]
    heads: ClassVar[tuple[str, ...]] = ()  # the paths outside the blocks that a diagnosis suspects as a whole
    only_add_matrices: ClassVar[tuple[type[nn.Module], ...]] = ()  # These never multiply by their own matrices.
    takes_padding: ClassVar[bool] = False  # A port may pad its tokens, since nothing reads the rows past them.
    checks_ids: ClassVar[bool] = False  # A port makes its own tokens, so it may have run others than the golden's.
    short_paths: ClassVar[tuple[str, ...]] = ()  # These have so few values that a fitted cause would match anything.
    pooled: Tensor | None = None  # the last pass's one vector for its whole text, where the model makes one

    def __init__(self, model: AnyModel, inputs: Inputs) -> None:
        self.model = model
        self.inputs = inputs
        self.eager = eager(model)  # Its `run_rows` calls the modules in `root`.
        self.module = plain_module(self.eager)
        self.root = nn.ModuleDict(dict(self.module.named_children()))
        self.blocks = blocks_of(self.root)
        self.rope = next((module for module in self.root.modules() if isinstance(module, Rope)), None)
        self.stored_kinds = {tensor.kind for tensor in model.origin.stored.values()}
        self.expert_parts = _expert_parts(self.root)
        self.prefix = ""  # This names the pass that is running.

    @classmethod
    @abstractmethod
    def start(cls, *model: Any, **given: Any) -> Self:
        """The run of a new golden. A subclass takes its model, and names the arguments of `golden` that it has."""

    @classmethod
    @abstractmethod
    def read_inputs(cls, inputs: Settings, stored: Mapping[str, Stored]) -> Inputs:
        """A stored golden's inputs, checked against themselves and against its tensors."""

    @abstractmethod
    def run_passes(self) -> None:
        """Sets `prefix` and calls the module, once for each pass."""

    def other_ids(self) -> dict[str, list[int]]:
        """Where `checks_ids`: the tokens that each known mistake makes of the inputs, by its cause."""
        return {}

    def outputs_on(self, ids: list[int], keys: list[str]) -> dict[str, Tensor]:
        """Where `checks_ids`: some of the tensors that other tokens give."""
        raise NotImplementedError

    def outputs_with_padding(self, key: str) -> Iterator[tuple[str, Tensor]]:
        """Where `checks_ids`: what each way of taking padding for text gives at `key`, with its cause."""
        return iter(())

    def expected_noise(
        self, exact_pooled: Tensor | None, dtype: torch.dtype, given: Collection[str]
    ) -> dict[str, float]:
        """After a pass in `dtype`: the least noise to assume for the `short_paths`. `given` are the port's keys."""
        return {}

    @torch.no_grad()
    def trace(self, visit: Visit, needed: Collection[str]) -> None:
        """Calls `visit(key, output)`, without the batch axis, after each module. A result replaces the output.

        Both are on the CPU, whatever device the module is on.

        A long run visits attention only where the `needed` keys ask for it, since the probabilities of a watched
        attention take memory by the square of the length.
        """
        seen = set()

        def hook(path: str, output: object) -> Tensor | None:
            if self.prefix == UNSEEN:
                return None
            key = self.prefix + path
            twice = f"{path} runs twice in one pass, and a golden has one tensor for each path; use a deep copy of it"
            require(key not in seen, twice)
            seen.add(key)
            if not isinstance(output, Tensor):
                return None
            replacement = visit(key, output[0].cpu())
            return None if replacement is None else replacement[None].to(output.device)

        self.prefix = ""
        with _uncompiled(), true_float32(), hooked(self.root, self._visited_paths(needed), hook):
            self.run_passes()

    def keyed_modules(self) -> dict[str, nn.Module]:
        """The modules that have a key. Single experts have none, since they run only on some tokens."""
        return {path: module for path, module in callable_modules(self.root).items() if path not in self.expert_parts}

    def _visited_paths(self, needed: Collection[str]) -> list[str]:
        modules = self.keyed_modules()
        if all(len(one.ids) <= QUERIES_AT_ONCE for one in self.inputs.passes().values()):
            return list(modules)
        needed_paths = {path for _, path in map(split_key, needed)}
        attentions = [module for module in modules.values() if isinstance(module, Attention)]
        costly = {part for attention in attentions for part in attention.modules()}
        return [path for path, module in modules.items() if module not in costly or path in needed_paths]


def _expert_parts(root: nn.Module) -> dict[str, str]:
    """The path of each single expert and of each module in one, to that path without the expert's number."""
    lists = {path: module for path, module in root.named_modules() if isinstance(module, ExpertList)}
    return {
        inner: inner.replace(f"{path}.{number}", f"{path}.", 1)
        for path, experts in lists.items()
        for number, expert in enumerate(experts)
        for inner, _ in expert.named_modules(prefix=f"{path}.{number}")
    }


def plain_module(model: AnyModel) -> ModelModule:
    """The model's module without PyTorch's wrappers, so that a golden has the same keys with them as without."""
    module = unwrapped_tree(model.module)
    hides_a_model = not isinstance(module, ModelModule) and any(
        isinstance(part, ModelModule) for part in module.modules()
    )
    cause = f"the model's module is inside a {type(module).__name__}, which refzoo cannot look through"
    require(not hides_a_model, f"{cause}; give the model the module itself")
    return cast(ModelModule, module)


def _uncompiled() -> AbstractContextManager[object]:
    """Compiled code skips the hooks that were added after it. Nothing is compiled before the compiler is imported."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
