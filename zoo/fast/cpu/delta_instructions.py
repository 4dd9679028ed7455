"""The instructions of a Gated DeltaNet. A `_carried` operand holds the addresses of a state's old and new tensor."""

import math

import numpy as np

from .instructions import share
from .pointers import floats, floats_from, read_integers

SOFTPLUS_IS_LINEAR = 20  # Above this, `F.softplus` gives its input.


def convolve(operands: int, thread: int, threads: int) -> None:
    """y [batch, channels] from x and the window [batch, taps − 1, channels], which then moves on by x."""
    x_at, y_at, batch, channels, taps, weight_at, window_carried = read_integers(operands, 7)
    old_at, new_at = read_integers(window_carried, 2)
    weight = floats(weight_at)
    first, last = share(channels, thread, threads)
    for row in range(batch):
        y = floats_from(y_at, row * channels)
        for channel in range(first, last):
            y[channel] = 0
        for tap in range(taps):
            in_window = (row * (taps - 1) + tap) * channels
            inputs = floats_from(old_at, in_window) if tap < taps - 1 else floats_from(x_at, row * channels)
            for channel in range(first, last):
                y[channel] += inputs[channel] * weight[channel * taps + tap]
            if tap:
                moved = floats_from(new_at, in_window - channels)
                for channel in range(first, last):
                    moved[channel] = inputs[channel]


def decay(operands: int, thread: int, threads: int) -> None:
    """a [batch, heads] becomes g = −exp(A_log) · softplus(a + dt_bias), in place."""
    a_at, batch, heads, a_log_at, dt_bias_at = read_integers(operands, 5)
    a = floats(a_at)
    first, last = share(batch * heads, thread, threads)
    for index in range(first, last):
        shifted = a[index] + floats(dt_bias_at)[index % heads]
        softplus = shifted if shifted > SOFTPLUS_IS_LINEAR else math.log1p(math.exp(shifted))
        a[index] = -math.exp(floats(a_log_at)[index % heads]) * softplus


def delta_rule(operands: int, thread: int, threads: int) -> None:
    """One token of `ops.delta_rule.recurrence`. `heads` counts those of all rows, and a `group` shares a key."""
    q_at, k_at, v_at, g_at, beta_at, matrix_carried, out_at, heads, group, key_dim, value_dim, scale_at = read_integers(
        operands, 12
    )
    old_at, new_at = read_integers(matrix_carried, 2)
    correction = np.empty(value_dim, np.float32)
    first, last = share(heads, thread, threads)
    for head in range(first, last):
        query = floats_from(q_at, head // group * key_dim)
        key = floats_from(k_at, head // group * key_dim)
        value = floats_from(v_at, head * value_dim)
        out = floats_from(out_at, head * value_dim)
        kept = math.exp(floats(g_at)[head])

        correction.fill(0)
        for row in range(key_dim):
            old = floats_from(old_at, (head * key_dim + row) * value_dim)
            weight = key[row] * kept
            for index in range(value_dim):
                correction[index] += weight * old[index]
        for index in range(value_dim):
            correction[index] = floats(beta_at)[head] * (value[index] - correction[index])
            out[index] = 0

        for row in range(key_dim):
            old = floats_from(old_at, (head * key_dim + row) * value_dim)
            new = floats_from(new_at, (head * key_dim + row) * value_dim)
            written = key[row]
            read = query[row] * floats(scale_at)[0]
            for index in range(value_dim):
                entry = kept * old[index] + written * correction[index]
                new[index] = entry
                out[index] += read * entry
