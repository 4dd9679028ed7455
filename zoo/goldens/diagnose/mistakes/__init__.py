"""The known mistakes of ports. A family or a task with mistakes of its own has a file here, and a line below."""

from . import (
    attention,
    blocks,
    boundaries,
    decision,
    delta_net,
    delta_state,
    experts,
    feed_forward,
    linear,
    longrope,
    norms,
    pooled,
    qwen3_5,
    rope,
    speech,
    windows,
)

# Where two mistakes give the same tensor, the earlier one is named.
MISTAKES = (
    *pooled.MISTAKES,
    *delta_net.MISTAKES,
    *delta_state.MISTAKES,
    *qwen3_5.MISTAKES,
    *experts.MISTAKES,
    *windows.MISTAKES,
    *longrope.MISTAKES,
    *rope.MISTAKES,
    *norms.MISTAKES,
    *feed_forward.MISTAKES,
    *attention.MISTAKES,
    *linear.MISTAKES,
    *blocks.MISTAKES,
    *boundaries.MISTAKES,
    *decision.MISTAKES,
    *speech.MISTAKES,
    linear.CONSTANT_FACTOR,  # This says the least about its cause, so it stays last.
)
