"""JSON, within the project's limits."""

import json
from pathlib import Path
from typing import Any

from refzoo.loaders.plain_numbers import json_default
from refzoo.ops.errors import RefzooError, blame, require

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 128


def parse_json(document: bytes | str) -> Any:
    require(len(document) <= MAX_BYTES, "the JSON is over the limit of 64 MiB")
    try:
        value = json.loads(document, object_pairs_hook=_object)
    except RecursionError:
        raise RefzooError(f"the JSON is over {MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise RefzooError(f"not valid JSON ({error})") from None
    check_depth(value)
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        first = found.setdefault(key, value)
        if first is not value and first != value:
            raise RefzooError(f"the key {key!r} appears twice in one JSON object, with different values")
    return found


def check_depth(value: object) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        # A Python value may hold one container many times, and it is walked once.
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise RefzooError(f"the JSON is over {MAX_DEPTH} levels deep")


def read_json(path: Path) -> Any:
    with blame(path), path.open("rb") as file:
        return parse_json(file.read(MAX_BYTES + 1))


def write_json(path: Path, value: object) -> None:
    document = json.dumps(value, indent=2, ensure_ascii=False, default=json_default)
    path.write_text(document + "\n", encoding="utf-8")
