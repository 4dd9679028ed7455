"""From what a user typed to a container: a GGUF with all its shards, or a folder."""

import hashlib
import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from gguf import LlamaFileType

from refzoo.ops.errors import RefzooError, blame, require

from .atomic import require_no_unfinished_save
from .folders import Folder
from .gguf_choice import SHARD, default_model, gguf_models, tagged
from .gguf_reader import Metadata, read_gguf
from .hub import CachedFolder, HubFolder, hub_folder
from .hub_address import HubAddress, parse_address, split_tag
from .magic import container_kind
from .settings import Settings
from .stored import Stored, merge

Source = str | os.PathLike[str]
FINGERPRINT_BYTES = 2**26
FINGERPRINT_PLACES = 4  # in each tensor


@dataclass(frozen=True)
class Gguf:
    path: Path
    metadata: Metadata
    stored: dict[str, Stored]

    def __str__(self) -> str:
        return str(self.path)

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def kind(self) -> str | None:
        """The type of the file as a whole, such as "Q4_K_M"."""
        named = (kind for kind in LlamaFileType if kind == self.settings().get("general.file_type", int, -1))
        return next((kind.name.partition("_")[2] for kind in named), None)

    def settings(self, prefix: str = "") -> Settings:
        return Settings(self.metadata).under(prefix)

    def tensors(self) -> dict[str, Stored]:
        return dict(self.stored)


class Opened(NamedTuple):
    """A container, with the source and the revision that open the same files again."""

    container: Gguf | Folder
    source: str
    revision: str | None = None  # the hub's commit


def open_source(source: Source, headers_only: bool = False, *, revision: str | None = None) -> Gguf | Folder:
    """With `headers_only`, no weights are downloaded, and none can be read from a hub source."""
    return resolve_source(source, headers_only, revision=revision).container


def resolve_source(source: Source, headers_only: bool = False, *, revision: str | None = None) -> Opened:
    require(isinstance(source, str | os.PathLike), f"a model source is a path or a hub id, not {source!r}")
    text = os.path.expanduser(source)
    require(text, "the model source is empty; give a file, a folder or a hub id")
    if not os.path.exists(text):  # An unfinished save may have moved the file aside.
        require_no_unfinished_save(Path(text).parent)
    place, tag = (text, "") if os.path.exists(text) else split_tag(text)
    if os.path.isfile(text) or os.path.isdir(place):
        require(revision is None, f"{text}: revision is for a model on the hub, and this is a local path; leave it out")
        container = _open_file(Path(text)) if os.path.isfile(text) else _open_folder(Folder(Path(place)), tag)
        return Opened(container, os.path.abspath(place) + (f":{tag}" if tag else ""))
    with blame(f"{text} at revision {revision}" if revision else text):
        address = parse_address(text)
        if address is None or (text.startswith(address.repo) and os.path.isdir(address.repo)):
            raise RefzooError("no such file or folder (and a hub id looks like Qwen/Qwen3-0.6B)")
        if revision is not None:
            require(isinstance(revision, str), "revision must be a commit, a branch or a tag")
            require(address.revision in (None, revision), "the URL names another revision; give only one of them")
            address = address._replace(revision=revision)
        folder = hub_folder(address, headers_only)
    container = _open_on_hub(folder, address)
    if isinstance(container, Gguf):
        return Opened(container, container.path.as_posix(), folder.commit)
    return Opened(container, f"hf.co/{address.repo}/{address.path}" if address.path else address.repo, folder.commit)


def fingerprint(container: Gguf | Folder) -> str:
    """A hash of the weights: of all their bytes in a small model, and of an equal sample of each tensor in a large one.

    Stored adapters hold it, so it must never change.
    """
    tensors = container.tensors()
    length = FINGERPRINT_BYTES // FINGERPRINT_PLACES // max(len(tensors), 1)
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.kind} {tensor.nbytes}".encode())
        with blame(tensor.path), tensor.path.open("rb") as file:
            for place in range(FINGERPRINT_PLACES):
                start = tensor.nbytes * place // FINGERPRINT_PLACES
                file.seek(tensor.offset + start)
                digest.update(file.read(min(length, tensor.nbytes - start)))
    return digest.hexdigest()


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


def _open_on_hub(folder: HubFolder, address: HubAddress) -> Gguf | Folder:
    require(folder.files, f"{folder}: there is no such folder, or it is empty")
    if not address.names_a_file:
        return _open_folder(folder, address.tag)
    name = PurePosixPath(address.path).name
    require(not address.tag, f"{folder.root / name}: this names one file already; leave out ':{address.tag}'")
    require(name in folder, f"{folder}: there is no {name}; check the spelling")
    if name.lower().endswith(".gguf"):
        return _open_gguf(folder, name)
    if name.lower().endswith(".safetensors"):
        folder.weights_file = name
    return folder


def _open_folder(folder: Folder, tag: str) -> Gguf | Folder:
    # A local folder may be a whole disk, and is searched one level down only.
    models = gguf_models(folder.files if isinstance(folder, HubFolder) else folder.glob("*.*") + folder.glob("*/*.*"))
    is_model = "config.json" in folder and folder.glob("*.safetensors")
    if not tag and (is_model or not models):
        return folder
    require(models, f"{folder}: there is no GGUF file for ':{tag}' to choose")
    advice = f"add a tag such as :Q8_0, or name one of these files: {', '.join(models)}"
    if isinstance(folder, HubFolder) and tag in ("", "latest"):
        name = default_model(models)
        if len(models) > 1 or isinstance(folder, CachedFolder):
            warnings.warn(f"{folder}: {name} is used; to choose, {advice}", stacklevel=2)
        return _open_gguf(folder, name)
    matches = tagged(models, tag) if tag else models
    require(matches, f"{folder}: there is no {tag} file; it has {', '.join(models)}")
    require(tag or len(matches) == 1, f"{folder}: there are several GGUF files; {advice}")
    if len(matches) > 1:  # llama.cpp takes the first too.
        warnings.warn(f"{folder}: {matches[0]} is used; to choose, name one of {', '.join(matches)}", stacklevel=2)
    return _open_gguf(folder, matches[0])


def _open_gguf(folder: Folder, name: str) -> Gguf:
    """Joins the shards, if the file is one."""
    named = Gguf(folder.root / name, *folder.header(name, read_gguf))
    with blame(named):
        split = named.settings("split.")
        count = split.get("count", int, 1)
        if count <= 1:
            return named
        require(SHARD.search(name), f"this is one of {count} shards; name them …-00001-of-{count:05}.gguf, …")
        names = (SHARD.sub(f"-{index + 1:05}-of-{count:05}", name) for index in range(count))
        shards = [Gguf(folder.root / each, *folder.header(each, read_gguf)) for each in names]
        stored = merge(shard.stored for shard in shards)
        require(len(stored) == split.get("tensors.count", int, len(stored)), "the shards are of different models")
        return replace(named, metadata=shards[0].metadata, stored=stored)
