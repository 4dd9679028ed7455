"""Writes audio files for tests."""

import av
import numpy as np

CODECS = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "mp3", ".m4a": "aac", ".opus": "libopus"}


def write_audio(path, samples, rate=16_000, layout="mono"):
    """`samples` are mono at 16 kHz. Every channel gets them at full level."""
    channels = len(av.AudioLayout(layout).channels)
    whole = np.round(np.clip(samples, -1, 32767 / 32768) * 32768).astype(np.int16)
    frame = av.AudioFrame.from_ndarray(np.repeat(whole, channels)[None], format="s16", layout=layout)
    frame.sample_rate, frame.pts = 16_000, 0
    with av.open(str(path), "w") as container:
        stream = container.add_stream(CODECS[path.suffix], rate=rate, layout=layout)
        container.mux(stream.encode(frame) + stream.encode(None))
    return path
