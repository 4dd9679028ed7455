"""What follows the decision head, as a module, so that it has a place in a golden."""

from torch import Tensor, nn

from refzoo.models import Decision2Config

from ..decision.questions import Question


class Probabilities(nn.Module):
    def forward(self, logits: Tensor, question: Question, config: Decision2Config) -> Tensor:
        by_option = question.probabilities(logits[0], config)
        return logits.new_tensor([list(by_option.values())])
