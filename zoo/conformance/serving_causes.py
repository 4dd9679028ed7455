"""Seeks a failure's cause in the case's other requests and in the cache's pages. It needs only the port's logits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from refzoo.goldens.candidates.shapes import overlap
from refzoo.goldens.diagnose.explanations import FIT, Cause
from refzoo.goldens.judge.replay import Replay
from refzoo.goldens.record.keys import Trait, has_trait, split_key
from refzoo.goldens.record.measures import error_of
from refzoo.goldens.record.tasks.decoding import TextRun

from .serving_rules import Other, Scene
from .stored_suite import Requests
from .trials import Trials

MOST_TOKENS = 600  # A longer request would take minutes.
LEFT = 0.01  # A cause leaves at most this share of the error. Among hundreds of trials, a looser fit could be chance.


@torch.no_grad()
def serving_cause(replay: Replay, requests: Requests, number: int) -> Cause | None:
    """`replay` is that of the failed request, which has this `number`."""
    run = replay.run
    own = requests.histories[number]
    if not isinstance(run, TextRun) or len(own.ids) > MOST_TOKENS:
        return None
    logits = {key: values for key, values in replay.tensors.items() if has_trait(key, Trait.LOGITS)}
    if len(logits) < len(replay.tensors):  # A trial goes end to end, and so needs the limits of logits alone.
        replay = Replay(run, logits, replay.arithmetic, replay.tolerances)
        replay.judge()
    for key, exact in replay.exact.items():
        error = _last_error(replay, key, exact[-1])
        if error == torch.inf:
            return None
        if error > replay.limits[key]:
            wrong_pass = run.inputs.passes()[split_key(key)[0]]
            trials = Trials(run.module, own.ids[: wrong_pass.start + len(wrong_pass.ids)])
            scene = _scene(trials, requests, number)
            bound = min(replay.limits[key], LEFT * error)
            return _first_fit(scene, partial(_last_error, replay, key), bound)
    return None


def _last_error(replay: Replay, key: str, logits: Tensor) -> float:
    """How far the port's last row is from these logits."""
    ours = replay.exact[key].clone()
    ours[-1] = logits
    found = overlap(key, replay.given(key, ours), ours.shape)
    return error_of(key, found.values[-1:], ours[-1:]) if found else torch.inf


def _scene(trials: Trials, requests: Requests, number: int) -> Scene:
    """Rows of a batch have taken as many steps as this one, and requests that ran before it have taken all."""
    histories, together = requests
    own = histories[number]
    steps = len(trials.ids) - own.prompt
    others = []
    for other, history in enumerate(histories if together else histories[:number]):
        if other != number:
            ids = history.ids[: history.prompt + steps] if together else history.ids
            others.append(Other(f"request {other}", ids, trials.keys_of(ids), history))
    return Scene(trials, own, trials.keys_of(trials.ids), others, others[:number], together)


def _first_fit(scene: Scene, error_left: Callable[[Tensor], float], bound: float) -> Cause | None:
    tried = set()
    for trial in scene.mistakes():
        signature = repr(trial[1:])
        if signature not in tried and error_left(scene.trials.logits(trial)) <= bound:
            return f"{FIT} {trial.cause}."
        tried.add(signature)
    return None
