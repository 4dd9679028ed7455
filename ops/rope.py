"""Rotary position embedding: pairs of channels are rotated by an angle that grows with the position."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .errors import require
from .norms import at_least_float32

Pairing = Literal["half", "adjacent"]


@dataclass(frozen=True)
class Yarn:
    """Pairs that rotate over `beta_fast` times in the original context keep their frequency, those
    under `beta_slow` are slowed by `factor`, and those between are blended."""

    factor: float
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True  # round the ends of the blend outwards, to whole pairs
    attention_factor: float | None = None  # None: 0.1 · ln(factor) + 1

    @property
    def magnitude(self) -> float:
        return self.attention_factor or 0.1 * math.log(max(self.factor, 1.0)) + 1.0

    def slowed_share(self, base: float, width: int, dtype: torch.dtype) -> Tensor:
        low, high = (
            width * math.log(self.original_context / (turns * math.tau)) / (2 * math.log(base))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, width - 1)
        return ((torch.arange(width // 2, dtype=dtype) - low) / (high - low or 1e-3)).clamp(0, 1)


@dataclass(frozen=True)
class Llama3Scaling:
    """Like YaRN, but the blend is linear in the number of turns, from `low` to `high`."""

    factor: float
    original_context: int
    low: float = 1.0
    high: float = 4.0

    def slowed_share(self, frequencies: Tensor) -> Tensor:
        turns = self.original_context * frequencies / math.tau
        return ((self.high - turns) / (self.high - self.low or 1e-9)).clamp(0, 1)


@dataclass(frozen=True)
class LongRope:
    """Each frequency is divided by a factor of its own, from one list for the original context or another past it.

    The list is chosen once, and not by each call's length, since a switch would outdate every cached key.
    """

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_context: int
    magnitude: float = 1.0  # multiplies cos and sin, with either list
    is_long: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "short_factors", tuple(self.short_factors))
        object.__setattr__(self, "long_factors", tuple(self.long_factors))
        require(len(self.short_factors) == len(self.long_factors), "LongRoPE needs as many long factors as short ones")

    @property
    def factors(self) -> tuple[float, ...]:
        return self.long_factors if self.is_long else self.short_factors


@dataclass(frozen=True)
class RopeConfig:
    base: float = 10_000.0
    scale: float = 1.0  # multiplies every frequency
    pairing: Pairing = "half"  # channel i is paired with i + width/2, or 2i with 2i + 1
    width: int | None = None  # channels that are rotated; None is the whole head
    factors: tuple[float, ...] | None = None  # one divisor per frequency
    llama3: Llama3Scaling | None = None
    yarn: Yarn | None = None
    longrope: LongRope | None = None

    def __post_init__(self) -> None:
        require(self.pairing in ("half", "adjacent"), f"RoPE pairing {self.pairing!r} is not 'half' or 'adjacent'")
        require(self.base > 1, f"the RoPE base must be above 1, not {self.base}")
        if self.factors is not None:  # A list would make the config unhashable.
            object.__setattr__(self, "factors", tuple(self.factors))

    @property
    def magnitude(self) -> float:
        """What cos and sin are multiplied by."""
        # This is a list, since `torch.compile` cannot trace a generator here.
        return math.prod([scaling.magnitude for scaling in (self.yarn, self.longrope) if scaling])

    def frequencies(self, head_dim: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Radians per position, for each pair."""
        width = self.width or head_dim
        frequencies = 1.0 / self.base ** (torch.arange(0, width, 2, dtype=dtype) / width)
        if self.llama3:
            slowed = self.llama3.slowed_share(frequencies)
            frequencies = frequencies.lerp(frequencies / self.llama3.factor, slowed)
        if self.yarn:
            slowed = self.yarn.slowed_share(self.base, width, dtype)
            frequencies = frequencies.lerp(frequencies / self.yarn.factor, slowed)
        if self.factors:
            frequencies = frequencies / torch.tensor(self.factors, dtype=dtype)
        if self.longrope:
            frequencies = frequencies / torch.tensor(self.longrope.factors, dtype=dtype)
        return frequencies * self.scale


class Rotation(NamedTuple):
    cos: Tensor  # [B, T, 1, width / 2]
    sin: Tensor
    positions: Tensor  # [B, T]

    def to(self, device: torch.device) -> "Rotation":
        if device == self.cos.device:
            return self
        return Rotation(self.cos.to(device), self.sin.to(device), self.positions.to(device))


class Rope(nn.Module):
    """Positions [B, T] to their rotation, computed once for all layers and heads."""

    def __init__(self, config: RopeConfig, head_dim: int) -> None:
        super().__init__()
        width = config.width or head_dim
        require(width % 2 == 0 and 0 < width <= head_dim, f"RoPE cannot rotate {width} of {head_dim} channels")
        for factors in (config.factors, config.longrope and config.longrope.factors):
            require(not factors or len(factors) == width // 2, f"RoPE needs {width // 2} factors")
        self.config = config
        self.head_dim = head_dim
        # The frequencies are no buffer, since module.to(torch.bfloat16) would round one.
        self._frequencies: dict[tuple[RopeConfig, int, torch.dtype, torch.device], Tensor] = {}

    def forward(self, positions: Tensor, dtype: torch.dtype = torch.float32) -> Rotation:
        wide = at_least_float32(dtype)
        key = (self.config, self.head_dim, wide, positions.device)
        if key not in self._frequencies:
            self._frequencies[key] = self.config.frequencies(self.head_dim, wide).to(positions.device)
        angles = positions[..., None, None] * self._frequencies[key]
        magnitude = self.config.magnitude
        return Rotation((angles.cos() * magnitude).to(dtype), (angles.sin() * magnitude).to(dtype), positions)


class Rotate(nn.Module):
    """Rotates x [B, T, heads, Dh], for any number of heads. Channels past the rotated width pass through."""

    def __init__(self, pairing: Pairing = "half") -> None:
        super().__init__()
        self.pairing = pairing

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        cos, sin, _ = rotation
        pairs = cos.shape[-1]
        if self.pairing == "half":
            a, b, rest = x.tensor_split((pairs, 2 * pairs), -1)
            return torch.cat((a * cos - b * sin, a * sin + b * cos, rest), -1)
        a, b, rest = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2], x[..., 2 * pairs :]
        return torch.cat((torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2), rest), -1)
