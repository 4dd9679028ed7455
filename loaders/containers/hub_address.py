"""The ways to write a place on the hub: an id, an id with a tag or a file, and a pasted URL."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from refzoo.ops.errors import RefzooError, require

HOST = re.compile(r"(https?:/+)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
REPO = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(/(?P<path>.*))?")
PAGE = re.compile(r"[^/]+/[^/]+/(tree|blob|resolve|raw)/")
WEIGHT_FILES = (".gguf", ".safetensors")


class HubAddress(NamedTuple):
    repo: str
    path: str = ""  # a file or a folder in the repository
    tag: str = ""  # what followed a colon, such as Q8_0
    revision: str | None = None

    @property
    def names_a_file(self) -> bool:
        return self.path.lower().endswith((*WEIGHT_FILES, ".json"))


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


def _parse_url(after_host: str) -> HubAddress:
    from huggingface_hub import errors, parse_hf_uri

    url = urlsplit(f"/{after_host.lstrip('/')}")
    place, tag = split_tag(url.path.strip("/").replace("%3A", ":"))
    place = place.removesuffix(".git")
    try:
        # A file or a subfolder may also follow the repository directly, as it does in `model.source`.
        uri = parse_hf_uri(f"https://hf.co/{place}" if PAGE.match(place) else f"hf://{unquote(place)}")
    except errors.HfUriError as error:
        raise RefzooError(f"this is not a link to a model on the hub ({error})") from None
    require(uri.type == "model", "this page of the hub is not a model's")
    # A model's page gets this query while it shows the contents of one file.
    shown_file = parse_qs(url.query).get("show_file_info", [""])[0]
    return HubAddress(uri.id, shown_file or uri.path_in_repo, tag, uri.revision)
