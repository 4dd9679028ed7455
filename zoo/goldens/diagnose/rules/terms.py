"""A sum with a term that is missing, doubled or another tensor; and an output that is left over from before."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations

import torch
from torch import Tensor, nn

from refzoo.goldens.diagnose.mistakes.mistake import Mistake

from .scene import INPUT, WHOLE, Call, Forward, Scene, is_leaf, path_of

MOST_TERMS = 4
PREVIOUS_LAYER = "the previous layer"
PREVIOUS_PASS = "the previous pass"


def wrong_terms(scene: Scene) -> Iterator[Mistake]:
    """The sums are found by their values: the block's output, and each residual stream that an `nn.Identity` marks."""
    for block in scene.examples():
        names = [role for role, module in scene.roles(block).items() if isinstance(module, nn.Identity)]
        for role in (*names, WHOLE):
            total = scene.recording.own_outputs.get(scene.prefix + path_of(block, role))
            if total is None:
                continue
            sources = scene.earlier(block, role, total.numel())
            terms = _terms_of(total, sources)
            for term in terms:
                yield from _wrong_term(scene, role, term, term == terms[0], [*sources.keys() - set(terms)])


def _terms_of(total: Tensor, sources: dict[str, Tensor]) -> tuple[str, ...]:
    """The first of them is the residual."""
    width = total.shape[-1]
    rows = {name: values.flatten()[-width:].cpu() for name, values in sources.items()}
    for count in range(2, MOST_TERMS + 1):
        for terms in combinations(rows, count):
            if torch.allclose(
                torch.stack([rows[term] for term in terms]).sum(0), total.flatten()[-width:], 1e-9, 1e-12
            ):
                return terms
    return ()


def _wrong_term(scene: Scene, role: str, term: str, is_residual: bool, others: list[str]) -> Iterator[Mistake]:
    total = role or "the block's output"
    kind = "residual" if is_residual else "term"
    changes = {
        f"a missing {kind}: {total} lacks {term}": partial(_with_term, term, 0, None),
        f"a doubled {kind}: {total} adds {term} twice": partial(_with_term, term, 2, None),
        f"a {kind} with the wrong sign: {total} subtracts {term}": partial(_with_term, term, -1, None),
    }
    for other in sorted(others):
        stale = "stale" if other == INPUT else "wrong"
        changes[f"a {stale} {kind}: {total} adds {other} in place of {term}"] = partial(_with_term, term, 0, other)
        changes[f"a term too many: {total} also adds {other}"] = partial(_with_term, term, 1, other)
    for origin in (PREVIOUS_LAYER, PREVIOUS_PASS):
        changes[f"a stale {kind}: {total} adds {term} of {origin}"] = partial(_with_term, term, 0, origin)
    for cause, change in changes.items():
        yield scene.in_blocks(cause, {role: change})


def _with_term(term: str, times: int, added: str | None, call: Call, right: Forward, *arguments: object) -> Tensor:
    """The sum has its term so many `times`, and `added` besides."""
    total = right(*arguments)
    own = call.output(term)
    if added in (PREVIOUS_LAYER, PREVIOUS_PASS):
        other = _left_over(call, term, added, total)
    else:
        other = torch.zeros_like(total) if added is None else call.output(added)
    if own is None or other is None or not own.numel() == other.numel() == total.numel():
        return total
    return total + (times - 1) * own.reshape(total.shape) + other.reshape(total.shape)


def stale_outputs(scene: Scene) -> Iterator[Mistake]:
    """A buffer that is not written, or not cleared before it is added to. A block's halves may also give nothing."""
    for block in scene.examples():
        for role, module in scene.roles(block).items():
            if scene.output(block, role) is None or isinstance(module, nn.Identity):
                continue
            if not is_leaf(module):
                yield scene.in_blocks(f"a missing term: {role} gives zeros", {role: _zeros})
            for origin in (PREVIOUS_LAYER, PREVIOUS_PASS):
                causes = {
                    0: f"a stale tensor: {role} keeps its values from {origin}",
                    1: f"a buffer that is not cleared: {role} adds to its values from {origin}",
                }
                for times, cause in causes.items():
                    change = partial(_with_left_over, role, origin, times)
                    yield scene.in_blocks(cause, {role: change}, in_steps=origin == PREVIOUS_PASS)


def _zeros(call: Call, right: Forward, *arguments: object) -> Tensor:
    return torch.zeros_like(right(*arguments))


def _with_left_over(role: str, origin: str, times: int, call: Call, right: Forward, *arguments: object) -> Tensor:
    output = right(*arguments)
    old = _left_over(call, role, origin, output)
    return output if old is None else times * output + old


def _left_over(call: Call, role: str, origin: str, like: Tensor) -> Tensor | None:
    """What a buffer holds from the previous layer, or from the last token of the previous pass."""
    old = None
    if origin == PREVIOUS_LAYER and (block := call.neighbour(origin)):
        old = call.output(role, block=block)
    elif origin == PREVIOUS_PASS and len(call.passes()) > 1:
        old = call.output(role, prefix=call.passes()[-2])
        old = None if old is None or old.ndim < 3 else old[:, -1:]
    return old if old is not None and old.shape == like.shape else None
