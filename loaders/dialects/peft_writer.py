"""Writes a LoRA as peft saves it."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from refzoo.models import ClassifierConfig, DecoderConfig, ModelConfig, backbone_of
from refzoo.models.decoder import ExpertsConfig
from refzoo.ops.blocks import PLAIN_TYPES

from ..adapter import TrainedAdapter
from ..checkpoint import Config, Export
from ..containers.gguf_writer import cast
from ..containers.json_files import write_json
from ..tokenizers.tokenizer import write_tokenizer
from .folder_writer import own_section
from .peft_experts import Stacked, as_stacks
from .peft_folder import CONFIG, KNOWN_STACKS_SINCE, OWN_FILE, WEIGHTS


def write(export: Export[ModelConfig], adapter: TrainedAdapter, root: Path) -> None:
    """The export's tensors are a classifier's head."""
    config = export.config
    own = {}
    task_type = "CAUSAL_LM" if isinstance(config, DecoderConfig) else None
    if isinstance(config, ClassifierConfig):
        task_type = "SEQ_CLS"
        own = {"labels": config.labels, "pad_token_id": config.pad_token_id}
    write_lora(export, adapter, root, task_type, {name: export.tensor(name) for name in export.shapes})
    write_tokenizer(export.tokenizer, root)
    write_json(root / OWN_FILE, own_section(export, **own))


def write_lora(
    export: Export[Config], adapter: TrainedAdapter, root: Path, task_type: str | None, whole: Mapping[str, Tensor]
) -> None:
    """`whole` are the tensors that take the place of the base's."""
    backbone = backbone_of(export.config)
    layers = Stacked(dict(adapter.factors), list(adapter.factors), [])
    if isinstance(backbone, ExpertsConfig):
        layers = as_stacks(adapter.factors, backbone)
    tensors = dict(whole)
    for path, factors in layers.factors.items():
        tensors[f"{path}.lora_A.weight"] = factors.down
        tensors[f"{path}.lora_B.weight"] = factors.up
    # The copies are for safetensors, which refuses shared memory.
    stored = {
        f"base_model.model.{name}": cast(name, values, PLAIN_TYPES[export.kind]).clone()
        for name, values in tensors.items()
    }
    root.mkdir(exist_ok=True)
    save_file(stored, root / WEIGHTS, {"format": "pt"})
    settings: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": task_type,
        "base_model_name_or_path": adapter.base.source,
        "revision": adapter.base.revision,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": layers.modules,
        "modules_to_save": sorted({name.rpartition(".")[0] for name in whole}) or None,
        "inference_mode": True,
    }
    if layers.parameters:
        settings |= {
            "target_parameters": layers.parameters,
            "rank_pattern": {"gate_up_proj": 2 * adapter.rank},
            "alpha_pattern": {"gate_up_proj": 2 * adapter.alpha},
            "lora_dropout": 0.0,  # peft refuses any other on a parameter.
            "peft_version": ".".join(map(str, KNOWN_STACKS_SINCE)),
        }
    write_json(root / CONFIG, settings)
