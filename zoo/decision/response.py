"""A response to a System One request, and how it shows itself."""

from typing import Required, TypedDict

from refzoo.display.showing import BLUE, GREY, RED, Report, bar, chip, heading, join, note, shorten, table
from refzoo.display.terminal import inert_line


class Answer(TypedDict, total=False):
    """An answer has the key that its `type` names, or else `error` and `message`."""

    type: Required[str | None]  # An error repeats whatever the question gave.
    choice: str
    noul: float  # the probability of "true"
    score: float  # the expected level
    probabilities: dict[str, float]  # of a choice or a score
    confidence: float  # of a choice or a score
    legend: dict[str, str]  # the text of each level of a score
    error: str
    message: str


class Usage(TypedDict):
    input_tokens: int
    output_tokens: int


class Response(Report):
    """A dict with `model`, `answers` and `usage`."""

    model: str
    answers: dict[str, Answer]
    usage: Usage

    def _html(self) -> str:
        parts = [heading(f"{key}: {_verdict(answer)}") + _bars(answer) for key, answer in self.answers.items()]
        return join(parts) + note(f"{self.model}, {self.usage['input_tokens']:,} input tokens")

    def __repr__(self) -> str:
        verdicts = ", ".join(f"{key}: {_verdict(answer)}" for key, answer in self.answers.items())
        return f"Response({shorten(inert_line(verdicts), 160)})"


def _verdict(answer: Answer) -> str:
    if "error" in answer:
        return answer["error"]
    if answer["type"] == "choice":
        return answer["choice"]
    if answer["type"] == "score":
        return f"score {answer['score']:.3f}"
    return f"noul {answer['noul']:.3f}"


def _bars(answer: Answer) -> str:
    if "error" in answer:
        return chip(answer["message"], RED)
    shares = answer.get("probabilities") or {"false": 1 - answer["noul"], "true": answer["noul"]}
    legend = answer.get("legend", {})
    largest = max(shares.values())
    rows = []
    for key, share in shares.items():
        label = f"{key}: {shorten(legend[key])}" if key in legend else key
        colour = BLUE if share == largest else GREY
        rows.append((label, bar(share, colour)))
    return table(rows)
