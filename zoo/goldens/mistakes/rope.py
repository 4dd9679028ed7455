"""Mistakes in rotary position embedding."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from refzoo.ops import Rope, RopeConfig, Rotate, Yarn
from refzoo.ops.rope import Pairing, Rotation

from ..runs import Run
from .mistake import Mistake, Setting, Site

PAIRINGS: dict[str, Pairing] = {"adjacent": "adjacent", "half-split": "half"}  # by the name in a report
NARROW_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
LEAST_BASE = 1.01  # A fit may try any positive number, and a base must be above 1.


def turn_by(config: RopeConfig, x: Tensor, rotation: Rotation) -> Tensor:
    other = Rope(config, x.shape[-1]).forward(rotation.positions, x.dtype)
    return Rotate(config.pairing).forward(x, other)


def _turn_at(site: Site[Rotate, Setting], x: Tensor, positions: Tensor) -> Tensor:
    return site.right(x, site.rope.forward(positions, x.dtype))


def _other_pairing(site: Site[Rotate, str], x: Tensor, rotation: Rotation) -> Tensor:
    return turn_by(replace(site.rope.config, pairing=PAIRINGS[site.value]), x, rotation)


def _other_base(site: Site[Rotate, float], x: Tensor, rotation: Rotation) -> Tensor:
    return turn_by(replace(site.rope.config, base=max(site.value, LEAST_BASE)), x, rotation)


def _unscaled(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    config = site.rope.config
    return turn_by(RopeConfig(config.base, width=config.width), x, rotation)


def _other_scale(site: Site[Rotate, float], x: Tensor, rotation: Rotation) -> Tensor:
    return turn_by(replace(site.rope.config, scale=site.value), x, rotation)


def _scaled_twice(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    return turn_by(replace(site.rope.config, scale=site.rope.config.scale**2), x, rotation)


def _shifted(site: Site[Rotate, int], x: Tensor, rotation: Rotation) -> Tensor:
    return _turn_at(site, x, rotation.positions + site.value)


def _at_zero(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    return _turn_at(site, x, rotation.positions * 0)


def _backwards(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    return _turn_at(site, x, -rotation.positions)


def _half_width(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    even_half = x.shape[-1] // 4 * 2
    return turn_by(replace(site.rope.config, width=even_half, factors=None, longrope=None), x, rotation)


def _whole_width(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    return turn_by(replace(site.rope.config, width=None, factors=None, longrope=None), x, rotation)


def _spread_over_head(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    """θ^(−2j/d) over r channels is the right formula with a base of θ^(r/d)."""
    config = site.rope.config
    share = (config.width or x.shape[-1]) / x.shape[-1]
    return turn_by(replace(config, base=config.base**share), x, rotation)


def _in_place(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin, _ = rotation
    first, second, rest = x.tensor_split((cos.shape[-1], 2 * cos.shape[-1]), -1)
    first = first * cos - second * sin
    return torch.cat((first, first * sin + second * cos, rest), -1)


def _by_head(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    return _turn_at(site, x.transpose(1, 2), torch.arange(x.shape[2], device=x.device)[None]).transpose(1, 2)


def _from_the_prompts_end(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    return _turn_at(site, x, rotation.positions - len(site.run.inputs.passes()[""].ids))


def _at_the_prompts_end(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
    return _turn_at(site, x, rotation.positions.clamp(max=len(site.run.inputs.passes()[""].ids)))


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


def _other_yarn(change: Callable[[Yarn], Yarn]) -> Callable[..., Tensor]:
    def wrong(site: Site[Rotate, None], x: Tensor, rotation: Rotation) -> Tensor:
        config = site.rope.config
        assert config.yarn
        return turn_by(replace(config, yarn=change(config.yarn)), x, rotation)

    return wrong


def _has_yarn(run: Run, module: nn.Module) -> bool:
    return run.rope is not None and run.rope.config.yarn is not None


YARN_CHANGES: dict[str, Callable[[Yarn], Yarn]] = {
    "YaRN without its attention factor": lambda yarn: replace(yarn, attention_factor=1.0),
    "YaRN with its attention factor applied twice": lambda yarn: replace(yarn, attention_factor=yarn.magnitude**2),
    "YaRN's blend computed from the extended context, in place of the original one": lambda yarn: replace(
        yarn, original_context=round(yarn.original_context * yarn.factor)
    ),
    "YaRN's blend with its ends rounded otherwise": lambda yarn: replace(yarn, truncate=not yarn.truncate),
}
_mistake = partial(Mistake, needs_rope=True)
MISTAKES = (
    _mistake("RoPE pairing on {} pairs", Rotate, _other_pairing, tuple(PAIRINGS)),
    _mistake("RoPE on the whole head, where only its first channels turn", Rotate, _whole_width),
    _mistake(
        "RoPE frequencies spread over the whole head, in place of the channels that turn", Rotate, _spread_over_head
    ),
    _mistake(
        "a RoPE base (theta) of {:,.0f}", Rotate, _other_base, (1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7), fitted=True
    ),
    _mistake("RoPE without the checkpoint's scale (YaRN, Llama 3 or linear)", Rotate, _unscaled),
    _mistake("RoPE's linear scale applied twice", Rotate, _scaled_twice),
    _mistake("a RoPE frequency scale of {:.4g}", Rotate, _other_scale, (0.125, 0.25, 0.5, 0.9, 2.0, 4.0), fitted=True),
    _mistake("RoPE positions off by {:+d}", Rotate, _shifted, (1, -1, 2)),
    _mistake("RoPE positions that stay at 0", Rotate, _at_zero),
    _mistake("RoPE turning the wrong way", Rotate, _backwards),
    _mistake("RoPE on only half of each head", Rotate, _half_width),
    _mistake("RoPE done in place, so that the second half reads the turned first half", Rotate, _in_place),
    _mistake("RoPE positions that run along the heads, in place of the tokens", Rotate, _by_head),
    _mistake("RoPE positions that count the steps from 0", Rotate, _from_the_prompts_end, in_steps=True),
    _mistake("RoPE positions that stay at the prompt's length", Rotate, _at_the_prompts_end, in_steps=True),
    *(_mistake(cause, Rotate, _other_yarn(change), only_if=_has_yarn) for cause, change in YARN_CHANGES.items()),
    *(
        _mistake(f"RoPE {part} held in {{}}", Rotate, _rounded(part), tuple(NARROW_TYPES))
        for part in ("positions", "frequencies", "angles", "cosines and sines")
    ),
)
