"""A layer's experts as three products over stacked matrices, so that the host need not know which were chosen."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.loaders.edits import has_shipped_forward
from refzoo.ops import GatedFeedForward
from refzoo.ops.experts import ExpertList

from .cpu.dense import ThreadedLinear

MATRICES = ("gate_proj", "up_proj", "down_proj")
CLASSES = (ExpertList, GatedFeedForward, nn.Linear, nn.SiLU, nn.Identity)
EXPERT = [GatedFeedForward, nn.Linear, nn.SiLU, nn.Linear, nn.Identity, nn.Linear]  # the classes of its modules
MOST_GROUPS = 1023  # in CUDA's kernel

_stacks: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()  # by address


class GroupedExperts(nn.Module):
    """Stands in for an `ExpertList` in a decode step. It shares the experts' memory, and so follows edits in place."""

    def __init__(self, experts: ExpertList) -> None:
        super().__init__()
        self.gate, self.up, self.down = (_stacked(_weights(experts, name)) for name in MATRICES)
        self.has_kernel = _has_kernel(self.gate)

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        choices, order = chosen.flatten().sort()
        rows = x.flatten(0, -2)[order // chosen.shape[-1]]
        numbers = torch.arange(len(self.gate), device=x.device)
        ends = (choices <= numbers[:, None]).sum(1, dtype=torch.int32)  # of each expert's rows

        def product(rows: Tensor, stack: Tensor) -> Tensor:
            if self.has_kernel:
                return F.grouped_mm(rows, stack.mT, offs=ends)
            if torch.compiler.is_compiling():  # This becomes one loop, which copies no matrix.
                return (stack[choices] * rows[:, None]).sum(-1)
            return torch.bmm(stack[choices], rows[..., None])[..., 0]

        outputs = product(F.silu(product(rows, self.gate)) * product(rows, self.up), self.down)
        return outputs[order.argsort()].unflatten(0, chosen.shape)


def group_experts(root: nn.Module) -> dict[nn.Module, nn.Module] | None:
    """A stand-in for each list of experts, or None unless all experts are dense and as they were built."""
    lists = [module for module in root.modules() if isinstance(module, ExpertList)]
    if not all(map(_is_plain, lists)):
        return None
    weights = [weight for experts in lists for name in MATRICES for weight in _weights(experts, name)]
    if len(set(weights)) < len(weights):  # A tied weight cannot lie in two places.
        return None
    return {experts: GroupedExperts(experts) for experts in lists}


def _is_plain(experts: ExpertList) -> bool:
    if type(experts) is not ExpertList or not all(map(has_shipped_forward, CLASSES)):
        return False
    for expert in experts:
        classes = [nn.Linear if type(part) is ThreadedLinear else type(part) for part in expert.modules()]
        if classes != EXPERT or len(list(expert.parameters())) != len(MATRICES):
            return False
    forms = [{(one.shape, one.dtype, one.device) for one in _weights(experts, name)} for name in MATRICES]
    # Some libraries quantise a layer by giving it a subclass of Tensor as its weight.
    ordinary = type(torch.empty(0, device=next(experts.parameters()).device))
    return all(len(form) == 1 for form in forms) and all(type(one.data) is ordinary for one in experts.parameters())


def _weights(experts: ExpertList, name: str) -> list[Tensor]:
    return [getattr(expert, name).weight for expert in experts]


def _stacked(weights: Sequence[Tensor]) -> nn.Parameter:
    """[E, rows, columns]. The weights move into it, unless they are there already."""
    stack = _stacks.get(weights[0].data_ptr())
    if stack is not None and list(map(_place, stack)) == list(map(_place, weights)):
        return stack
    with torch.inference_mode(weights[0].is_inference()):
        stack = nn.Parameter(torch.stack([weight.detach() for weight in weights]), requires_grad=False)
        for weight, part in zip(weights, stack, strict=True):
            # DLPack gives the part a storage of its own on the same memory. A plain view would pickle the whole stack.
            weight.data = torch.from_dlpack(torch.to_dlpack(part))
    _stacks[stack.data_ptr()] = stack
    return stack


def _place(matrix: Tensor) -> tuple[object, ...]:
    return matrix.data_ptr(), matrix.shape, matrix.stride(), matrix.dtype


def _has_kernel(stack: Tensor) -> bool:
    """`grouped_mm` needs rows of a multiple of 16 bytes. Except on Hopper and Blackwell, it waits for the GPU."""
    count, rows, columns = stack.shape
    if stack.dtype != torch.bfloat16 or rows % 8 or columns % 8 or count > MOST_GROUPS:
        return False
    if stack.is_cuda and not torch.version.hip:
        return torch.cuda.get_device_capability(stack.device)[0] in (9, 10)
    return stack.is_cpu
