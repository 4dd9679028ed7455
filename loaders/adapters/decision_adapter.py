"""A Decision 2.0 package that holds a head and a LoRA, and names its backbone."""

from dataclasses import replace
from pathlib import Path

from refzoo.loaders.checkpoint import BaseName, Checkpoint, Export, Weights
from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.dialects.heads.decision_package import POINTER, file_name, read_head, write_head
from refzoo.loaders.dialects.heads.pooled import without_head
from refzoo.loaders.lora import Adapter, TrainedAdapter
from refzoo.loaders.tables import Row
from refzoo.models import Decision2Config, DecoderConfig
from refzoo.ops.errors import RefzooError

from . import peft_folder


def recognise(folder: Folder) -> bool:
    if "config.json" not in folder:
        return False
    with folder.settings("config.json") as pointer:
        return "decision_format" in pointer and "adapter" in pointer


def base_name(folder: Folder) -> BaseName:
    with folder.settings("config.json") as pointer:
        named = pointer.section("backbone")
        return BaseName(named.get("repository", str, ""), named.get("revision", str, "") or None)


def read(folder: Folder, base: Checkpoint) -> tuple[Checkpoint, Adapter]:
    """The package's head on the backbone of `base`, and the adapter for that backbone."""
    if not isinstance(base.config, DecoderConfig | Decision2Config):
        found = base.config.model_type
        raise RefzooError(f"the base of an adapter package is a language model or a decision model, not a {found}")
    decoder = base.config.backbone if isinstance(base.config, Decision2Config) else base.config
    with folder.settings("config.json") as pointer:
        pointer.expect(POINTER)
        named = pointer.section("adapter")
        adapter_config = named.get("config", str)
        adapter_files = named.texts("weights")
    backbone = replace(decoder, tie_word_embeddings=True)  # A decision model has no language head.
    config, head_file, metadata = read_head(folder, backbone, "peft-lora/1")
    adapter = peft_folder.read(folder, backbone, adapter_config, adapter_files)

    def weights() -> Weights:
        head = {f"head.{name}": tensor for name, tensor in folder.tensors([head_file]).items()}
        if isinstance(base.config, DecoderConfig):
            below = without_head(base.weights(), "the base's language head")
        else:
            below = without_head(base.weights(), "the base's decision head", head)

        def row(name: str) -> Row:
            return Row(name) if name.startswith("head.") else below.row(name)

        return Weights(below.tensors | head, row, below.skipped)

    return Checkpoint(folder, config, weights, metadata, base=base), adapter


def write(export: Export[Decision2Config], adapter: TrainedAdapter, root: Path) -> None:
    """The publisher adapts the bare backbone."""
    bare = adapter._replace(factors={file_name(path): factors for path, factors in adapter.factors.items()})
    peft_folder.write_lora(export, bare, root / "adapter", task_type=None, whole={})
    files = {
        "runtime_family": "decision2-qwen-adapter",
        "backbone": {"repository": adapter.base.source, "revision": adapter.base.revision},
        "adapter": {"config": f"adapter/{peft_folder.CONFIG}", "weights": [f"adapter/{peft_folder.WEIGHTS}"]},
    }
    write_head(export, root, files, {"checkpoint_format": "peft-lora/1"})
