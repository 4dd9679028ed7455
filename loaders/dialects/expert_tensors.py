"""Experts in files. We hold a matrix for each expert, and a file may stack those of a layer on a first axis."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from refzoo.loaders.containers.gguf_writer import Entry
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.tables import Row
from refzoo.ops.errors import require

# In a GGUF, `{}` stands for the expert's place in the stack, which is no part of the file's own name.
EXPERT_ROWS: dict[str, str | Row] = {
    "mlp.gate": Row("ffn_gate_inp", kind="F32"),  # Rounding the router would send tokens to other experts.
    "mlp.experts.{}.gate_proj": "ffn_gate_exps.{}",
    "mlp.experts.{}.up_proj": "ffn_up_exps.{}",
    "mlp.experts.{}.down_proj": "ffn_down_exps.{}",
    "mlp.shared_expert_gate": Row("ffn_gate_inp_shexp", kind="F32"),
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
}
# From the part of a name that marks a stack, to the names of the matrices that each expert has in it.
GGUF_STACKS = {
    ".ffn_gate_exps.": (".ffn_gate_exps.{}.",),
    ".ffn_up_exps.": (".ffn_up_exps.{}.",),
    ".ffn_down_exps.": (".ffn_down_exps.{}.",),
    ".ffn_gate_up_exps.": (".ffn_gate_exps.{}.", ".ffn_up_exps.{}."),
}
FOLDER_STACKS = {
    ".experts.gate_up_proj": (".experts.{}.gate_proj.weight", ".experts.{}.up_proj.weight"),
    ".experts.down_proj": (".experts.{}.down_proj.weight",),
}
_PLACE_IN_STACK = re.compile(r"(?<=_exps)\.\d+(?=\.)")


def unstacked(tensors: Mapping[str, Stored], stacks: Mapping[str, Sequence[str]], experts: int) -> dict[str, Stored]:
    """`tensors`, with each stack replaced by its matrices. Each of those is one run of the file's bytes."""
    found: dict[str, Stored] = {}
    for name, tensor in tensors.items():
        mark = next((mark for mark in stacks if mark in name), None)
        parts = {name: tensor} if mark is None else _matrices(name, tensor, mark, stacks[mark], experts)
        for own_name, part in parts.items():
            require(found.setdefault(own_name, part) is part, f"{own_name} is stored twice: alone, and in a stack")
    return found


def _matrices(name: str, stack: Stored, mark: str, templates: Sequence[str], experts: int) -> dict[str, Stored]:
    shape = stack.shape
    fits = len(shape) == 3 and shape[0] == experts and shape[1] % len(templates) == 0 and stack.numel
    require(fits, f"{name} is {list(shape)}, and its config needs a stack of {experts} experts' matrices")
    rows = shape[1] // len(templates)
    names = [name.replace(mark, template.format(expert)) for expert in range(experts) for template in templates]
    return {own: stack.part(index * rows * shape[2], (rows, shape[2])) for index, own in enumerate(names)}


def stacked(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """`entries`, with each layer's experts in the stacks that a GGUF has. The experts come in their order."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for name, entry in entries.items():
        groups[_PLACE_IN_STACK.sub("", name)].append(entry)
    return {name: entries.get(name) or _stack(members) for name, members in groups.items()}


def _stack(members: Sequence[Entry]) -> Entry:
    shape = (len(members), *members[0].shape)
    return members[0]._replace(
        shape=shape, values=lambda: torch.stack([one.values().detach().cpu() for one in members])
    )
