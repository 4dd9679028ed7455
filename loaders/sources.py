"""From what a user typed to a container: a GGUF with all its shards, or a folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from refzoo.ops.errors import RefzooError, blame, require

from .folders import Folder
from .gguf_reader import read_gguf
from .hub import hub_folder
from .magic import container_kind
from .settings import Settings
from .stored import Stored, merge

Source = str | os.PathLike[str]
SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=(\.gguf)?$)", re.IGNORECASE)
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Gguf:
    path: Path
    metadata: dict[str, Any]
    stored: dict[str, Stored]

    def __str__(self) -> str:
        return str(self.path)

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def settings(self, prefix: str = "") -> Settings:
        return Settings(self.metadata).under(prefix)

    def tensors(self) -> dict[str, Stored]:
        return dict(self.stored)


def open_source(source: Source, headers_only: bool = False) -> Gguf | Folder:
    """With `headers_only`, no weights are downloaded, and none can be read from a hub source."""
    require(isinstance(source, str | os.PathLike), f"a model source is a path or a hub id, not {source!r}")
    text = os.path.expanduser(source)
    require(text, "the model source is empty; give a file, a folder or a hub id")
    if os.path.isfile(text):
        return _open_file(Path(text))
    place, colon, quant = text.rpartition(":")
    if not colon or os.path.isdir(text):
        place, quant = text, ""
    if os.path.isdir(place):
        folder = Folder(Path(place))
    elif HUB_ID.fullmatch(place) and not place.lower().endswith((".gguf", ".safetensors")):
        folder = hub_folder(place, headers_only)
    else:
        raise RefzooError(f"{text}: no such file or folder (and a hub id looks like Qwen/Qwen3-0.6B)")
    ggufs = [name for place in ("", "*/") for name in folder.glob(f"{place}*.[gG][gG][uU][fF]")]
    has_own_weights = "config.json" in folder and folder.glob("*.safetensors")
    if quant or (ggufs and not has_own_weights):
        return _open_gguf(folder, _choose(place, ggufs, quant))
    return folder


def _open_file(path: Path) -> Gguf | Folder:
    folder = Folder(path.parent)
    if path.name == "config.json":
        return folder
    with blame(path), path.open("rb") as file:
        kind = container_kind(file)
    if kind == "GGUF":
        return _open_gguf(folder, path.name)
    folder.weights_file = path.name
    return folder


def _choose(place: str, files: list[str], quant: str) -> str:
    """The one model among `files`, or the one whose name ends in `quant`. Any shard stands for its whole set."""
    models = {SHARD.sub("", name)[: -len(".gguf")]: name for name in reversed(files) if "mmproj" not in name}
    require(models, f"{place}: there is no GGUF file to choose from; leave out ':{quant}'")
    ending = re.compile(rf"(^|[-./]|(?<![A-Z]\d)_){re.escape(quant.removesuffix('.gguf'))}$", re.IGNORECASE)
    matches = [stem for stem in models if not quant or ending.search(stem)]
    if len(matches) == 1:
        return models[matches[0]]
    tags = [re.split(r"[-./]", stem)[-1] for stem in matches or models]
    choices = tags if len(set(tags)) == len(tags) else matches or list(models)
    cause = "there are several GGUF files" if matches else f"there is no {quant} file"
    raise RefzooError(f"{place}: {cause}; choose one of {', '.join(f'{place}:{tag}' for tag in sorted(choices))}")


def _open_gguf(folder: Folder, name: str) -> Gguf:
    path = folder.root / name
    metadata, tensors = folder.header(name, read_gguf)
    with blame(path):
        split = Settings(metadata).under("split.")
        count = split.get("count", int, 1)
        if count <= 1:
            return Gguf(path, metadata, tensors)
        named = SHARD.search(PurePosixPath(name).name)
        require(
            named and int(named[1]) == count, f"this is one of {count} shards; name them …-00001-of-{count:05}.gguf, …"
        )
        names = [SHARD.sub(f"-{index + 1:05}-of-{count:05}", name) for index in range(count)]
        missing = [shard for shard in names if shard not in folder]
        require(
            not missing, f"{len(missing)} of its {count} shards are missing: {', '.join(missing[:4])}; download them"
        )
        shards = [(metadata, tensors) if shard == name else folder.header(shard, read_gguf) for shard in names]
        for index, (keys, _) in enumerate(shards):
            require(Settings(keys).get("split.no", int) == index, f"{names[index]} is not the shard that its name says")
        merged = merge(tensors for _, tensors in shards)
        expected = split.get("tensors.count", int, len(merged))
        require(
            len(merged) == expected,
            f"the shards hold {len(merged)} tensors, not {expected}; they are of different files",
        )
    return Gguf(path, shards[0][0], merged)
