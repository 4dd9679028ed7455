"""Mistakes in a speech model's front end and encoder."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from refzoo.models import Conformer
from refzoo.models.conformer import RelativeAttention, RelativePositions
from refzoo.ops import LogMel
from refzoo.ops.log_mel import FFT_SIZE, HOP, WINDOW
from refzoo.ops.norms import FrozenBatchNorm

from .mistake import Mistake, Site, with_attributes

ONE_MORE_FRAME = (0, 0, 0, 1)  # as `F.pad` takes it


def _biased_deviation(site: Site[LogMel, None], x: Tensor, frames: Tensor) -> Tensor:
    valid = x[:, :-1]
    deviation, mean = torch.std_mean(valid, 1, correction=0, keepdim=True)
    return F.pad((valid - mean) / (deviation + 1e-5), ONE_MORE_FRAME)


def _power(site: Site[LogMel, None], x: Tensor, periodic: bool = False, padding: str = "constant") -> Tensor:
    window = torch.hann_window(WINDOW, periodic, dtype=x.dtype, device=x.device)
    spectrum = torch.stft(x, FFT_SIZE, HOP, WINDOW, window, pad_mode=padding, return_complex=True)
    return spectrum.abs().square()


def _rounded_filterbank(site: Site[LogMel, None]) -> Tensor:
    return site.right().bfloat16().double()


def _with_padding_frame(site: Site[Conformer, None], features: Tensor) -> Tensor:
    return site.right(F.pad(features, ONE_MORE_FRAME))


def _offsets_made_reversed(site: Site[RelativePositions, None], x: Tensor) -> Tensor:
    return site.right(x).flip(1)


def _offsets_read_reversed(site: Site[RelativeAttention, None], x: Tensor, offsets: Tensor, valid: Tensor) -> Tensor:
    return site.right(x, offsets.flip(1), valid)


def _own_statistics(site: Site[FrozenBatchNorm, None], x: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, site.module.weight, site.module.bias, training=True)


# transcribe.cpp differs from the reference in these three ways, and is not wrong for it.
NO_DITHER = Mistake("a front end without dither", LogMel, with_attributes(dither=0.0))
ROUNDED_FILTERBANK = Mistake(
    "the checkpoint's own mel filterbank, which is rounded to BF16", LogMel, _rounded_filterbank, method="filterbank"
)
NO_MASKS = Mistake("no padding masks: the last mel frame is taken for audio", Conformer, _with_padding_frame)

_periodic_window = partial(_power, periodic=True)
_reflect_padding = partial(_power, padding="reflect")
_biases_swapped = with_attributes(bias_u=lambda site: site.module.bias_v, bias_v=lambda site: site.module.bias_u)
MISTAKES = (
    Mistake("a biased standard deviation in the mel normalisation", LogMel, _biased_deviation, method="normalise"),
    Mistake("a periodic Hann window, in place of the symmetric one", LogMel, _periodic_window, method="power"),
    Mistake("reflect padding of the samples, in place of zeros", LogMel, _reflect_padding, method="power"),
    NO_DITHER,
    ROUNDED_FILTERBANK,
    NO_MASKS,
    Mistake("the position biases u and v swapped", RelativeAttention, _biases_swapped),
    Mistake("relative position offsets reversed", RelativePositions, _offsets_made_reversed),
    Mistake("relative position offsets reversed", RelativeAttention, _offsets_read_reversed),
    Mistake("batch norm in training mode, on the clip's own statistics", FrozenBatchNorm, _own_statistics),
)
