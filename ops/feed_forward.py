"""Feed-forward layers."""

from torch import Tensor, nn

ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "silu": nn.SiLU}


class GatedFeedForward(nn.Module):
    """SwiGLU: down(silu(gate(x)) · up(x))."""

    def __init__(self, width: int, inner: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias)
        self.act_fn = nn.SiLU()
        self.up_proj = nn.Linear(width, inner, bias)
        self.gated = nn.Identity()  # names the product, so that it can be captured
        self.down_proj = nn.Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gated(self.act_fn(self.gate_proj(x)) * self.up_proj(x)))


class FeedForward(nn.Sequential):
    """Linear, activation, linear. `names` are the two layers' names, which checkpoints fix."""

    def __init__(
        self, width: int, inner: int, activation: str = "relu", names: tuple[str, str] = ("fc1", "fc2")
    ) -> None:
        super().__init__()
        self.add_module(names[0], nn.Linear(width, inner))
        self.add_module("activation", ACTIVATIONS[activation]())
        self.add_module(names[1], nn.Linear(inner, width))
