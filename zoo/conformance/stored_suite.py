"""A suite's folder, and its index. docs/conformance.md describes the format."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from refzoo.goldens.record.inputs import ID_LIMIT, read_indices
from refzoo.loaders.containers.json_files import read_json, write_json
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.errors import blame, require

FORMAT = "refzoo-suite"
VERSION = 2  # Version 2 added a case's features.
INDEX = "suite.json"
ROLLBACK = "rollback"
FEATURES = (ROLLBACK,)


@dataclass(frozen=True)
class Case:
    """Its paths are from the suite's folder."""

    name: str
    purpose: str
    models: dict[str, str]  # by format
    input: str
    goldens: list[str]  # one for each request; none where the port's own ids are judged
    features: list[str]  # what a port must declare to be given the case


@dataclass(frozen=True)
class Suite:
    root: Path
    cases: list[Case]


class Round(NamedTuple):
    start: int  # a position
    ids: list[int]
    accepted: int


class History(NamedTuple):
    """A request as the port ran it."""

    ids: list[int]  # with its steps
    prompt: int  # a count of tokens
    rounds: list[Round]


class Requests(NamedTuple):
    """A case's input."""

    histories: list[History]
    together: bool

    @property
    def is_plain(self) -> bool:
        """Whether there is one request, with one token in each step."""
        return len(self.histories) == 1 and not self.histories[0].rounds


def write_index(root: Path, cases: list[Case], seed: int) -> None:
    index = {"format": FORMAT, "format_version": VERSION, "seed": seed, "cases": [vars(case) for case in cases]}
    write_json(root / INDEX, index)


def read_suite(source: Source) -> Suite:
    given = user_path(source)
    root = given.parent if given.name == INDEX else given
    require(
        (root / INDEX).is_file(), f"{root}: this is not a suite, since it has no {INDEX}; `refzoo suite` writes one"
    )
    with blame(root / INDEX):
        index = Settings(read_json(root / INDEX))
        require(index.raw("format", "") == FORMAT, "this is not the index of a refzoo suite")
        require(index.size("format_version") <= VERSION, "it was written by a newer refzoo; upgrade refzoo")
        listed = index.get("cases", list)
        cases = [_case(Settings(entry, f"cases.{number}.")) for number, entry in enumerate(listed)]
        require(len({case.name for case in cases}) == len(cases), "two of its cases have one name")
    return Suite(root, cases)


def read_requests(path: Path) -> Requests:
    with blame(path):
        document = Settings(read_json(path))
        histories = [_history(Settings(request, "requests.")) for request in document.get("requests", list)]
        return Requests(histories, document.get("together", bool, False))


def _history(request: Settings) -> History:
    prompt = read_indices(request, "prompt_ids", ID_LIMIT)
    steps = read_indices(request, "step_ids", ID_LIMIT) if request.get("step_ids", list, []) else []
    rounds = []
    start = len(prompt)
    for entry in request.get("rounds", list, []):
        one = Settings(entry, "requests.rounds.")
        rounds.append(Round(start, read_indices(one, "ids", ID_LIMIT), one.size("accepted")))
        start += rounds[-1].accepted
    return History(prompt + steps, len(prompt), rounds)


def _case(entry: Settings) -> Case:
    models = entry.section("models")
    return Case(
        name=_inside(entry.get("name", str)),
        purpose=entry.get("purpose", str),
        models={key: _inside(models.get(key, str)) for key in models.values},
        input=_inside(entry.get("input", str)),
        goldens=[_inside(path) for path in entry.texts("goldens")],
        features=entry.texts("features", []),
    )


def _inside(path: str) -> str:
    parts = PurePosixPath(path.replace("\\", "/")).parts
    is_inside = parts and parts[0] != "/" and ".." not in parts and ":" not in path and path.isprintable()
    require(is_inside, f"{path!r} is not inside the suite")
    return path
