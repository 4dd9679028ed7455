"""Which axes of a module's output are the tokens and the heads."""

from typing import NamedTuple

from torch import nn

from refzoo.models import CausalLM, CohereAsr
from refzoo.models.cohere_asr import CohereDecoder, DecoderBlock
from refzoo.models.parts import CausalStack
from refzoo.ops import Attention, GatedDeltaNet


class Axes(NamedTuple):
    """Axis 0 is the batch."""

    tokens: tuple[int, ...] = ()
    heads: int | None = None  # If it is None, a 4-D output has its heads on axis 2.
    is_state: bool = False  # A recurrent state is the one after the last token, so padding would change it.


def axes_of(root: nn.Module) -> dict[nn.Module, Axes]:
    """For the modules that read a decoder's tokens. An encoder's and a head's have no such axis."""
    axes: dict[nn.Module, Axes] = {}
    stacks = [module for module in root.modules() if isinstance(module, CausalStack)]
    for part in (part for stack in stacks for part in stack.modules()):
        axes.setdefault(part, Axes(tokens=(1,)))
        if isinstance(part, Attention):
            axes[part.probs] = Axes(tokens=(2, 3), heads=1)
        if isinstance(part, GatedDeltaNet):
            axes[part.state] = Axes(heads=1, is_state=True)
            axes[part.decay] = axes[part.beta] = Axes(tokens=(1,), heads=2)
    # In a speech decoder, the rows of these layers are the encoder's states.
    audio_readers: list[nn.Module] = []
    for part in root.modules():
        if isinstance(part, DecoderBlock):
            audio_readers += [part.encoder_attn.k_proj, part.encoder_attn.v_proj]
        if isinstance(part, CohereDecoder) and part.config.encoder:
            audio_readers.append(part.proj)
    axes |= {part: Axes() for layer in audio_readers for part in layer.modules()}
    return axes | dict.fromkeys(language_heads(root), Axes(tokens=(1,)))


def language_heads(root: nn.Module) -> list[nn.Module]:
    """The layer that gives a logit for each token of the vocabulary, if the model has one."""
    if isinstance(root, CausalLM):
        return [root.lm_head]
    return [root.proj_out] if isinstance(root, CohereAsr) else []
