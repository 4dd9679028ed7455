"""The mistakes that show in a tensor's values alone: the right numbers in another order, or scaled."""

from collections.abc import Iterator
from itertools import permutations

import torch
from torch import Tensor


def rearrangements(key: str, given: Tensor, exact: Tensor, head_dim: int | None) -> Iterator[tuple[str, Tensor]]:
    """Each cause, with the tensor that it would make of `exact`. Both tensors have one shape, and are float64."""
    views = [exact]
    if head_dim and exact.ndim == 2 and exact.shape[1] % head_dim == 0:
        views.append(exact.unflatten(1, (-1, head_dim)))
    for view in views:
        for axes in list(permutations(range(view.ndim)))[1:]:
            cause = f"a transposed layout, with the axes of {list(view.shape)} in the order {axes}"
            yield cause, view.permute(axes).reshape(exact.shape)
    if views[-1].shape[-1] % 2 == 0:
        for order, pairs in (("adjacent", (2, -1)), ("half-split", (-1, 2))):
            cause = f"a permuted layout, with each head's channels in {order} order, as RoPE pairing would have them"
            yield cause, views[-1].unflatten(-1, pairs).mT.reshape(exact.shape)

    yield "log-probabilities, in place of logits", exact.log_softmax(-1)
    factor = float((given * exact).sum() / exact.square().sum())
    is_norm = "norm" in key.rpartition(".")[2]
    yield f"a constant factor of {factor:.6g}" + ", as if the norm weight were scaled" * is_norm, exact * factor
    if key.endswith(".conv.norm") and exact.shape[1] > 3:
        # Also where the port's statistics include a padding frame, which the replay does not have.
        ours, theirs = exact - exact.mean(1, True), given - given.mean(1, True)
        refitted = ours * (ours * theirs).sum(1, True) / ours.square().sum(1, True) + given.mean(1, True)
        yield "batch norm in training mode, on the clip's own statistics or others than the stored ones", refitted
    elif exact.ndim > 1 and len(exact) > 2:  # with fewer positions, anything fits
        if is_norm:
            theirs, ours = given.flatten(0, -2), exact.flatten(0, -2)
            yield (
                "other values in the norm weight",
                exact * ((theirs * ours).sum(0) / ours.square().sum(0)).nan_to_num(),
            )
        yield "a lost or wrong bias: the same offset at every position", exact + (given - exact).mean(0)
    if exact.numel() > 30:
        ranked = exact.flatten().sort().values
        yield (
            "a permuted layout: the right values in another order",
            torch.empty_like(ranked).scatter(0, given.flatten().argsort(), ranked).view_as(exact),
        )
