"""A LoRA adapter as peft saves it."""

import math
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from refzoo.loaders.checkpoint import BaseName, Config, Export, set_aside
from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.gguf_writer import cast
from refzoo.loaders.containers.json_files import write_json
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.dialects.folder_writer import own_section
from refzoo.loaders.dialects.text.family import family_of
from refzoo.loaders.dialects.text.folder_keys import FolderKeys
from refzoo.loaders.lora import Adapter, Factor, LowRank, TrainedAdapter, pair_up
from refzoo.loaders.tokenizers.tokenizer_folder import write_tokenizer
from refzoo.models import ClassifierConfig, DecoderConfig, ModelConfig, backbone_of
from refzoo.models.decoder import ExpertsConfig
from refzoo.ops.blocks import PLAIN_TYPES
from refzoo.ops.errors import RefzooError, require

from .peft_experts import Stacked, as_stacks, by_expert, is_stack, stack_of

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
OWN_FILE = "refzoo.json"  # peft warns of any key in its config that it does not know.
SUPPORTED = {
    "peft_type": "LORA",
    "bias": ("none", "all", "lora_only"),  # Trained biases are stored whole.
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS", "SEQ_2_SEQ_LM"),
    # The other ways to start, such as PiSSA, change the base's weights too.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# These only say how the adapter was trained, or which tensors its file has.
HARMLESS = (
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_B_layout",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "unsloth_fixed",
    "unsloth_fused_expert_lora",
    "unsloth_training_method",
)
SCALING_KEYS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
KNOWN_STACKS_SINCE = (0, 22)  # the first peft whose layout for the experts was tested
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))")


def recognise(folder: Folder) -> bool:
    return CONFIG in folder and bool("config.json" not in folder or folder.glob("adapter_model.*"))


def base_name(folder: Folder) -> BaseName:
    with folder.settings(CONFIG) as settings:
        source = settings.get("base_model_name_or_path", str, "")
        revision = settings.get("revision", str, "")
    # peft records a revision for a base on disk too, where it means nothing.
    return BaseName(source, revision if revision and not os.path.exists(source) else None)


def classifies(folder: Folder) -> bool:
    with folder.settings(CONFIG) as settings:
        return settings.get("task_type", str, "") == "SEQ_CLS"


def read(
    folder: Folder, backbone: DecoderConfig | None, config: str = CONFIG, files: list[str] | None = None
) -> Adapter:
    """`backbone` is the base's, if it has a text backbone."""
    keys = family_of(backbone).folder if backbone else None
    with folder.settings(config) as settings:
        settings.expect(SUPPORTED)
        # A regular expression in place of the list is not checked against the tensors.
        targets = settings.texts("target_modules") if isinstance(settings.raw("target_modules", ""), list) else []
        named = targets + [name.removesuffix(".weight") for name in settings.texts("target_parameters", [])]
        is_narrowed = "layers_to_transform" in settings or bool(settings.raw("exclude_modules", []))
        version = tuple(map(int, re.findall(r"\d{1,9}", settings.get("peft_version", str, ""))))
        ties = settings.get("ensure_weight_tying", bool, False)
        switched_off = tuple(key for key, value in settings.values.items() if not value)
        settings.refuse_unread(harmless=HARMLESS + SCALING_KEYS + switched_off)
    if not files and WEIGHTS not in folder:
        raise RefzooError(f"there is no {WEIGHTS}, and refzoo never opens pickles such as adapter_model.bin")
    tensors = folder.tensors(files or [WEIGHTS])
    stored = {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}
    used, skipped = set_aside(stored, keys.skipped_part if keys else lambda name: None)

    ups: dict[str, Factor] = {}
    downs: dict[str, Factor] = {}
    modules = {}  # peft's path for each of our weights
    replaced: dict[str, Stored] = {}
    for name, tensor in used.items():
        found = _FACTOR.fullmatch(name)
        if not found:
            replaced[_our_name(name.replace(".base_layer.", "."), keys)] = tensor
            continue
        weight = _our_name(f"{found['module']}.weight", keys)
        modules[weight] = found["module"]
        # An embedding's factors are those of its transpose, so A and B swap roles.
        side = ups if found["linear"] == "B" or found["embedding"] == "A" else downs
        side[weight] = Factor(tensor, transposed=bool(found["embedding"]))
    tied = [name for name in (*modules, *replaced) if name.split(".")[-2:-1] in (["embed_tokens"], ["lm_head"])]
    require(not (ties and tied), "ensure_weight_tying is not supported for an adapter of the embedding or the head")

    updates: dict[str, LowRank] = {}
    for weight, update in pair_up(ups, downs, lambda weight, rank: 1.0).items():
        module = modules[weight]
        is_targeted = not targets or is_stack(module) or _ends_in(named, module)
        require(is_targeted, f"target_modules leaves out {module}, whose factors peft would ignore")
        rank = update.down.shape[0]
        if is_stack(module) and isinstance(backbone, ExpertsConfig):
            stack = stack_of(update, backbone, can_be_transposed=version < KNOWN_STACKS_SINCE)
            parameter = f"{module.removesuffix('.base_layer')}.{stack.name}"
            scale = _scale(settings, parameter, rank // backbone.num_experts)
            path = weight.removesuffix(".weight").removesuffix(".base_layer")
            is_grouped = _is_grouped_by_expert(settings, stack.name)
            updates |= by_expert(path, update._replace(scale=scale), stack, backbone.num_experts, is_grouped)
        else:
            updates[weight] = update._replace(scale=_scale(settings, module, rank))
    expected = partial(_is_named, [] if is_narrowed else targets)
    return Adapter(updates, replaced=replaced, skipped=skipped, targets=expected)


def _is_named(ends: list[str], path: str) -> bool:
    """In transformers an expert's layers are not modules, so no name reaches them."""
    return ".experts." not in path and _ends_in(ends, path)


def _ends_in(ends: list[str], path: str) -> bool:
    return any(f".{path}".endswith(f".{end}") for end in ends)


def _is_grouped_by_expert(settings: Settings, stack: str) -> bool:
    """Unsloth has written the experts' lora_B in two layouts of the same shape, and only a marker tells them apart."""
    mapping = settings.section("auto_mapping")
    details = settings.section("unsloth_fused_expert_lora")
    details.expect({"lora_A_layout": "grouped_by_expert"})
    for place in (settings, mapping, details.section("parameters").section(stack)):
        if "lora_B_layout" in place:
            place.expect({"lora_B_layout": ("rank_major", "grouped_by_expert")})
            return place.get("lora_B_layout", str) == "grouped_by_expert"
    is_unsloth = any(key.startswith("unsloth") for key in (*settings.values, *mapping.values))
    advice = f'add "lora_B_layout" to {CONFIG}: "grouped_by_expert" if trained before September 2026, else "rank_major"'
    require(not is_unsloth, f"this adapter is from Unsloth, and does not say how its experts are laid out; {advice}")
    return False


def _scale(settings: Settings, module: str, stored_rank: int) -> float:
    ranks = settings.section("rank_pattern")
    alphas = settings.section("alpha_pattern")
    rank = next((ranks.size(key) for key in ranks.values if _matches(key, module)), settings.size("r", 8))
    own_alphas = (alphas.number(key) for key in alphas.values if _matches(key, module))
    alpha = next(own_alphas, settings.number("lora_alpha", 8))
    require(stored_rank == rank, f"{module} has the rank {stored_rank}, and {CONFIG} says {rank}")
    return alpha / (math.sqrt(rank) if settings.get("use_rslora", bool, False) else rank)


def _matches(pattern: str, module: str) -> bool:
    """peft takes a regular expression. One with repeats or groups is refused, since it may never end."""
    is_plain = re.fullmatch(r"(\^|\.\*)?(\w|\\?\.)+\$?", pattern)
    require(is_plain, f"the pattern {pattern!r} in rank_pattern or alpha_pattern is no plain path")
    return re.fullmatch(rf"(.*\.)?{pattern}", module) is not None


def _our_name(name: str, keys: FolderKeys | None) -> str:
    """The adapter may have been trained on the bare backbone, or on a model that holds it under another name."""
    for prefix in keys.backbone_prefixes if keys else ():
        rest = name.removeprefix(prefix)
        if name.startswith(prefix) and rest.startswith(("embed_tokens.", "layers.", "norm.")):
            return f"model.{rest}"
    return name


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
