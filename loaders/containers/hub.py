"""One commit of a repository on the hub, as a folder. A file is fetched only when it is asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

import huggingface_hub

from refzoo.ops.errors import RefzooError, blame

from .folders import Folder, T
from .hub_address import HubAddress

TIMEOUT_SECONDS = 10


class HubFolder(Folder):
    """With `headers_only`, the header of a file that is not in the cache is read in place, without its weights."""

    def __init__(self, address: HubAddress, commit: str, files: list[str], headers_only: bool) -> None:
        path = PurePosixPath(address.path)
        self.subfolder = path.parent if address.names_a_file else path
        super().__init__(Path(address.repo, self.subfolder))
        self.repo = address.repo
        self.revision = address.revision
        self._is_resolved = False
        self.commit = commit
        self.headers_only = headers_only
        inside = [file for file in map(PurePosixPath, files) if self.subfolder in file.parents]
        self.files = sorted(str(file.relative_to(self.subfolder)) for file in inside)

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def glob(self, pattern: str) -> list[str]:
        return [name for name in self.files if fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")]

    def path(self, name: str) -> Path:
        super().path(name)
        with blame(self.root / name), hub_errors(self.repo):
            if not self._is_resolved:
                # This records the branch's commit in the cache, which must know it to serve that branch offline.
                huggingface_hub.HfApi().resolve_revision(self.repo, revision=self.revision)
                self._is_resolved = True
            return Path(huggingface_hub.hf_hub_download(self.repo, str(self.subfolder / name), revision=self.commit))

    def header(self, name: str, read: Callable[[BinaryIO, Path], T]) -> T:
        cached = huggingface_hub.try_to_load_from_cache(self.repo, str(self.subfolder / name), revision=self.commit)
        if not self.headers_only or name not in self or isinstance(cached, str):
            return super().header(name, read)
        remote = f"{self.repo}@{self.commit}/{self.subfolder / name}"
        with blame(self.root / name), hub_errors(self.repo), huggingface_hub.HfFileSystem().open(remote) as file:
            return read(cast(BinaryIO, file), self.root / name)


class CachedFolder(HubFolder):
    """What the cache has of a commit, for when the hub fails. The hub may have files that are missing here."""

    def __init__(self, address: HubAddress, snapshot: Path, failure: str) -> None:
        files = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]
        super().__init__(address, snapshot.name, files, headers_only=False)
        self.snapshot = snapshot
        self.failure = failure

    def __str__(self) -> str:
        """An error about a missing file names the folder, and so also gives the hub's failure."""
        return f"{self.root} (as far as the cache has it, since {self.failure})"

    def path(self, name: str) -> Path:
        Folder.path(self, name)
        return self.snapshot / self.subfolder / name


def hub_folder(address: HubAddress, headers_only: bool) -> HubFolder:
    """The folder at `address`, or the one that holds the file there. If the hub fails, it falls back to the cache."""
    repo = address.repo
    try:
        with hub_errors(repo):
            # Unlike `resolve_revision`, this lists the files and takes a timeout.
            info = huggingface_hub.HfApi().model_info(repo, revision=address.revision, timeout=TIMEOUT_SECONDS)
    except RefzooError as failure:
        try:
            # With no pattern, no file is asked for, and so a snapshot of some files will do.
            snapshot = huggingface_hub.snapshot_download(
                repo, revision=address.revision, local_files_only=True, allow_patterns=[]
            )
        except (OSError, ValueError):
            raise RefzooError(f"no such file or folder here, and {failure}") from failure.__cause__
        return CachedFolder(address, Path(snapshot), str(failure))
    return HubFolder(address, str(info.sha), [file.rfilename for file in info.siblings or []], headers_only)


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except RefzooError:
        raise
    except Exception as error:  # The hub's client lets its HTTP library's errors through, and changes that library.
        raise RefzooError(_explain(error, repo)) from error


def _explain(error: BaseException, repo: str) -> str:
    from huggingface_hub import errors

    # The client reports a failed request as a missing file, with the real error as its cause.
    while isinstance(error, FileNotFoundError | errors.RevisionResolutionError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return f"this model is gated; accept its terms at https://huggingface.co/{repo}, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "there is no such model on the hub; check the spelling, or run `hf auth login` if it is private"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub has no such revision; give a commit, a branch or a tag of this repository"
    cause = f"status {error.response.status_code}" if isinstance(error, errors.HfHubHTTPError) else repr(error)
    return f"fetching from the hub failed ({cause}); check the name, the network and the disk, or give a local path"
