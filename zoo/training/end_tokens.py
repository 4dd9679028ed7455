"""Warnings of an export that may never stop. LoRA trains no token's rows, and a base model may have untrained ones."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from refzoo.loaders.wrappers import unwrapped

from ..fast.packed import Packed
from ..text.language import LanguageModel
from .losses import IGNORED
from .token_task import TokenExample

# These are shares of the median row's length. In SmolLM2-Instruct, the unused tokens' rows are 0.0001 apart, and
# tuning has taken the end token's 0.14 away from them.
NEAR_ANOTHER = 0.05
NEAR_NOTHING = 0.2
ROWS_AT_ONCE = 4096
LEARNT = 0.25  # the share of other tokens that a model must get right, before a missed end token says anything
ADVICE = "the export may never stop. Use the method full, or start from an instruction-tuned model"


@torch.no_grad()
def warn_of_untrained_ends(model: LanguageModel, examples: Sequence[TokenExample]) -> None:
    """The output row of a token that was never trained is near zero, the mean row, or that of another unused token."""
    ends = [token for token in model.tokenizer.end_ids if any(_scores(example, token) for example in examples)]
    head = unwrapped(model.module).lm_head
    if not ends or not isinstance(head, torch.nn.Linear | Packed):
        return
    pieces = head.weight.split(ROWS_AT_ONCE)
    rows = torch.stack([pieces[token // ROWS_AT_ONCE][token % ROWS_AT_ONCE] for token in ends])
    lengths = torch.cat([piece.norm(dim=1) for piece in pieces])
    mean = torch.stack([piece.sum(0) for piece in pieces]).sum(0) / len(lengths)
    distances = torch.cat([torch.cdist(rows, piece) for piece in pieces], 1)
    usual = lengths.median()
    for token, row, to_others in zip(ends, rows, distances, strict=True):
        to_others[token] = torch.inf
        is_blank = min(row.norm(), (row - mean).norm()) < NEAR_NOTHING * usual
        if is_blank or to_others.min() < NEAR_ANOTHER * usual:
            cause = f"the end token {model.tokenizer.pieces([token])[0]} looks untrained in this model"
            warnings.warn(f"{cause}, and LoRA does not train its rows, so {ADVICE}", stacklevel=4)


def _scores(example: TokenExample, token: int) -> bool:
    return token in example.tokens.ids and token in example.labels


def warn_of_unlearnt_ends(
    model: LanguageModel, examples: Sequence[TokenExample], probabilities: Sequence[Tensor]
) -> None:
    """After training: the model gets other tokens of the replies right, and never their end."""
    ends = []
    others = []
    for example, shares in zip(examples, probabilities, strict=True):
        is_reply = not all(example.tokens.is_scored)  # Where a plain text ends is hard to tell.
        labels = [label for label in example.labels[1:] if label != IGNORED]
        for label, likeliest in zip(labels, shares.argmax(-1).tolist(), strict=True):
            if is_reply and label in model.tokenizer.end_ids:
                ends.append((label, likeliest in model.tokenizer.end_ids))
            elif is_reply:
                others.append(label == likeliest)
    if ends and others and not any(stops for _, stops in ends) and sum(others) >= LEARNT * len(others):
        (name,) = model.tokenizer.pieces([ends[0][0]])
        cause = f"the trained model gives the end token {name} after none of the {len(ends)} replies that were tried"
        warnings.warn(f"{cause}, so {ADVICE}", stacklevel=4)
