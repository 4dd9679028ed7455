"""Mistakes in the head of the port in test_head_goldens.py, each with the cause that must be named."""

# Options of the port.
POOLING_PLANTS = {
    "mean pooling, in place of the model's own": {"pool": lambda x: x.mean(0)},
    "first pooling, in place of the model's own": {"pool": lambda x: x[0]},
    "pooling before the final norm": {"normed": False},
    "pooling without the last token, as when it is taken for padding": {"pool": lambda x: x[-2]},
    "pooling without the last 3 tokens, as when a row that is padded on the left is read by its length": {
        "pool": lambda x: x[-4]
    },
}
ENDS_IN_PAD = "reading a pad position: the text ends in the pad token, which the head skips"
# The model, the key, and what the port makes of its right tensors in that one's place.
HEAD_PLANTS = {
    "no normalisation to unit length": ("embedder", "unit", lambda t: t["pool"]),
    "a shortened vector that is not normalised again": ("embedder", "shortened", lambda t: t["unit"][:16]),
    "the head's rows in reverse order, as when yes and no are swapped": (
        "reranker",
        "score",
        lambda t: t["score"].flip(0),
    ),
    "the probability of no, as when yes and no are swapped": (
        "reranker",
        "probability",
        lambda t: 1 - t["probability"],
    ),
    "a missing head: its logits are 0, so that every score is the same": ("reranker", "probability", lambda t: 0.5),
    "a missing head: the softmax is over the hidden state, so that scores are near 0": (
        "reranker",
        "probability",
        lambda t: t["pool"].softmax(0)[0],
    ),
    "the logit difference, in place of the probability": (
        "reranker",
        "probability",
        lambda t: t["score"][0] - t["score"][1],
    ),
    "a sigmoid, in place of the model's own activation": (
        "classifier",
        "probabilities",
        lambda t: t["score"].sigmoid(),
    ),
    "logits, in place of probabilities": ("classifier", "probabilities", lambda t: t["score"]),
    "log-probabilities, in place of probabilities": (
        "classifier",
        "probabilities",
        lambda t: t["score"].log_softmax(0),
    ),
}
CAUSES = [*POOLING_PLANTS, ENDS_IN_PAD, *HEAD_PLANTS]
