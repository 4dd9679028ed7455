"""The known mistakes of ports. A family or a task with mistakes of its own has a file here, and a line below."""

from . import attention, decision, feed_forward, linear, norms, rope, speech

# Where two mistakes give the same tensor, the earlier one is named.
MISTAKES = (
    *rope.MISTAKES,
    *norms.MISTAKES,
    *feed_forward.MISTAKES,
    *attention.MISTAKES,
    *linear.MISTAKES,
    *decision.MISTAKES,
    *speech.MISTAKES,
    linear.CONSTANT_FACTOR,  # This says the least about its cause, so it stays last.
)
