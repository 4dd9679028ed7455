"""An adapter that trains on as an adapter: its factors are taken out of the weights that `load` merged them into."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import torch

from refzoo.fast.matrices import AdaptedMatrix
from refzoo.fast.packed import Packed
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.edits import EDITS_LISTED
from refzoo.loaders.lora import Factors, LowRank
from refzoo.loaders.rounding import HEADS
from refzoo.loaders.weights import skeleton
from refzoo.model import AnyModel
from refzoo.ops.errors import require

from .methods import lora_targets
from .recipe import Recipe

ADVICE = "leave out adapter_only, to train the merged model"


def take_factors(model: AnyModel, may_overwrite: bool) -> dict[str, Factors]:
    """Leaves the base's weights in the model. Gives the factors by their layers' paths.

    Without `may_overwrite`, the merged values are left as they are for whoever shares them.
    """
    updates = _updates(model)
    factors = dict(_separate(updates))
    _require_none(factors.keys() - lora_targets(model.module, None), "updates")
    sizes = {(len(pair.down), pair.scale) for pair in factors.values()}
    require(len(sizes) == 1, f"the adapter's layers do not have one rank and one alpha; {ADVICE}")
    for name in updates:
        layer = model.module.get_submodule(name.removesuffix(".weight"))
        if isinstance(layer, Packed):
            assert isinstance(layer.matrix, AdaptedMatrix)
            vars(layer)["matrix"] = layer.matrix.base
            continue
        weight = layer.get_parameter("weight")
        values = replace(model.origin.stored[name], convert=None).read(weight.dtype, weight.device)
        weight.data = weight.data.copy_(values) if may_overwrite else values
    return factors


def _updates(model: AnyModel) -> dict[str, LowRank]:
    adapter = model.origin.adapter
    assert adapter
    _require_none(adapter.skipped, "has tensors for")
    _require_none([name for name in adapter.replaced if not name.startswith(HEADS)], "replaces")
    _require_none([name for name in ("model.embed_tokens", "lm_head") if adapter.changes(f"{name}.weight")], "updates")
    with warnings.catch_warnings(action="ignore"):  # Loading has given them.
        return adapter.fit(skeleton(model.config))


def _require_none(parts: Collection[str], verb: str) -> None:
    listed = "; ".join(sorted(parts)[:EDITS_LISTED])
    require(not parts, f"the adapter {verb} {listed}, and only a head and the blocks' LoRA can train on; {ADVICE}")


def _separate(updates: Mapping[str, LowRank]) -> Iterator[tuple[str, Factors]]:
    """Undoes `as_stacks`, which joins two of an expert's layers in one pair of factors, and fills gaps with zeros."""
    by_down: dict[Stored, list[str]] = defaultdict(list)
    for name in sorted(updates, key=lambda name: updates[name].up.stored.offset):
        by_down[updates[name].down.stored].append(name)
    for names in by_down.values():
        for place, name in enumerate(names):
            update = updates[name]
            up, down = (factor.read(torch.device("cpu")) for factor in (update.up, update.down))
            rank, rest = divmod(len(down), len(names))
            own = slice(place * rank, (place + 1) * rank)
            is_apart = not rest and up[:, own].count_nonzero() == up.count_nonzero()
            require(is_apart, f"the adapter shares one factor between {' and '.join(names)}; {ADVICE}")
            if up.any() or down[own].any():
                yield name.removesuffix(".weight"), Factors(up[:, own], down[own], update.scale)


def recipe_for(factors: Mapping[str, Factors], model: AnyModel, recipe: Recipe, stated: Collection[str]) -> Recipe:
    """The recipe with the adapter's rank and alpha. `stated` names the settings that the user gave."""
    first = next(iter(factors.values()))
    rank = len(first.down)
    own = {"rank": rank, "alpha": float(f"{first.scale * rank:.12g}")}
    for name, value in own.items():
        given = vars(recipe)[name]
        agrees = name not in stated or f"{given:.6g}" == f"{value:.6g}"  # A GGUF holds alpha in float32.
        require(agrees, f"{name} is {given}, and the adapter's is {value}; leave out {name}")
    others = factors.keys() ^ set(lora_targets(model.module, recipe.targets)) if recipe.targets else ()
    require(not others, f"targets and the adapter differ in {min(others, default='')}; leave out targets")
    return replace(recipe, rank=rank, alpha=own["alpha"])


def factors_checksum(factors: Mapping[str, Factors]) -> int:
    checksum = 0
    for path, (up, down, _) in factors.items():
        checksum = zlib.crc32(path.encode() + up.numpy().tobytes() + down.numpy().tobytes(), checksum)
    return checksum
