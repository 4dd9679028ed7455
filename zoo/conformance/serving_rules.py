"""The mistakes of serving engines, derived from a case's requests: what else a token could have seen, and where."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from refzoo.batching import common_length

from .stored_suite import History
from .trials import EMPTY, NEWEST, Keys, Trial, Trials, Weights

PAGES = (16, 32, 64, 128, 256, 8, 4)  # Of two sizes that give the same numbers, the more usual is named.
SPLITS = (2, 3, 4, 8)
CHUNK_STEP = 8  # A prefill's chunks are taken to be a multiple of this.
PAD_ID = 0
ALL = 2**20  # as a reach


def _shares(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)


MERGES: dict[str, Weights] = {
    "their outputs are averaged": lambda sums, fades: _shares(sums.sign()),
    "their outputs are added": lambda sums, fades: sums.sign(),
    "they are not rescaled to one peak": lambda sums, fades: _shares(sums),
    "their outputs are not rescaled to one peak": lambda sums, fades: sums / (sums * fades).sum(-1, keepdim=True),
    "their sums are not rescaled to one peak": lambda sums, fades: fades * _shares(sums),
    "they are weighted by their peaks alone": lambda sums, fades: _shares(fades),
    "their log-sum-exps are taken to be in base 2": lambda sums, fades: _shares((sums * fades) ** math.log(2)),
    "their log-sum-exps are in base 2, and are taken to be in base e": lambda sums, fades: _shares(
        (sums * fades) ** (1 / math.log(2))
    ),
}


class Other(NamedTuple):
    """Another request, as far as it had come when the wrong logits were made."""

    name: str
    ids: list[int]
    keys: Keys
    history: History


@dataclass
class Scene:
    trials: Trials
    own: History
    keys: Keys  # the request's own
    others: list[Other]
    earlier: list[Other]  # those of them that come before it in the case
    together: bool

    @property
    def position(self) -> int:
        """That of the token whose logits are wrong."""
        return len(self.trials.ids) - 1

    def mistakes(self) -> Iterator[Trial]:
        in_prompt = self.position < self.own.prompt
        of_prompts = (_after_a_hit, _rejected_hits, _false_hits, _in_one_prefill, _in_chunks)
        of_steps = (_in_rounds, _positions, _slots, _pages)
        for rule in (*(of_prompts if in_prompt else of_steps), _other_rows, _merges):
            yield from rule(self)


def _filled(keys: Keys, count: int) -> Keys:
    return (keys + [EMPTY] * count)[:count]


def _with(keys: Keys, start: int, others: Keys) -> Keys:
    return (keys[:start] + others + keys[start + len(others) :])[: len(keys)]


def _seeing(scene: Scene, cause: str, slots: Keys) -> Trial:
    """The wrong token sees just these."""
    return Trial(cause, scene.position, slots, reach=-1)


def _in_rounds(scene: Scene) -> Iterator[Trial]:
    position, keys = scene.position, scene.keys
    for start, ids, accepted in scene.own.rounds:
        end = start + accepted
        if start <= position < end:
            row = position - start
            cause = "a step of several tokens"
            whole = Trial(cause, start, keys[:start], ids=ids, row=row)
            yield whole._replace(cause=f"{cause} that has no causal mask", reach=ALL)
            yield whole._replace(cause=f"{cause} whose causal mask starts at slot 0", reach=-start)
            yield Trial(f"{cause} that all have the first one's position", position, keys[:position], -row)
            yield Trial(f"{cause} that do not see each other", position, keys[:start])
        if end == position and (rejected := ids[accepted:]):
            stale = scene.trials.keys_of(scene.own.ids[:end] + rejected)[end:]
            for count in dict.fromkeys((len(rejected), 1, max(len(rejected) - 1, 1))):
                cause = f"a rejected token that stayed in the cache ({count} of {len(rejected)})"
                fed = [*rejected[:count], scene.own.ids[end]]
                yield Trial(f"{cause}, and counts in the positions", end, keys[:end], ids=fed)
                yield Trial(cause, end, keys[:end] + stale[:count])
                yield Trial("positions that still count rejected tokens", end, keys[:end], count)
            yield _seeing(scene, "a rejected token that stayed in the slot of the next one", keys[:end] + stale[:1])
            for count in range(1, min(len(ids), end) + 1):
                for shift in (0, -count):
                    yield Trial(
                        f"a rollback that also drops {count} of the kept tokens", end, keys[: end - count], shift
                    )


def _positions(scene: Scene) -> Iterator[Trial]:
    position = scene.position
    past = scene.keys[:position]
    for shift in (1, -1):
        yield Trial(f"a step whose position is off by {shift:+}", position, past, shift)
    yield Trial("steps whose positions start at 0", position, past, -scene.own.prompt)
    if offset := sum(other.history.prompt for other in scene.earlier):
        for shift in (offset, -offset):
            yield Trial("positions that count the tokens of the rows before", position, past, shift)
    for other in scene.others:
        theirs = len(other.keys) - 1
        yield Trial(f"a row that has the position of {other.name}", position, past, theirs - position)
        cause = f"a row that has the length of {other.name}"
        yield _seeing(scene, cause, _filled([*past, NEWEST], theirs + 1))
        yield Trial(cause, position, _filled(past, theirs))
        yield Trial(f"{cause}, and its position", position, _filled(past, theirs), theirs - position)


def _slots(scene: Scene) -> Iterator[Trial]:
    """A key that goes to the wrong page keeps its place within the page."""
    position = scene.position
    right = [*scene.keys[:position], NEWEST]
    yield _seeing(scene, "a step that does not see its own key", right[:-1])
    padding = scene.trials.keys_of([PAD_ID])
    for slot in reversed(range(position + 1)):
        is_at_an_end = slot in (0, position - 1, position)
        if slot < position and (is_at_an_end or (position - slot) % min(PAGES) == 0):
            cause = f"keys in the wrong slot: those of position {position} are written over position {slot}"
            yield _seeing(scene, cause, _with(right, slot, [NEWEST]))
            yield _seeing(scene, cause, [*_with(right, slot, [NEWEST])[:-1], EMPTY])
            yield Trial(cause, position, right[:slot] + right[slot + 1 : -1])
        # Padding is given slot 0 or -1, which is the first or the last of some page.
        if is_at_an_end or slot % min(PAGES) in (0, min(PAGES) - 1):
            cause = f"keys that are never written, or that padding writes over: position {slot} has zeros"
            yield _seeing(scene, cause, _with(right, slot, [EMPTY]))
            cause = f"keys in the wrong slot: a row of padding writes over position {slot} of this request"
            yield _seeing(scene, cause, _with(right, slot, padding))
        for other in scene.others:
            if is_at_an_end or (len(other.keys) - 1 - slot) % min(PAGES) == 0:
                cause = f"keys in the wrong slot: {other.name} writes over position {slot} of this request"
                yield _seeing(scene, cause, _with(right, slot, other.keys[-1:]))


def _pages(scene: Scene) -> Iterator[Trial]:
    position = scene.position
    right = [*scene.keys[:position], NEWEST]
    sources = {"this request": scene.keys[:position]} | {other.name: other.keys for other in scene.others}
    for size in PAGES:
        last = position // size * size
        unused = last + size - len(right)
        cause = f"a last page of {size} whose unused slots are seen"
        yield _seeing(scene, cause, right + [EMPTY] * unused)
        for other in scene.others:
            stale = _filled(other.keys[len(right) :], unused)
            yield _seeing(scene, f"{cause}, with stale keys of {other.name}", right + stale)
        if last:
            yield _seeing(scene, f"attention that reads only the last page of {size}", right[last:])
            yield _seeing(scene, f"attention that reads only the first page of {size}", right[:size])
        for start in {0, last, max(last - size, 0)}:
            page = f"the page of {size} from position {start}"
            yield _seeing(scene, f"attention that leaves out {page}", right[:start] + right[start + size :])
            contents = {"is empty, as when it is not copied": [EMPTY] * size}
            for name, keys in sources.items():
                for theirs in {0, start, (len(keys) - 1) // size * size}:
                    contents[f"holds the keys of {name} from position {theirs}"] = _filled(keys[theirs:], size)
            for content, keys in contents.items():
                slots = _with(right, start, keys)
                yield _seeing(scene, f"a wrong page: {page} {content}", slots)
                yield Trial(f"a wrong page: {page} {content}", position, slots[:-1])


def _other_rows(scene: Scene) -> Iterator[Trial]:
    position = scene.position
    past = scene.keys[:position]
    for other in scene.others:
        yield Trial(f"the logits of {other.name} in place of this one's", 0, [], ids=other.ids)
        if position < scene.own.prompt:
            continue
        yield Trial(f"a row that is fed the token of {other.name}", position, past, ids=other.ids[-1:])
        cause = f"a row that sees the keys of {other.name}"
        for count in (position, len(other.keys) - 1):
            yield Trial(f"{cause} in place of its own", position, _filled(other.keys, count))
            yield _seeing(scene, f"{cause} in place of its own", _filled(other.keys, count + 1))
        yield Trial(f"{cause}, and has its position", position, other.keys[:-1], len(other.keys) - 1 - position)
        for count in (other.history.prompt, len(other.keys)):
            yield Trial(f"{cause} besides its own", position, past + other.keys[:count])


def _after(scene: Scene, count: int, prefix: str) -> Iterator[Trial]:
    """The prompt's first `count` tokens are in the cache, and one pass has the rest."""
    past = scene.keys[:count]
    yield Trial(f"positions that start again at 0 after {prefix}", count, past, -count)
    for shift in (1, -1, count):
        yield Trial(f"positions that are off by {shift:+} after {prefix}", count, past, shift)
    yield Trial(f"a causal mask that starts again at slot 0 after {prefix}", count, past, reach=-count)
    yield Trial(f"no causal mask after {prefix}", count, past, reach=ALL)
    yield Trial(f"attention that leaves out {prefix}", count, [])
    for early in sorted({count % size for size in PAGES} - {0}):
        cause = f"keys in the wrong slots: after {prefix}, they are written from the page's start, {early} slots early"
        yield Trial(cause, count, past[:-early], reach=early, unwritten=early)


def _after_a_hit(scene: Scene) -> Iterator[Trial]:
    """The prompt's first tokens are rightly taken from the cache, and the rest go wrong."""
    position, keys = scene.position, scene.keys
    commons = [common_length(scene.trials.ids, other.ids) for other in scene.others]
    hits = {min(common, position) // size * size for common in commons for size in (1, *PAGES)} - {0}
    if position + 1 in commons:
        cause = "a prompt that is wholly in the cache, whose last token is run again after itself"
        for shift in (0, 1):
            yield Trial(cause, position, keys[: position + 1], shift)
    for hit in sorted(hits, reverse=True):
        past = keys[:hit]
        prefix = f"a cached prefix of {hit} tokens"
        yield from _after(scene, hit, prefix)
        for start in {0, *((hit - 1) // size * size for size in PAGES)}:
            cause = f"{prefix} that is empty from position {start}, as when a page is not copied"
            yield Trial(cause, hit, _filled(past[:start], hit))
        for other, common in zip(scene.others, commons, strict=True):
            for end in {hit, *(common // size * size + size for size in PAGES)} if common < hit else ():
                cause = f"a stale or wrongly shared page: {other.name} wrote over {prefix}, from position {common}"
                yield Trial(cause, hit, _with(past, common, other.keys[common:end]))
        for how, weights in MERGES.items() if 2 * hit > position else ():
            cause = f"a softmax that is merged wrongly, from {prefix} and the rest: {how}"
            yield Trial(cause, hit, past, merge=(hit, weights))


def _rejected_hits(scene: Scene) -> Iterator[Trial]:
    """Tokens are found in the cache that were rejected, and whose slots now hold the tokens that came instead."""
    for other in scene.others:
        for start, ids, accepted in other.history.rounds:
            common = min(common_length(scene.trials.ids, other.history.ids[:start] + ids), scene.position)
            for end in range(start + accepted + 1, common + 1):
                cause = f"a prefix cache that still lists tokens that {other.name} rejected, in a hit of {end} tokens"
                yield Trial(cause, end, _filled(other.keys, end))


def _false_hits(scene: Scene) -> Iterator[Trial]:
    """Keys are taken from the cache that another text made."""
    ids, position = scene.trials.ids, scene.position
    for size in PAGES:
        pages = [
            (other.ids[start : start + size], other.keys[start : start + size])
            for other in scene.others
            for start in range(0, len(other.ids), size)
        ]
        for order in (pages, pages[::-1]):
            past: Keys = []
            while len(past) + size <= position:
                found = [keys for tokens, keys in order if tokens == ids[len(past) : len(past) + size]]
                if not found:
                    break
                past += found[0]
            cause = f"a wrongly shared page: pages of {size} are found by their own tokens, whatever came before them"
            yield Trial(cause, len(past), past)
    for other in scene.others:
        common = common_length(ids, other.ids)
        longest = min(position, len(other.ids))
        ends = {end for size in (1, *PAGES) for end in (common // size * size + size, longest // size * size)}
        for end in sorted(end for end in ends if common < end <= position):
            cause = f"a wrongly shared page: {end} tokens are taken from {other.name}, which has {common} in common"
            yield Trial(cause, end, _filled(other.keys, end))


def _in_one_prefill(scene: Scene) -> Iterator[Trial]:
    if not scene.together:
        return
    ids = scene.trials.ids
    for rows in (scene.earlier, scene.earlier[-1:]):
        past = [key for other in rows for key in other.keys]
        for shift in (0, len(past)):
            yield Trial("a row that sees the keys of the prompts that are packed before it", 0, past, shift)
    padding = [PAD_ID] * (max(other.history.prompt for other in scene.others) - len(ids))
    yield Trial("a row that sees the padding before it", 0, [], ids=padding + ids)
    yield Trial("logits that are read from the padding after a row", 0, [], ids=ids + padding)


def _in_chunks(scene: Scene) -> Iterator[Trial]:
    """A prompt in two chunks. Whatever their size, the first of the suite's lengths that passes it has only two."""
    shared = max((common_length(scene.trials.ids, other.ids) for other in scene.others), default=0)
    for size in range(CHUNK_STEP, scene.position + 1, CHUNK_STEP):
        if 2 * size > scene.position:
            before = "a chunk or a cached prefix" if size <= shared else "a chunk"
            yield from _after(scene, size, f"{before} that ends at {size} tokens")


def _merges(scene: Scene) -> Iterator[Trial]:
    count = scene.position + 1
    first = 0 if scene.position < scene.own.prompt else scene.position
    for size in dict.fromkeys((*PAGES, 512, *(math.ceil(count / parts) for parts in SPLITS))):
        for how, weights in MERGES.items() if size < count else ():
            cause = f"a softmax that is merged wrongly, from parts of {size} keys: {how}"
            yield Trial(cause, first, scene.keys[:first], merge=(size, weights))
