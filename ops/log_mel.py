"""The speech front end: samples to normalised log-mel frames."""

import math

import torch
from torch import Tensor, nn

from .attention import length_mask
from .norms import at_least_float32

SAMPLE_RATE = 16_000
FFT_SIZE = 512
WINDOW = 400
HOP = 160
PRE_EMPHASIS = 0.97
MIN_SAMPLES = 2 * HOP  # a standard deviation needs two frames


def mel_filterbank(mels: int) -> Tensor:
    """Triangles of equal area on Slaney's scale, from 0 Hz to half the sample rate: [mels, bins], float64."""
    # The scale is linear up to 1 kHz, which is mel 15, and logarithmic above.
    log_step = math.log(6.4) / 27
    top = 15 + math.log(SAMPLE_RATE / 2 / 1000) / log_step
    mel = torch.linspace(0, top, mels + 2, dtype=torch.float64)
    edges = torch.where(mel < 15, mel * 1000 / 15, 1000 * torch.exp((mel - 15) * log_step))[:, None]
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = torch.linspace(0, SAMPLE_RATE / 2, FFT_SIZE // 2 + 1, dtype=torch.float64)
    triangles = torch.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)).clamp(min=0)
    return triangles * 2 / (high - low)


class LogMel(nn.Module):
    """Mono 16 kHz samples [B, N] to features [B, N // 160 + 1, mels], in float32 or better.

    A row of n samples has n // 160 valid frames. The rest are zero, and padding changes nothing.
    """

    def __init__(self, mels: int = 128, dither: float = 1e-5) -> None:
        super().__init__()
        self.mels, self.dither = mels, dither

    def forward(self, samples: Tensor, lengths: Tensor | None = None, dither: bool = True) -> Tensor:
        if lengths is None:
            lengths = torch.full(samples.shape[:1], samples.shape[1], device=samples.device)
        x = samples.to(at_least_float32(samples.dtype))
        with torch.autocast(x.device.type, enabled=False):
            if dither and self.dither:
                x = x + self.dither * _seeded_noise(lengths, x.shape[1]).to(x)
            x = torch.cat((x[:, :1], x[:, 1:] - PRE_EMPHASIS * x[:, :-1]), 1) * length_mask(lengths, x.shape[1])
            log_mel = torch.log(self.filterbank().to(x) @ self.power(x) + 2**-24).mT
            return self.normalise(log_mel, lengths // HOP)

    def filterbank(self) -> Tensor:
        return mel_filterbank(self.mels)

    def power(self, x: Tensor) -> Tensor:
        """[B, bins, frames], from a symmetric Hann window over zero-padded samples."""
        window = torch.hann_window(WINDOW, periodic=False, dtype=x.dtype, device=x.device)
        spectrum = torch.stft(x, FFT_SIZE, HOP, WINDOW, window, pad_mode="constant", return_complex=True)
        return spectrum.real.square() + spectrum.imag.square()

    def normalise(self, x: Tensor, frames: Tensor) -> Tensor:
        """Each mel bin to zero mean and unit (unbiased) deviation, over a row's valid frames."""
        valid, count = length_mask(frames, x.shape[1])[..., None], frames[:, None, None]
        # In float64 a constant bin, as silence gives, has exactly its own value as its mean.
        centred = (x - ((x * valid).sum(1, keepdim=True, dtype=torch.float64) / count).to(x.dtype)) * valid
        deviation = torch.linalg.vector_norm(centred, dim=1, keepdim=True) / (count - 1).to(x.dtype).sqrt()
        return centred / (deviation + 1e-5)


def _seeded_noise(lengths: Tensor, size: int) -> Tensor:
    """A row's length seeds its noise, so a clip gets the same noise in every batch and on every device."""
    noise = torch.zeros(len(lengths), size, dtype=torch.float32)
    for row, length in zip(noise, lengths.tolist(), strict=True):
        row[:length] = torch.randn(length, generator=torch.Generator().manual_seed(length), dtype=torch.float32)
    return noise
