"""Plots of what a speech model hears and attends to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

import torch

from refzoo.model import AnyModel
from refzoo.models.conformer import SUBSAMPLING
from refzoo.ops.errors import require
from refzoo.ops.log_mel import HOP, SAMPLE_RATE
from refzoo.speech.audio import Audio, read_chunk
from refzoo.speech.transcribing import SpeechModel, TranscribeOptions

from .drawing import as_array, axes_or_new, label_ticks
from .probing import attention_of, eager_model, of_head, recording

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def log_mel(model: AnyModel, audio: Audio, ax: Axes | None = None) -> Axes:
    """The features that the encoder is given."""
    model = eager_model(model, SpeechModel)
    require(model.config.encoder, "this plot needs the whole model; load it without encoder=False")
    samples = torch.from_numpy(read_chunk(audio))
    features = model.module.front_end(samples[None])[0, :-1]  # The last frame is padding.
    frames, mels = features.shape

    ax = axes_or_new(ax, 9, 2.8)
    extent = (0, frames * HOP / SAMPLE_RATE, 0, mels)
    ax.imshow(as_array(features.T), cmap="magma", origin="lower", aspect="auto", extent=extent)
    ax.set(title="Normalised log-mel", xlabel="seconds", ylabel="mel bin")
    return ax


def cross_attention(
    model: AnyModel,
    audio: Audio,
    layer: int = -1,
    head: int | None = None,
    ax: Axes | None = None,
    **options: Unpack[TranscribeOptions],
) -> Axes:
    """Where in the clip the decoder looks as it chooses each token. Its time axis is that of `log_mel`."""
    model = eager_model(model, SpeechModel)
    samples = read_chunk(audio)
    layer, watched = attention_of(model.module.model.decoder, layer, cross=True)
    with recording(model.module, [watched.probs]) as calls:
        ids = model.transcribe(samples, **options).token_ids
    # The last query of each pass chooses one token.
    choosing = [call[:, -1] for call in calls[: len(ids)]]
    probs, which = of_head(torch.stack(choosing, 1), head)
    states = probs.shape[1]

    ax = axes_or_new(ax, 9, 1.2 + 0.17 * len(ids))
    extent = (0, states * SUBSAMPLING * HOP / SAMPLE_RATE, len(ids) - 0.5, -0.5)
    darkest = max(float(probs.max()), 4 / states)  # Attention that is spread evenly then looks faint.
    shades = as_array(probs)
    image = ax.imshow(shades, cmap="Blues", aspect="auto", extent=extent, vmin=0, vmax=darkest, interpolation="none")
    ax.figure.colorbar(image, ax=ax, label="probability", location="top", shrink=0.4, aspect=30)
    label_ticks(ax.yaxis, model.tokenizer.pieces(ids), size=8)
    ax.set(title=f"Cross-attention, layer {layer}, {which}", xlabel="seconds")
    ax.set_xlim(0, len(samples) / SAMPLE_RATE)
    return ax
