"""The part that times activation patching: many pairs in one call, against a loop of calls."""

import random
from functools import partial

import files
import refzoo
from timing import interleaved, report

PAIRS = 100
SMOL_LAYERS = 4  # With all 30, the loops alone take minutes.


def pairs():
    """Of 7 to 10 tokens. The two of a pair differ in the fourth token from the end."""
    draw = random.Random(0)
    cleans = [draw.choices(range(10, 400), k=draw.randint(7, 10)) for _ in range(PAIRS)]
    return cleans, [[*ids[:-4], ids[-4] + 1, *ids[-3:]] for ids in cleans]


def margin(logits):
    return logits[-1, 3] - logits[-1, 4]


def compare(work, model, pattern, rounds, **options):
    study = partial(refzoo.patching_effects, model, pattern=pattern, metric=margin, **options)
    cleans, corrupteds = pairs()
    study(cleans[:2], corrupteds[:2])  # A whole round would be too long a warm-up.
    runs = {"one call": lambda: study(cleans, corrupteds), "a loop": lambda: list(map(study, cleans, corrupteds))}
    report(f"Patching {PAIRS} pairs, {work}", interleaved(runs, rounds, warm_up=False), "one call", "a loop")


def patching():
    tiny = refzoo.tiny_model("qwen3")
    compare("tiny Qwen3, exact by position", tiny, "model.layers.*", 2)
    compare("tiny Qwen3, exact by head", tiny, "*.attend", 2, by="head")
    smol = refzoo.load(files.SMOL)
    del smol.module.model.layers[SMOL_LAYERS:]
    compare(f"{SMOL_LAYERS} layers of SmolLM2, exact by position", smol, "model.layers.1", 1)
    compare(f"{SMOL_LAYERS} layers of SmolLM2, estimated by head", smol, "*.attend", 1, by="head", estimate=True)
