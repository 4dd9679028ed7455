"""Mistakes in rotary position embedding."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from refzoo.ops import Rope, RopeConfig, Rotate, Yarn
from refzoo.ops.rope import Pairing, Rotation

from .mistake import Mistake, Setting, Site

PAIRINGS: dict[str, Pairing] = {"adjacent": "adjacent", "half-split": "half"}  # by the name in a report
NARROW_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
BASES = (1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7)
SCALES = (0.125, 0.25, 0.5, 0.9, 2.0, 4.0)
LEAST_BASE = 1.01  # A fit may try any positive number, and a base must be above 1.


def rotate_by(config: RopeConfig, x: Tensor, rotation: Rotation) -> Tensor:
    other = Rope(config, x.shape[-1]).forward(rotation.positions, x.dtype)
    return Rotate(config.pairing).forward(x, other)


def _rotate_at(site: Site[Rotate, Setting], x: Tensor, positions: Tensor) -> Tensor:
    return site.right(x, site.rope.forward(positions, x.dtype))


def _in_config(cause: str, change: Callable[[RopeConfig, Any], RopeConfig], **options: Any) -> Mistake:
    """`change` takes the right config and the mistake's value."""

    def wrong(site: Site[Rotate, Setting], x: Tensor, rotation: Rotation) -> Tensor:
        return rotate_by(change(site.rope.config, site.value), x, rotation)

    return Mistake(cause, Rotate, wrong, needs_rope=True, **options)


def at_positions(cause: str, moved: Callable[[Tensor, int], Tensor], **options: Any) -> Mistake:
    """`moved` takes the right positions and the mistake's value."""

    def wrong(site: Site[Rotate, int], x: Tensor, rotation: Rotation) -> Tensor:
        return _rotate_at(site, x, moved(rotation.positions, site.value))

    return Mistake(cause, Rotate, wrong, needs_rope=True, **options)


def _half_width(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    even_half = x.shape[-1] // 4 * 2
    return rotate_by(replace(site.rope.config, width=even_half, factors=None, longrope=None), x, rotation)


def _spread_over_head(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    """θ^(−2j/d) over r channels is the right formula with a base of θ^(r/d)."""
    config = site.rope.config
    share = (config.width or x.shape[-1]) / x.shape[-1]
    return rotate_by(replace(config, base=config.base**share), x, rotation)


def _in_place(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin, _ = rotation
    first, second, rest = x.tensor_split((cos.shape[-1], 2 * cos.shape[-1]), -1)
    first = first * cos - second * sin
    return torch.cat((first, first * sin + second * cos, rest), -1)


def _by_head(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    return _rotate_at(site, x.transpose(1, 2), torch.arange(x.shape[2], device=x.device)[None]).transpose(1, 2)


def _from_the_prompts_end(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    return _rotate_at(site, x, rotation.positions - len(site.run.inputs.passes()[""].ids))


def _at_the_prompts_end(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    return _rotate_at(site, x, rotation.positions.clamp(max=len(site.run.inputs.passes()[""].ids)))


def _rounded(part: str) -> Callable[..., Tensor]:
    def wrong(site: Site[Rotate, str], x: Tensor, rotation: Rotation) -> Tensor:
        def held(name: str, values: Tensor) -> Tensor:
            return (values.to(NARROW_TYPES[site.value]) if name == part else values).to(x)

        config = site.rope.config
        frequencies = held("frequencies", config.frequencies(site.rope.head_dim, x.dtype))
        angles = held("angles", held("positions", rotation.positions)[..., None, None] * frequencies)
        cos, sin = (held("cosines and sines", turn * config.magnitude) for turn in (angles.cos(), angles.sin()))
        return site.right(x, Rotation(cos, sin, rotation.positions))

    return wrong


def _in_yarn(cause: str, change: Callable[[Yarn], Yarn]) -> Mistake:
    return _in_config(
        cause,
        lambda config, _: replace(config, yarn=config.yarn and change(config.yarn)),
        only_if=lambda run, module: run.rope.config.yarn is not None,
    )


YARN_CHANGES: dict[str, Callable[[Yarn], Yarn]] = {
    "YaRN without its attention factor": lambda yarn: replace(yarn, attention_factor=1.0),
    "YaRN with its attention factor applied twice": lambda yarn: replace(yarn, attention_factor=yarn.magnitude**2),
    "YaRN's blend computed from the extended context, in place of the original one": lambda yarn: replace(
        yarn, original_context=round(yarn.original_context * yarn.factor)
    ),
    "YaRN's blend with its ends rounded otherwise": lambda yarn: replace(yarn, truncate=not yarn.truncate),
}
_fitted = partial(_in_config, fitted=True)
_mistake = partial(Mistake, needs_rope=True)
MISTAKES = (
    _in_config(
        "RoPE pairing on {} pairs", lambda rope, name: replace(rope, pairing=PAIRINGS[name]), values=tuple(PAIRINGS)
    ),
    _in_config(
        "RoPE on the whole head, where only its first channels are rotated",
        lambda rope, _: replace(rope, width=None, factors=None, longrope=None),
    ),
    _mistake(
        "RoPE frequencies spread over the whole head, in place of the rotated channels", Rotate, _spread_over_head
    ),
    _fitted(
        "a RoPE base (theta) of {:,.0f}", lambda rope, base: replace(rope, base=max(base, LEAST_BASE)), values=BASES
    ),
    _in_config(
        "RoPE without the checkpoint's scale (YaRN, Llama 3 or linear)",
        lambda rope, _: RopeConfig(rope.base, width=rope.width),
    ),
    _in_config("RoPE's linear scale applied twice", lambda rope, _: replace(rope, scale=rope.scale**2)),
    _fitted("a RoPE frequency scale of {:.4g}", lambda rope, scale: replace(rope, scale=scale), values=SCALES),
    at_positions("RoPE positions off by {:+d}", lambda positions, shift: positions + shift, values=(1, -1, 2)),
    at_positions("RoPE positions that stay at 0", lambda positions, _: positions * 0),
    at_positions("RoPE rotating the wrong way", lambda positions, _: -positions),
    _mistake("RoPE on only half of each head", Rotate, _half_width),
    _mistake("RoPE done in place, so that the second half reads the rotated first half", Rotate, _in_place),
    _mistake("RoPE positions that run along the heads, in place of the tokens", Rotate, _by_head),
    _mistake("RoPE positions that count the steps from 0", Rotate, _from_the_prompts_end, in_steps=True),
    _mistake("RoPE positions that stay at the prompt's length", Rotate, _at_the_prompts_end, in_steps=True),
    *(_in_yarn(cause, change) for cause, change in YARN_CHANGES.items()),
    *(
        _mistake(f"RoPE {part} held in {{}}", Rotate, _rounded(part), tuple(NARROW_TYPES))
        for part in ("positions", "frequencies", "angles", "cosines and sines")
    ),
)
