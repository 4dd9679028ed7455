"""Whether a failure is only the rounding of a coarser arithmetic than the one that was stated."""

from collections.abc import Callable, Iterator, Sequence

from refzoo.goldens.judge.verdicts import Line, first_wrong
from refzoo.goldens.record.arithmetic import BFLOAT16, CACHE_TYPES, FLOAT16, FLOAT32, GGML, INT8, Arithmetic

# These arithmetics go from fine to coarse. Each is paired with the largest error that it could explain.
LADDER = (
    (FLOAT32.with_cache(CACHE_TYPES["float16"]), 1e-3),
    (FLOAT16, 1e-2),
    (FLOAT32.with_cache(CACHE_TYPES["bfloat16"]), 3e-2),
    (FLOAT32.with_cache(CACHE_TYPES["q8_0"]), 0.1),
    (BFLOAT16, 0.1),
    (GGML, 0.1),
    (INT8, 0.3),
)
LOOSENED = 100  # as a factor on a limit


def coarser_arithmetic(
    own: Arithmetic, lines: Sequence[Line], is_gguf: bool, judge: Callable[[Arithmetic], Sequence[Line]]
) -> Arithmetic | None:
    """The finest one that passes the port, and whose rounding shows in the places where the port is off."""
    if any("fault" in line for line in lines):
        return None
    worst = max(line["error"] or 0 for line in lines if not line["passed"])
    for arithmetic in _candidates(own, worst, is_gguf):
        new_lines = judge(arithmetic)
        if len(new_lines) == len(lines) and not first_wrong(new_lines):
            return arithmetic if _shows_everywhere(lines, new_lines, arithmetic.name == own.name) else None
    return None


def _candidates(own: Arithmetic, worst: float, is_gguf: bool) -> Iterator[Arithmetic]:
    names = [arithmetic.name for arithmetic, _ in LADDER]
    for arithmetic, reach in LADDER:
        if worst > reach or (arithmetic.ggml and not is_gguf) or (arithmetic.int8 and own.dtype != INT8.dtype):
            continue
        if arithmetic.cache:
            if own.cache is None and (own.name == FLOAT32.name or arithmetic.cache.name == "q8_0"):
                yield own.with_cache(arithmetic.cache)
        elif names.index(arithmetic.name) > names.index(own.name):
            yield arithmetic.with_cache(own.cache)


def _shows_everywhere(lines: Sequence[Line], new_lines: Sequence[Line], is_in_cache: bool) -> bool:
    """A mistake in one place leaves the others exact, which no rounding would. A prompt may go around the cache."""
    loosened = [old for old, new in zip(lines, new_lines, strict=True) if new["limit"] > LOOSENED * old["limit"]]
    inexact = [line for line in loosened if line["error"]]
    return sum(not line["passed"] for line in inexact) >= (0.5 if is_in_cache else 0.9) * len(inexact)


def flags_for(arithmetic: Arithmetic) -> str:
    cache = f" --cache-type {arithmetic.cache.name}" if arithmetic.cache else ""
    return f"--arithmetic {arithmetic.name}{cache}"
