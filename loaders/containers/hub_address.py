"""The ways to write a place on the hub: an id, an id with a tag or a file, and a pasted URL."""

import re
from dataclasses import dataclass, replace
from urllib.parse import parse_qs, unquote, urlsplit

from refzoo.ops.errors import require

HOST = re.compile(r"(https?:/+)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
REPO = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(/(?P<path>.*))?")
# The revision of a pull request or of a conversion has slashes in it.
PAGE = re.compile(r"(tree|blob|resolve|raw|commit)/(?P<revision>refs/\w+/[^/]+|[^/]+)(/(?P<path>.*))?")
REVISION = re.compile(r"[^\s/.][^\s/]*(/[^\s/.][^\s/]*)*")
WEIGHT_FILES = (".gguf", ".safetensors")
MODEL_FILES = (*WEIGHT_FILES, ".json")


@dataclass(frozen=True)
class HubAddress:
    repo: str
    path: str = ""  # a file or a folder in the repository
    tag: str = ""  # what followed a colon, such as Q8_0
    revision: str | None = None

    @property
    def names_a_file(self) -> bool:
        return self.path.lower().endswith(MODEL_FILES)

    def at(self, revision: str | None) -> "HubAddress":
        """This place at `revision`, which must not contradict the one in a URL."""
        if revision is None:
            revision = self.revision
        if revision is None:
            return self
        is_name = isinstance(revision, str) and REVISION.fullmatch(revision)
        require(is_name, f"revision must be a commit, a branch or a tag, not {revision!r}")
        require(
            self.revision in (None, revision),
            f"the URL is of the revision {self.revision}, but revision is {revision}; give one of them",
        )
        return replace(self, revision=revision)


def parse_address(text: str) -> HubAddress | None:
    """The place that `text` names on the hub, or None where it can only be a local path."""
    host = HOST.match(text)
    if host:
        return _parse_url(text[host.end() :].strip())
    place, tag = split_tag(text)
    found = REPO.fullmatch(place)
    if not found or found["repo"].lower().endswith(WEIGHT_FILES):
        return None
    address = HubAddress(found["repo"], found["path"] or "", tag)
    return address if address.names_a_file or place == address.repo else None


def split_tag(text: str) -> tuple[str, str]:
    place, colon, tag = text.rpartition(":")
    return (place, tag) if colon else (text, "")


def _parse_url(after_host: str) -> HubAddress | None:
    url = urlsplit(f"/{after_host.lstrip('/')}")
    place, tag = split_tag(url.path.strip("/").replace("%3A", ":"))
    found = REPO.fullmatch(place)
    if not found:
        return None
    repo = found["repo"].removesuffix(".git")
    require(not repo.startswith(("datasets/", "spaces/", "collections/")), "this page of the hub is not a model's")
    # A model's page gets this query while it shows the contents of one file.
    shown_file = parse_qs(url.query).get("show_file_info", [""])[0]
    path = found["path"] or ""
    page = PAGE.fullmatch(path)
    if page:
        # The escapes are undone last, since a branch may have an escaped slash in its name.
        return HubAddress(repo, shown_file or unquote(page["path"] or ""), tag, unquote(page["revision"]))
    return HubAddress(repo, shown_file or unquote(path), tag)
