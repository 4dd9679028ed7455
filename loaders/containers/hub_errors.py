"""The true cause of a failed request to the hub."""

from collections.abc import Iterator
from contextlib import contextmanager

from refzoo.ops.errors import RefzooError


class HubFailure(RefzooError):
    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(cause, advice)
        self.cause = cause
        self.advice = advice

    def __str__(self) -> str:
        return f"{self.cause}; {self.advice}"


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except RefzooError:
        raise
    except Exception as error:  # The hub's client lets its HTTP library's errors through, and changes that library.
        raise _explain(error, repo) from error


def _explain(error: BaseException, repo: str) -> HubFailure:
    from huggingface_hub import errors

    # The client reports a failed request as a missing file, with the real error as its cause.
    while isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        advice = f"accept its terms at https://huggingface.co/{repo}, then run `hf auth login`"
        return HubFailure("this model is gated", advice)
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        advice = "check the spelling, or run `hf auth login` if it is private"
        return HubFailure("there is no such model on the hub", advice)
    if isinstance(error, errors.RevisionNotFoundError):
        return HubFailure("the hub has no such revision", "give a commit, a branch or a tag of this repository")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return HubFailure("HF_HUB_OFFLINE keeps refzoo off the network", "unset it, or give a local path")
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status >= 500 or status in (408, 429):
            return HubFailure(f"the hub is busy or down (status {status})", "try again later, or give a local path")
        advice = "check the spelling, any revision and your access (`hf auth login`), or give a local path"
        return HubFailure(f"the hub refused it with status {status}", advice)
    advice = "check the network and the disk, or give a local path"
    return HubFailure(f"fetching from the hub failed ({type(error).__name__}: {error})", advice)
