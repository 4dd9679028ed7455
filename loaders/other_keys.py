"""The keys of a GGUF that refzoo has no use for. They go along into the next GGUF, while they are still true."""

from dataclasses import dataclass, field

from refzoo.models import ModelConfig

from .containers.folders import Folder
from .containers.gguf_writer import TypedValue
from .containers.sources import Gguf

# These `general.` keys describe one file, and not the model in it.
ABOUT_THE_FILE = ("architecture", "alignment", "file_type", "quantization_version", "type", "quantized_by")
# The tokenizer keeps its own keys, and the others describe how one file was made.
_NOT_KEPT = ("tokenizer.", "refzoo.", "split.", "quantize.")


@dataclass(frozen=True)
class OtherKeys:
    values: dict[str, TypedValue] = field(default_factory=dict)
    architecture: str = ""
    config: ModelConfig | None = None  # the one that the architecture's keys were read as

    def still_true(self, architecture: str, config: ModelConfig) -> dict[str, TypedValue]:
        """For a file of `architecture`. The old architecture's keys hold only while the config is the same."""
        if (architecture, config) == (self.architecture, self.config):
            return dict(self.values)
        about_the_network = (f"{self.architecture}.", "stt.")
        return {key: value for key, value in self.values.items() if not key.startswith(about_the_network)}


def read_other_keys(container: Gguf | Folder, config: ModelConfig, whole: bool) -> OtherKeys:
    """Unless the `whole` network was read, its keys also describe parts that no later file will have."""
    if not isinstance(container, Gguf):
        return OtherKeys()
    about_the_file = {f"general.{key}" for key in ABOUT_THE_FILE}
    values = {
        key: TypedValue(value, container.metadata.types[key])
        for key, value in container.metadata.items()
        if key not in about_the_file and not key.startswith(_NOT_KEPT)
    }
    return OtherKeys(values, container.architecture, config if whole else None)
