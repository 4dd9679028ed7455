"""Runs questions as branches off the tokens they share, so that a state passes through the backbone once.

Where the backbone obeys masks, branches are concatenated in one sequence. Each keeps the positions that it would have
in a row of its own, and sees the trunk and itself. Otherwise each branch goes on from a copy of the trunk's cache.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.batching import groups, pad_right, sorted_batches
from refzoo.loaders.edits import classes_in, foreign_code
from refzoo.loaders.weights import skeleton
from refzoo.loaders.wrappers import unwrapped
from refzoo.models import Decision2, Decision2Config, DecoderConfig
from refzoo.ops import KVCache
from refzoo.steps import PREFILL_TOKENS
from refzoo.watching import Prompts, is_hooked, running, warn_of_padding

from .questions import Row, shared_length

BATCH_TOKENS = 2048
TRUNK = 0
PADDING = -1


class Tree(NamedTuple):
    """A trunk and its branches, laid end to end."""

    ids: list[int]
    positions: list[int]
    branches: list[int]  # for each token: TRUNK, or its branch's number from 1
    option_rows: list[list[int]]
    query_rows: list[int]


def grow_tree(rows: Sequence[Row], shared: int, cached: int = 0) -> Tree:
    """`rows` have `shared` tokens in common, of which the first `cached` are left out."""
    tree = Tree(rows[0].ids[cached:shared], list(range(cached, shared)), [TRUNK] * (shared - cached), [], [])
    for number, row in enumerate(rows, 1):
        shift = len(tree.ids) - shared
        tree.option_rows.append([index + shift for index in row.option_rows])
        tree.query_rows.append(row.query_row + shift)
        tree.ids.extend(row.ids[shared:])
        tree.positions.extend(range(shared, len(row.ids)))
        tree.branches.extend([number] * (len(row.ids) - shared))
    return tree


def tree_inputs(trees: Sequence[Tree], device: torch.device, cached: int = 0) -> dict[str, Tensor]:
    """The arguments of `Decision2.forward`, for one tree a sequence."""
    inputs = {
        "ids": pad_right([tree.ids for tree in trees], 0, device),
        "option_rows": pad_right([rows for tree in trees for rows in tree.option_rows], -1, device),
        "query_rows": torch.tensor([row for tree in trees for row in tree.query_rows], device=device),
        "sequences": torch.tensor([index for index, tree in enumerate(trees) for _ in tree.query_rows], device=device),
    }
    # A tree of one branch is a plain row. It needs no mask, which would grow with the square of its length.
    if any(len(tree.query_rows) > 1 for tree in trees):
        branches = pad_right([tree.branches for tree in trees], PADDING, device)
        keys, queries = branches[:, None], branches[..., None]
        sees = ((keys == queries) | (keys == TRUNK)).tril()
        inputs["mask"] = F.pad(sees, (cached, 0), value=True)
        inputs["positions"] = pad_right([tree.positions for tree in trees], 0, device)
    return inputs


def _run(module: Decision2, trees: Sequence[Tree], cache: KVCache | None = None) -> list[Tensor]:
    cached = cache.span if cache else 0
    inputs = tree_inputs(trees, next(module.parameters()).device, cached)
    lengths = [cached + len(tree.ids) for tree in trees]
    warn_of_padding(module, lengths)
    with running(Prompts(lengths, [[cached + row for row in tree.query_rows] for tree in trees])):
        padded = module(**inputs, cache=cache).cpu()
    counts = [len(rows) for tree in trees for rows in tree.option_rows]
    return [logits[:count] for logits, count in zip(padded, counts, strict=True)]


def _run_from_trunk(module: Decision2, rows: Sequence[Row], shared: int, piece: int) -> list[Tensor]:
    """The trunk goes into a cache, and the branches follow: a few at a time under a mask, or else one by one."""
    backbone = unwrapped(module).model
    room = piece if backbone.obeys_masks else 0
    parts = groups(rows, lambda part: sum(len(row.ids) - shared for row in part) <= room)
    trees = [grow_tree(part, shared, cached=shared) for part in parts]
    cache = backbone.new_cache(1, shared + max(len(tree.ids) for tree in trees))
    trunk = rows[0].ids[:shared]
    for start in range(0, shared, piece):
        with running(Prompts(None, [()])):
            backbone(torch.tensor([trunk[start : start + piece]], device=cache.lengths.device), cache=cache)
    logits = []
    for tree in trees:
        if cache.can_rewind:
            logits += _run(module, [tree], cache)
            cache.rewind(shared)
        else:
            logits += _run(module, [tree], cache.copy())
    return logits


@cache
def _own_classes(backbone: DecoderConfig) -> frozenset[type[nn.Module]]:
    return classes_in(skeleton(Decision2Config(backbone=backbone)))


@torch.inference_mode()
def option_logits(
    module: Decision2, requests: Sequence[Sequence[Row]], piece: int = PREFILL_TOKENS
) -> list[list[Tensor]]:
    """For each request and each of its rows, the logits [options]."""
    backbone = unwrapped(module).model
    # Code that the family does not have may mix tokens in a way that neither a mask nor a cache controls.
    if foreign_code(backbone, _own_classes(unwrapped(module).config.backbone)):
        return [[_run(module, [grow_tree([row], 0)])[0] for row in rows] for rows in requests]

    results: list[list[Tensor]] = [[] for _ in requests]
    small: list[tuple[int, Tree]] = []
    keeps_order = is_hooked(module)

    def run_small() -> None:
        lengths = [len(tree.ids) for _, tree in small]
        for numbers in sorted_batches(lengths, tokens=BATCH_TOKENS, keeps_order=keeps_order):
            batch = [small[number] for number in numbers]
            logits = iter(_run(module, [tree for _, tree in batch]))
            for index, tree in batch:
                results[index] = [next(logits) for _ in tree.query_rows]
        small.clear()

    for index, rows in enumerate(requests):
        if not rows:
            continue
        shared = shared_length(rows)
        tokens = shared + sum(len(row.ids) - shared for row in rows)
        if tokens <= piece and (backbone.obeys_masks or len(rows) == 1):
            small.append((index, grow_tree(rows, shared)))
            continue
        if keeps_order:
            run_small()
        results[index] = _run_from_trunk(module, rows, shared, piece)
    run_small()
    return results
