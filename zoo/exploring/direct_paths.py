"""Hooks under which a logit is linear in what each head and MLP adds to the residual stream.

They change no value, only the gradients. Each addition becomes a leaf of the graph, so a gradient runs down the
residual stream and through no later head or MLP. A leaf times its gradient is then its direct share, under a patch too.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from refzoo.models import DecisionHead
from refzoo.models.parts import CausalStack
from refzoo.ops import Attention, GatedDeltaNet, LayerNorm, Mixer, OffsetRMSNorm, RMSNorm
from refzoo.ops.errors import require
from refzoo.ops.norms import at_least_float32
from refzoo.ops.watching import ThreadHook
from refzoo.recording import chosen_paths

from .hooks import counting_heads

Norm = RMSNorm | OffsetRMSNorm | LayerNorm
EMBEDDING = "embedding"


def decoder_blocks(root: nn.Module) -> tuple[CausalStack, list[str]]:
    """The stack that reads the tokens, and the paths of its blocks. A block that stands at two places is refused."""
    path, stack = next((path, part) for path, part in root.named_modules() if isinstance(part, CausalStack))
    return stack, chosen_paths(root, (f"{path}.layers.*",))


class DirectPaths:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.stack, blocks = decoder_blocks(root)
        name = type(self.stack.norm).__name__
        require(isinstance(self.stack.norm, Norm), f"the final norm is a {name}, whose scale refzoo cannot freeze")
        children = {path: root.get_submodule(path) for path in chosen_paths(root, ([f"{at}.*" for at in blocks],))}
        # Those children of a block that have a matrix add to the residual stream. The others are norms and names.
        self.writers = {path: part for path, part in children.items() if _first(part, nn.Linear)}
        known = {part for writer in self.writers.values() for part in writer.modules()}
        strays = [part for part in self.stack.layers.modules() if isinstance(part, nn.Linear) and part not in known]
        require(
            not strays, "a block keeps layers in a ModuleList, so their shares cannot be read; put them in a module"
        )
        self.mixers = [path for path, part in self.writers.items() if _first(part, Mixer) or _first(part, Attention)]
        self.leaves: dict[str, Tensor] = {}  # [B, T, width], by writer; a mixer's has its heads side by side
        self._attention_heads: dict[nn.Module, int] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        """One pass in this block fills `leaves`."""
        self.leaves = {}
        with ExitStack() as stack:
            self._attention_heads = stack.enter_context(counting_heads(self.stack.modules()))
            inputs = {EMBEDDING: self.stack.layers[0]}
            for path, writer in self.writers.items():
                if projection := _heads_projection(writer):
                    inputs[path] = projection
                else:
                    stack.enter_context(writer.register_forward_hook(ThreadHook(partial(self._cut_output, path))))
            for path, module in inputs.items():
                stack.enter_context(module.register_forward_pre_hook(ThreadHook(partial(self._cut_input, path))))

            frozen = [(part, _frozen_scale) for part in self.root.modules() if isinstance(part, Norm)]
            for head in (part for part in self.root.modules() if isinstance(part, DecisionHead)):
                frozen += [(head.activation, _frozen_gate), (head.bilinear_term, _halved)]  # type: ignore[list-item]
            for part, hook in frozen:  # These go before a user's patches, which change the output.
                stack.enter_context(part.register_forward_hook(ThreadHook(hook), prepend=True))
            yield

    def head_count(self, path: str) -> int:
        """A mixer of an unknown kind counts as one head."""
        writer = self.writers[path]
        if isinstance(writer, GatedDeltaNet):
            return writer.value_shape[0]
        attention = _first(writer, Attention)
        return self._attention_heads[attention] if attention and _heads_projection(writer) else 1

    def _cut_input(self, path: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self._cut_output(path, module, inputs, inputs[0]), *inputs[1:]

    def _cut_output(self, path: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        require(path not in self.leaves, f"{path} runs twice in one pass, so it has no one share")
        self.leaves[path] = output.detach().requires_grad_()
        return self.leaves[path].clone()  # A patch may change its argument in place.


def _first(module: nn.Module, kind: type[nn.Module]) -> nn.Module | None:
    return next((part for part in module.modules() if isinstance(part, kind)), None)


def _heads_projection(writer: nn.Module) -> nn.Module | None:
    """The layer that takes the heads side by side, after any gate or norm of theirs."""
    if isinstance(writer, GatedDeltaNet):
        return writer.out_proj
    return dict(writer.named_children()).get("o_proj") if _first(writer, Attention) else None


def _frozen_scale(norm: Norm, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """The norm divides by the scale. A factor of scale / scale.detach(), which is 1, cancels that in the gradient."""
    x = inputs[0].to(at_least_float32(output.dtype))
    scaled = output.detach()
    if isinstance(norm, LayerNorm):
        x = x - x.mean(-1, keepdim=True)
        scaled = scaled if norm.bias is None else scaled - norm.bias.detach()
    scale = (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    return output + (scaled * (scale / scale.detach() - 1)).to(output.dtype)


def _frozen_gate(gelu: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """GELU is x · Φ(x), which is linear in x once Φ(x) is a constant."""
    x = inputs[0]
    return output.detach() + (x - x.detach()) * torch.special.ndtr(x.detach())


def _halved(term: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Each factor of a product would get all of it. This gives half to each."""
    return (output + output.detach()) / 2
