"""A mistake that cannot be made again: a port that leaves a tied model's output matrix at its random start."""

from torch import cosine_similarity

from refzoo.models import CausalLM

from .measures import Line, overlap
from .replay import Replay
from .runs import split_key

UNRELATED = 5  # standard deviations of the cosine between two random vectors


def unloaded_head_cause(replay: Replay, failure: Line) -> str | None:
    """Whether the logits of a tied model are unrelated to ours, though the port's stream before them is right."""
    run = replay.run
    key = failure["name"]
    prefix, path = split_key(key)
    if not (isinstance(run.module, CausalLM) and run.module.config.tie_word_embeddings and path == run.logits_path):
        return None
    streams = [*list(run.blocks)[-1:], "model.norm"]
    found = overlap(key, replay.tensors[key], replay.exact[key].shape)
    if found is None or not any(prefix + stream in replay.tensors for stream in streams):
        return None
    ours = replay.exact[key][found.region]
    cosines = cosine_similarity(found.values.to(ours), ours, -1)
    if cosines.abs().max() > min(0.5, UNRELATED / ours.shape[-1] ** 0.5):
        return None
    cause = "an output matrix that was never loaded: this model's is tied to its embedding"
    return f"This matches {cause}. It could only be checked that the logits are unrelated to ours."
