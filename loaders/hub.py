"""A repository on the hub, as a folder. A file is fetched only when it is asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO, cast

from refzoo.ops.errors import RefzooError, blame

from .folders import Folder, T


class HubFolder(Folder):
    """With `headers_only`, the header of a file that is not in the cache is read in place, without its weights."""

    def __init__(self, repo: str, files: list[str], headers_only: bool) -> None:
        super().__init__(Path(repo))
        self.repo, self.files, self.headers_only = repo, files, headers_only

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def glob(self, pattern: str) -> list[str]:
        return sorted(
            name for name in self.files if fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")
        )

    def path(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        super().path(name)
        with _hub_errors(self.repo):
            return Path(hf_hub_download(self.repo, name))

    def header(self, name: str, read: Callable[[BinaryIO, Path], T]) -> T:
        from huggingface_hub import HfFileSystem, try_to_load_from_cache

        if not self.headers_only or name not in self or isinstance(try_to_load_from_cache(self.repo, name), str):
            return super().header(name, read)
        with blame(self.root / name), _hub_errors(self.repo), HfFileSystem().open(f"{self.repo}/{name}") as file:
            return read(cast(BinaryIO, file), self.root / name)


def hub_folder(repo: str, headers_only: bool) -> Folder:
    """The repository `repo`; or, where the hub cannot be reached, what the cache has of it."""
    from huggingface_hub import HfApi, constants, file_download

    try:
        with _hub_errors(repo):
            files = HfApi().model_info(repo, timeout=10).siblings or []
        return HubFolder(repo, [file.rfilename for file in files], headers_only)
    except RefzooError:
        cached = Path(constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=repo, repo_type="model"))
        if not (cached / "refs/main").is_file():
            raise
        return Folder(cached / "snapshots" / (cached / "refs/main").read_text().strip())


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except RefzooError:
        raise
    except errors.GatedRepoError:
        advice = f"accept its terms at https://huggingface.co/{repo}, then run `hf auth login`"
        raise RefzooError(f"{repo}: this model is gated; {advice}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        advice = "check the spelling, or run `hf auth login` if it is private"
        raise RefzooError(f"{repo}: no such file or folder, and no such model on the hub; {advice}") from None
    except errors.HfHubHTTPError as error:
        advice = "check the spelling and your access (`hf auth login`), or give a local path"
        raise RefzooError(f"{repo}: the hub refused it with status {error.response.status_code}; {advice}") from None
    except Exception as error:  # the hub client lets its HTTP library's errors through, and changes that library
        advice = "check the network and the disk, or give a local path"
        raise RefzooError(f"{repo}: could not be fetched from the hub ({error}); {advice}") from error
