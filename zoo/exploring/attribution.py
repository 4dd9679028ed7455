"""Direct logit attribution: the share of a logit that each head and MLP writes straight into the residual stream."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from refzoo.batching import TokenRow
from refzoo.display.showing import Shown, heading, note, table
from refzoo.loaders.plain_numbers import plain
from refzoo.loaders.progress import progress
from refzoo.model import AnyModel, eager
from refzoo.ops.errors import require

from .direct_paths import EMBEDDING, DirectPaths
from .inputs import ROWS_IN_A_BATCH, TOKENS_WITH_GRADIENTS, even_batches, rows_of, token_id

Name = int | str  # of a token, an option or a label
Target = Name | tuple[Name, Name]
LARGEST_SHOWN = 8


@dataclass(repr=False)
class Attribution(Shown):
    value: float  # the logit, the difference or the lead
    embedding: float
    heads: dict[str, Tensor]  # [heads] for each mixer, by path
    mlps: dict[str, float]
    each: list["Attribution"] = field(default_factory=list)  # those of the inputs, of which this is the mean

    @property
    def remainder(self) -> float:
        """What no head, MLP or embedding wrote: the biases after them, and what patches add to the residual stream."""
        return self.value - sum(self._totals().values())

    def _totals(self) -> dict[str, float]:
        heads = sum(float(shares.sum()) for shares in self.heads.values())
        return {"embedding": self.embedding, "heads": heads, "MLPs": sum(self.mlps.values())}

    def _sum(self) -> str:
        terms = self._totals() | {"remainder": self.remainder}
        return f"{self.value:.4g} = " + " + ".join(f"{name} {share:.3g}" for name, share in terms.items())

    def __repr__(self) -> str:
        return f"Attribution({self._sum()})"

    def _html(self) -> str:
        rows: list[tuple[str, object, float]] = [(path, "", share) for path, share in self.mlps.items()]
        rows += [(path, head, share) for path, own in self.heads.items() for head, share in enumerate(own.tolist())]
        rows.sort(key=lambda row: -abs(row[2]))
        mean = f", as means of {len(self.each)} inputs" if len(self.each) > 1 else ""
        largest = table(rows[:LARGEST_SHOWN], ("module", "head", "share"))
        return heading(f"The largest direct shares{mean}") + largest + note(self._sum())


@torch.inference_mode(False)
def logit_attribution(
    model: AnyModel, inputs: object, target: Target | list[Target], *, batch_size: int = ROWS_IN_A_BATCH
) -> Attribution:
    """Splits a logit into the direct shares of the embedding, each head and each MLP, with the norms' scales frozen.

    `inputs` is an input of `activations`, or a list of them. The result is their mean, and has their own in `each`.
    `target` is a next token, as an id or a text, for its logit; or an option or a label, for its lead over the best
    other one. A tuple of two gives the difference of their logits. A list has a target for each input.

    The decision head is made linear by freezing its GELU's gate, and by giving half of its bilinear term to each side.
    """
    model = eager(model)
    require(model.task != "embedding", "an embedder has no logits to attribute; use patching_effects")
    rows = rows_of(model, inputs, "inputs")
    targets = target if isinstance(target, list) else [target] * len(rows)
    counts = f"there are {len(targets)} targets for {len(rows)} inputs"
    require(len(targets) == len(rows), f"{counts}; a list has one for each, and a difference is a tuple of two")

    paths = DirectPaths(model.module)
    found: dict[int, Attribution] = {}
    for batch in progress("Attributing", "batches", list(even_batches(rows, batch_size, TOKENS_WITH_GRADIENTS))):
        own = _attributions(model, paths, [rows[index] for index in batch], [targets[index] for index in batch])
        found.update(zip(batch, own, strict=True))
    each = [found[index] for index in range(len(rows))]
    return Attribution(
        fmean(one.value for one in each),
        fmean(one.embedding for one in each),
        {path: torch.stack([one.heads[path] for one in each]).mean(0) for path in each[0].heads},
        {path: fmean(one.mlps[path] for one in each) for path in each[0].mlps},
        each,
    )


def _attributions(
    model: AnyModel, paths: DirectPaths, rows: Sequence[TokenRow], targets: Sequence[Target]
) -> Iterator[Attribution]:
    with torch.enable_grad(), paths.following():
        outputs = zip(rows, model.run_rows(rows), targets, strict=True)
        values = torch.stack([_value(model, row, model.result_of(row, out), target) for row, out, target in outputs])
        total = values.sum()
    require(total.isfinite(), "the logits are not finite; check the model's weights and its dtype")
    cut = "a patch replaces the whole residual stream or the logits, or drops their gradient"
    cut += ", so no direct path can be followed; compute the patch from its argument, or remove it"
    require(total.requires_grad, cut)
    gradients = torch.autograd.grad(total, list(paths.leaves.values()), allow_unused=True)

    shares = {}  # [B, heads]
    for (path, leaf), gradient in zip(paths.leaves.items(), gradients, strict=True):
        require(gradient is not None or path != EMBEDDING, cut)
        # A mixer whose output a patch replaces has no gradient, and no share.
        products = leaf.detach().float() * (0 if gradient is None else gradient)
        count = paths.head_count(path) if path in paths.mixers else 1
        shares[path] = products.to("cpu", torch.float64).unflatten(-1, (count, -1)).sum((1, 3))
    for row, value in enumerate(values.tolist()):
        heads = {path: shares[path][row].float() for path in paths.mixers if path in shares}
        others = {path: float(own[row]) for path, own in shares.items() if path not in heads}
        yield Attribution(value, others.pop(EMBEDDING), heads, others)


def _value(model: AnyModel, row: TokenRow, result: Tensor, target: Target) -> Tensor:
    names = model.logit_names(row)
    logits = (result if names else result[-1]).to("cpu", torch.float64)

    def index(name: object) -> int:
        if not names:
            return token_id(model, name, len(logits))
        key = name if isinstance(name, str) else str(plain(name)).lower()  # A score's level, or True or False.
        require(key in names, f"the target must be one of {', '.join(names)}, not {name!r}")
        return names.index(key)

    if isinstance(target, tuple):
        require(len(target) == 2, f"a difference is a tuple of two targets, not of {len(target)}")
        return logits[index(target[0])] - logits[index(target[1])]
    chosen = index(target)
    if len(names) < 2:
        return logits[chosen]
    others = torch.cat((logits[:chosen], logits[chosen + 1 :]))
    return logits[chosen] - others[others.argmax()]
