"""One commit of a repository on the hub, as a folder. A file is fetched only when it is asked for."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

from refzoo.ops.errors import RefzooError, blame, require

from .folders import Folder, T
from .hub_address import HubAddress
from .hub_errors import HubFailure, hub_errors
from .stored import Stored

TIMEOUT_SECONDS = 10


class HubFolder(Folder):
    """With `headers_only`, the header of a file that is not in the cache is read in place, without its weights."""

    def __init__(self, address: HubAddress, commit: str, files: list[str], headers_only: bool) -> None:
        path = PurePosixPath(address.path)
        self.subfolder = path.parent if address.names_a_file else path
        super().__init__(Path(address.repo, self.subfolder))
        self.repo = address.repo
        self.branch = address.revision or "main"  # or the tag or commit that was asked for
        self.commit = commit
        self.headers_only = headers_only
        inside = [file for file in map(PurePosixPath, files) if self.subfolder in file.parents]
        self.files = sorted(str(file.relative_to(self.subfolder)) for file in inside)

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def glob(self, pattern: str) -> list[str]:
        return [name for name in self.files if fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")]

    def path(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        super().path(name)
        with blame(self.root / name), hub_errors(self.repo):
            path = hf_hub_download(self.repo, str(self.subfolder / name), revision=self.commit)
        self._remember_branch()
        return Path(path)

    def header(self, name: str, read: Callable[[BinaryIO, Path], T]) -> T:
        from huggingface_hub import HfFileSystem

        if not self.headers_only or name not in self or self._is_cached(name):
            return super().header(name, read)
        remote = f"{self.repo}@{self.commit}/{self.subfolder / name}"
        with blame(self.root / name), hub_errors(self.repo), HfFileSystem().open(remote) as file:
            return read(cast(BinaryIO, file), self.root / name)

    def _is_cached(self, name: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        return isinstance(try_to_load_from_cache(self.repo, str(self.subfolder / name), revision=self.commit), str)

    def _remember_branch(self) -> None:
        """A download by commit does not tell the cache the branch, which it must know to serve that name offline."""
        from huggingface_hub import constants, file_download

        storage = Path(constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=self.repo, repo_type="model"))
        with suppress(OSError):  # A shared cache may be read-only.
            file_download._cache_commit_hash_for_specific_revision(str(storage), self.branch, self.commit)


class CachedFolder(HubFolder):
    """What the cache has of a commit, where the hub failed. The hub may well have a file that is missing here."""

    def __init__(self, address: HubAddress, snapshot: Path, failure: HubFailure) -> None:
        files = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]
        super().__init__(address, snapshot.name, files, headers_only=False)
        self.snapshot = snapshot
        self.failure = failure

    def __str__(self) -> str:
        """Whoever finds a file missing names the folder, and so gives the true cause too."""
        return f"{self.root} (from the cache, since {self.failure.cause})"

    def lacks(self, what: str) -> RefzooError:
        return RefzooError(f"{self}: {what} has not been downloaded; {self.failure.advice}")

    def path(self, name: str) -> Path:
        if name not in self:
            raise self.lacks(name)
        return self.snapshot / self.subfolder / name

    def tensors(self, names: list[str] | None = None) -> dict[str, Stored]:
        if not any(".safetensors" in name for name in self.files):
            raise self.lacks("the file of weights")
        return super().tensors(names)


def hub_folder(address: HubAddress, headers_only: bool) -> HubFolder:
    """The folder at `address`, or the one that holds the file there. Where the hub fails, the cache serves."""
    from huggingface_hub import HfApi

    try:
        with hub_errors(address.repo):
            info = HfApi().model_info(address.repo, revision=address.revision, timeout=TIMEOUT_SECONDS)
    except HubFailure as failure:
        return _cached_folder(address, failure)
    require(info.sha, "the hub did not say which commit it serves; check HF_ENDPOINT")
    files = [file.rfilename for file in info.siblings or []]
    return HubFolder(address, str(info.sha), files, headers_only)


def _cached_folder(address: HubAddress, failure: HubFailure) -> CachedFolder:
    from huggingface_hub import errors, snapshot_download

    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        # With no pattern, no file is asked for, and so a snapshot of some files will do.
        snapshot = snapshot_download(address.repo, revision=address.revision, local_files_only=True, allow_patterns=[])
        return CachedFolder(address, Path(snapshot), failure)
    snapshots = _snapshots_without_a_branch(address.repo)
    matches = [snapshot for snapshot in snapshots if snapshot.name.startswith(address.revision or "")]
    if not matches:
        raise failure
    folder = CachedFolder(address, matches[0], failure)
    if address.revision is None:
        warnings.warn(
            f"{folder}: main's commit is unknown, so the last one fetched is used: {folder.commit}", stacklevel=2
        )
    return folder


def _snapshots_without_a_branch(repo: str) -> list[Path]:
    """The cache's folders of the commits that were fetched by their hash, the latest first."""
    from huggingface_hub import constants, errors, scan_cache_dir

    try:
        repos = scan_cache_dir(constants.HF_HUB_CACHE).repos
    except (errors.CacheNotFound, ValueError):  # The latter says that the cache is not a folder.
        return []
    ours = [cached for cached in repos if cached.repo_type == "model" and cached.repo_id == repo]
    # A shortened hash is kept as if it were a branch.
    commits = [
        commit
        for cached in ours
        for commit in cached.revisions
        if all(commit.commit_hash.startswith(name) for name in commit.refs)
    ]
    commits.sort(key=lambda commit: commit.last_modified, reverse=True)
    return [commit.snapshot_path for commit in commits]
