"""Runs questions as branches off the tokens they share, so that a state passes through the backbone once.

A branch keeps the positions it would have in a row of its own, and sees the trunk and itself.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from refzoo.ops import KVCache

from .batching import groups, pad_right
from .questions import Row, shared_length
from .steps import PIECE

BATCH_TOKENS = 2048
TRUNK, PADDING = 0, -1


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
    branches = pad_right([tree.branches for tree in trees], PADDING, device)
    sees = ((branches[:, None] == branches[..., None]) | (branches[:, None] == TRUNK)).tril()
    return {
        "ids": pad_right([tree.ids for tree in trees], 0, device),
        "option_rows": pad_right([rows for tree in trees for rows in tree.option_rows], -1, device),
        "query_rows": torch.tensor([row for tree in trees for row in tree.query_rows], device=device),
        "positions": pad_right([tree.positions for tree in trees], 0, device),
        "mask": F.pad(sees, (cached, 0), value=True),
        "sequences": torch.tensor([index for index, tree in enumerate(trees) for _ in tree.query_rows], device=device),
    }


def _run(module: Any, trees: Sequence[Tree], cache: KVCache | None = None) -> list[Tensor]:
    inputs = tree_inputs(trees, next(module.parameters()).device, cache.span if cache else 0)
    counts = [len(rows) for tree in trees for rows in tree.option_rows]
    return [logits[:count] for logits, count in zip(module(**inputs, cache=cache).cpu(), counts, strict=True)]


def _run_cached(module: Any, rows: Sequence[Row], shared: int, piece: int) -> list[Tensor]:
    """A large tree: the trunk goes into a cache, and the branches follow a few at a time."""
    parts = groups(rows, lambda part: sum(len(row.ids) - shared for row in part) <= piece)
    trees = [grow_tree(part, shared, cached=shared) for part in parts]
    cache = module.model.new_cache(1, shared + max(len(tree.ids) for tree in trees))
    for start in range(0, shared, piece):
        module.model(
            torch.tensor([rows[0].ids[:shared][start : start + piece]], device=cache.lengths.device), cache=cache
        )
    logits = []
    for tree in trees:
        logits += _run(module, [tree], cache)
        cache.rewind(shared)
    return logits


@torch.inference_mode()
def option_logits(module: Any, requests: Sequence[Sequence[Row]], piece: int = PIECE) -> list[list[Tensor]]:
    """For each request and each of its rows, the logits [options]."""
    results: list[list[Tensor]] = [[] for _ in requests]
    small: list[tuple[int, Tree]] = []
    for index, rows in filter(lambda pair: pair[1], enumerate(requests)):
        shared = shared_length(rows)
        if shared + sum(len(row.ids) - shared for row in rows) > piece:
            results[index] = _run_cached(module, rows, shared, piece)
        else:
            small.append((index, grow_tree(rows, shared)))
    small.sort(key=lambda pair: len(pair[1].ids))  # like lengths pad least
    for batch in groups(small, lambda batch: len(batch) * len(batch[-1][1].ids) <= BATCH_TOKENS):
        logits = iter(_run(module, [tree for _, tree in batch]))
        for index, tree in batch:
            results[index] = [next(logits) for _ in tree.query_rows]
    return results
