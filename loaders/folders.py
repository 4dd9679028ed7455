"""A folder of files, on this machine or on the hub. A hub file is fetched only when it is asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeVar, cast

from refzoo.ops.errors import RefzooError, blame, require

from .json_files import MAX_BYTES, parse_json
from .magic import refuse_failed_download
from .safetensors_reader import read_safetensors
from .settings import Settings
from .stored import Stored, merge

T = TypeVar("T")


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.weights_file: str | None = None  # set where the user named one safetensors file of the folder

    def __str__(self) -> str:
        return str(self.root)

    def __contains__(self, name: str) -> bool:
        return (self.root / name).is_file()

    def glob(self, pattern: str) -> list[str]:
        return sorted(str(path.relative_to(self.root)) for path in self.root.glob(pattern))

    def path(self, name: str) -> Path:
        inside = not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts and "\0" not in name
        require(inside, f"{self}: the file name {name!r} leads outside the folder")
        require(name in self, f"{self}: {name} is missing; copy or download the whole checkpoint")
        return self.root / name

    def header(self, name: str, read: Callable[[BinaryIO, Path], T]) -> T:
        path = self.path(name)
        with blame(self.root / name), path.open("rb") as file:
            return read(file, path)

    def content(self, name: str) -> bytes:
        path = self.path(name)
        with blame(self.root / name), path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
            require(len(content) <= MAX_BYTES, "the file is over the limit of 64 MiB")
            return content

    def json(self, name: str) -> Any:
        content = self.content(name)
        with blame(self.root / name):
            refuse_failed_download(content[:64])
            return parse_json(content)

    @contextmanager
    def settings(self, name: str, optional: bool = False) -> Iterator[Settings]:
        """A JSON file's keys. An error inside the block names the file."""
        values = {} if optional and name not in self else self.json(name)
        with blame(self.root / name):
            yield Settings(values)

    def tensors(self, names: list[str] | None = None) -> dict[str, Stored]:
        """The tensors of the safetensors files `names`, or of the model's own."""
        return merge(self.header(name, read_safetensors)[1] for name in names or self._weight_files())

    def _weight_files(self) -> list[str]:
        if self.weights_file and not fnmatchcase(self.weights_file, "*-of-?????.safetensors"):
            return [self.weights_file]
        if "model.safetensors" in self and not self.weights_file:
            return ["model.safetensors"]
        if "model.safetensors.index.json" in self:
            with self.settings("model.safetensors.index.json") as index:
                files = index.section("weight_map")
                require(files.values, "weight_map lists no tensor")
                return sorted({files.get(name, str) for name in files.values})
        found = self.glob("*.safetensors") + self.glob("backbone/*.safetensors")
        if not found:
            pickles = ", and refzoo never opens pickles such as pytorch_model.bin" * bool(self.glob("*.bin"))
            raise RefzooError(f"{self}: there is no model.safetensors{pickles}; save the weights as safetensors")
        return found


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
