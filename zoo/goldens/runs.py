"""The computation that a golden records, and that a replay repeats. Each task has its own in `tasks/`."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self, cast

import torch
from torch import Tensor, nn

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.registry import Task
from refzoo.loaders.wrappers import unwrapped_tree
from refzoo.models import ModelConfig, ModelModule
from refzoo.models.parts import blocks_of
from refzoo.ops import Attention, Rope
from refzoo.ops.errors import RefzooError, require
from refzoo.ops.experts import ExpertList
from refzoo.ops.placement import QUERIES_AT_ONCE

from ..hooks import callable_modules, hooked
from ..model import AnyModel
from .inputs import QUESTIONS, STEPS, Given, Inputs, PassNames
from .llama_graphs.graph import Graph
from .precision import true_float32

if TYPE_CHECKING:
    from .stored_golden import Golden

Visit = Callable[[str, Tensor], Tensor | None]
UNSEEN = "unseen."  # the prefix of a pass that is not visited
_PREFIX = re.compile(rf"({STEPS.word}|{QUESTIONS.word})\.\d+\.")


def split_key(key: str) -> tuple[str, str]:
    """A golden's key to its pass, such as "step.2." or "", and its module path."""
    found = _PREFIX.match(key)
    prefix = found[0] if found else ""
    return prefix, key.removeprefix(prefix)


class Run(ABC):
    """One model on one golden's inputs. A subclass holds all that is particular to its task."""

    task: ClassVar[Task]
    argument: ClassVar[str]  # the one of `golden` that gives the input
    further_arguments: ClassVar[tuple[str, ...]] = ()  # those that must come with it
    options: ClassVar[tuple[str, ...]] = ()  # those of `Given.options` that the task has
    pass_names: ClassVar[PassNames]
    logits_path: ClassVar[str]
    input_tensors: ClassVar[tuple[str, ...]] = ()  # the keys of the inputs that a golden stores as tensors
    heads: ClassVar[tuple[str, ...]] = ()  # the paths outside the blocks that a diagnosis suspects as a whole
    only_add_matrices: ClassVar[tuple[type[nn.Module], ...]] = ()  # These never multiply by their own matrices.
    llama_refusal: ClassVar[str] = ""  # why llama.cpp cannot run this task, if it cannot
    takes_padding: ClassVar[bool] = False  # A port may pad its tokens, since nothing reads the rows past them.
    checks_ids: ClassVar[bool] = False  # A port makes its own tokens, so it may have run others than the golden's.
    short_paths: ClassVar[tuple[str, ...]] = ()  # These have so few values that a fitted cause would match anything.
    pooled: Tensor | None = None  # the last pass's one vector for its whole text, where the model makes one

    def __init__(self, model: AnyModel, inputs: Inputs) -> None:
        self.model = model
        self.inputs = inputs
        self.module = plain_module(model)
        self.root = nn.ModuleDict(dict(self.module.named_children()))
        self.blocks = blocks_of(self.root)
        self.rope = next((module for module in self.root.modules() if isinstance(module, Rope)), None)
        self.stored_kinds = {tensor.kind for tensor in model.stored.values()}
        self.expert_parts = _expert_parts(self.root)
        self.prefix = ""  # This names the pass that is running.

    @classmethod
    def model_for(cls, model: AnyModel, given: Given) -> AnyModel:
        """The model that takes these inputs: this one, or the language model under its head."""
        return model

    @classmethod
    def check_given(cls, model: AnyModel, given: Given) -> None:
        arguments = [cls.argument, *cls.further_arguments]
        kind = f"{model.name} is {'an' if cls.task[0] in 'aeiou' else 'a'} {cls.task} model"
        require(
            given.arguments() == arguments, f"{kind}, so it takes --{' and --'.join(arguments)}, and no other input"
        )
        for option in given.options():
            require(option in cls.options, f"{kind}, so it takes no --{option.replace('_', '-')}")

    @classmethod
    @abstractmethod
    def start(cls, model: AnyModel, given: Given) -> Self:
        """The run of a new golden."""

    @classmethod
    @abstractmethod
    def read_inputs(cls, inputs: Settings, stored: Mapping[str, Stored]) -> Inputs:
        """A stored golden's inputs, checked against themselves and against its tensors."""

    @classmethod
    def for_decoder(cls, golden: "Golden") -> "Golden":
        """The part of a golden that a model without its encoder computes."""
        raise RefzooError("encoder=False is for speech models")

    @classmethod
    def export(
        cls, golden: "Golden", path: Path, model: Source | None, revision: str | None, base: Source | None
    ) -> None:
        """Writes the golden in the format that another project's own check reads."""
        raise RefzooError(f"{golden.path}: no other project has a format for {cls.task} goldens")

    @classmethod
    def llama_graph(cls, config: ModelConfig) -> Graph:
        """The graph that llama.cpp builds for a model of this task."""
        raise RefzooError(cls.llama_refusal)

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

        Both are on the CPU, wherever the module lies.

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
        """All but those of single experts, which run only if a token chooses them, and only on those tokens."""
        return {path: module for path, module in callable_modules(self.root).items() if path not in self.expert_parts}

    def _visited_paths(self, needed: Collection[str]) -> list[str]:
        modules = self.keyed_modules()
        if all(len(one.ids) <= QUERIES_AT_ONCE for one in self.inputs.passes().values()):
            return list(modules)
        needed_paths = {path for _, path in map(split_key, needed)}
        attentions = [module for module in modules.values() if isinstance(module, Attention)]
        costly = {part for attention in attentions for part in attention.modules()}
        return [path for path, module in modules.items() if module not in costly or path in needed_paths]

    def batch_of_one(self, values: Sequence[int] | int) -> Tensor:
        return torch.tensor([values], device=self.model.device)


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
