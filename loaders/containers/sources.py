"""From what a user typed to a container: a GGUF with all its shards, or a folder."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from refzoo.ops.errors import RefzooError, blame, require

from .folders import Folder
from .gguf_choice import SHARD, Choice, choose_default, choose_sole, choose_tagged, ends_in_tag, first_shards, tags_of
from .gguf_reader import Metadata, read_gguf
from .hub import CachedFolder, HubFolder, hub_folder
from .hub_address import HOST, HubAddress, parse_address, split_tag
from .hub_errors import HubFailure
from .journal import recover
from .magic import container_kind
from .settings import Settings
from .stored import Stored, merge

Source = str | os.PathLike[str]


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
    recover(Path(text).parent)  # A killed save may have moved the very file that is asked for.
    place, tag = (text, "") if os.path.exists(text) else split_tag(text)
    if os.path.isfile(text) or os.path.isdir(place):
        require(revision is None, f"{text}: revision is for a model on the hub, and this is a local path; leave it out")
        container = _open_file(Path(text)) if os.path.isfile(text) else _open_folder(Folder(Path(place)), tag)
        return Opened(container, os.path.abspath(text) if os.path.exists(source) else str(source))
    with blame(text):
        address = parse_address(text)
        if address is None or (os.path.isdir(address.repo) and not HOST.match(text)):
            raise RefzooError("no such file or folder (and a hub id looks like Qwen/Qwen3-0.6B)")
        address = address.at(revision)
        try:
            folder = hub_folder(address, headers_only)
        except HubFailure as failure:
            local = "" if HOST.match(text) else "no such file or folder here, and "
            at = f"for the revision {address.revision} " if address.revision else ""
            raise RefzooError(f"{local}{at}{failure}") from failure.__cause__
    container = _open_on_hub(folder, address)
    return Opened(container, _hub_source(address, container), folder.commit)


def _hub_source(address: HubAddress, container: Gguf | Folder) -> str:
    """A name with no revision in it. It leaves no choice of file open, unless the user's tag settles that."""
    if isinstance(container, Gguf):
        is_settled = not address.path and address.tag and ends_in_tag(container.path.name, address.tag)
        return f"{address.repo}:{address.tag}" if is_settled else container.path.as_posix()
    return f"hf.co/{address.repo}/{address.path}" if address.path else address.repo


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
    name = PurePosixPath(address.path).name
    if not address.names_a_file:
        if not folder.files:
            raise _missing(folder, "the model", "there is no such folder on the hub, or it is empty")
        return _open_folder(folder, address.tag)
    require(not address.tag, f"{folder.root / name}: this names one file already; leave out ':{address.tag}'")
    if name not in folder:
        raise _missing(folder, name, f"there is no {name} on the hub{_offer(folder)}")
    if name.lower().endswith(".gguf"):
        return _open_gguf(folder, name)
    if name.lower().endswith(".safetensors"):
        folder.weights_file = name
    return folder


def _open_folder(folder: Folder, tag: str) -> Gguf | Folder:
    names = _gguf_names(folder)
    if not tag and (not names or _has_own_weights(folder, names)):
        return folder
    choice = _choose(folder, names, tag)
    if choice.doubt:
        warnings.warn(f"{folder}: {choice.doubt}, and {choice.name} is used{_offer(folder)}", stacklevel=2)
    return _open_gguf(folder, choice.name)


def _has_own_weights(folder: Folder, ggufs: list[str]) -> bool:
    """Whether the folder is a model itself, with the GGUFs as extras. Weights at the top always count."""
    ggufs_lie_deep = all(name.count("/") > 1 for name in ggufs)
    weights = folder.glob("*.safetensors") or (ggufs_lie_deep and folder.glob("*/*.safetensors"))
    return "config.json" in folder and bool(weights)


def _gguf_names(folder: Folder) -> list[str]:
    # A local folder may be a whole disk, and is searched one level down only.
    files = folder.files if isinstance(folder, HubFolder) else folder.glob("*.*") + folder.glob("*/*.*")
    return first_shards([name for name in files if name.lower().endswith(".gguf")])


def _choose(folder: Folder, names: list[str], tag: str) -> Choice:
    choice = choose_tagged(names, tag) if tag else choose_sole(names)
    if choice is None and tag in ("", "latest") and isinstance(folder, HubFolder):
        choice = choose_sole(names) or choose_default(names)
    if choice is None:
        if not tags_of(names):
            advice = f"; leave out ':{tag}'" if tag else ""
            cause = f"there is no GGUF file to choose from{advice}"
        else:
            cause = f"there is no {tag} file" if tag else "there are several GGUF files"
        raise _missing(folder, f"the {tag or 'GGUF'} file", cause + _offer(folder))
    if isinstance(folder, CachedFolder) and not (tag and ends_in_tag(choice.name, tag)):
        return Choice(choice.name, "the hub may have other files")
    return choice


def _offer(folder: Folder) -> str:
    """The end of a message that lists the folder's GGUF models, each as a source."""
    is_subfolder = isinstance(folder, HubFolder) and folder.subfolder.name
    place = f"hf.co/{folder.root}" if is_subfolder else folder.root
    sources = [f"{place}:{tag}" for tag in tags_of(_gguf_names(folder))]
    return f"; choose one of {', '.join(sources)}" if sources else ""


def _missing(folder: Folder, what: str, cause: str) -> RefzooError:
    """`cause` is true only of a folder whose files are all known."""
    return folder.lacks(what) if isinstance(folder, CachedFolder) else RefzooError(f"{folder}: {cause}")


def _open_gguf(folder: Folder, name: str) -> Gguf:
    named = Gguf(folder.root / name, *folder.header(name, read_gguf))
    with blame(named):
        count = named.settings("split.").get("count", int, 1)
        return _join_shards(folder, name, named, count) if count > 1 else named


def _join_shards(folder: Folder, name: str, named: Gguf, count: int) -> Gguf:
    """All `count` shards as one, given the one that is called `name`."""
    numbered = SHARD.search(named.path.name)
    require(
        numbered and int(numbered[1]) == count,
        f"this is one of {count} shards; name them …-00001-of-{count:05}.gguf, …",
    )
    names = [SHARD.sub(f"-{index + 1:05}-of-{count:05}", name) for index in range(count)]
    missing = [shard for shard in names if shard not in folder]
    if missing and isinstance(folder, CachedFolder):
        raise folder.lacks(missing[0])
    require(not missing, f"{len(missing)} of its {count} shards are missing: {', '.join(missing[:4])}; download them")
    shards = [named if each == name else Gguf(folder.root / each, *folder.header(each, read_gguf)) for each in names]
    for index, shard in enumerate(shards):
        require(shard.settings().get("split.no", int) == index, f"{names[index]} is not the shard that its name says")
    merged = merge(shard.stored for shard in shards)
    expected = named.settings("split.").get("tensors.count", int, len(merged))
    require(
        len(merged) == expected, f"the shards hold {len(merged)} tensors, not {expected}; they are of different files"
    )
    return replace(named, metadata=shards[0].metadata, stored=merged)
