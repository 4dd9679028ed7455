"""A LoRA adapter as peft saves it."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from refzoo.models import DecoderConfig
from refzoo.models.decoder import ExpertsConfig
from refzoo.ops.errors import RefzooError, require

from ..adapter import Adapter, Factor, LowRank, pair_up
from ..checkpoint import BaseName, set_aside
from ..containers.folders import Folder
from ..containers.settings import Settings
from ..containers.stored import Stored
from ..families import family_of
from .folder_keys import FolderKeys
from .folder_writer import read_own_metadata
from .peft_experts import by_expert, is_stack, stack_of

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
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "unsloth_fixed",
)
KNOWN_STACKS_SINCE = (0, 22)  # the first peft whose layout for the experts was tested
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))")


class Scaling(NamedTuple):
    rank: int
    alpha: float
    ranks: Mapping[str, int]  # for the modules whose paths end in these
    alphas: Mapping[str, float]
    by_square_root: bool

    def of(self, module: str, stored_rank: int) -> float:
        rank = next((self.ranks[key] for key in self.ranks if _matches(key, module)), self.rank)
        alpha = next((self.alphas[key] for key in self.alphas if _matches(key, module)), self.alpha)
        require(stored_rank == rank, f"{module} has the rank {stored_rank}, and {CONFIG} says {rank}")
        return alpha / (math.sqrt(rank) if self.by_square_root else rank)


def _matches(pattern: str, module: str) -> bool:
    """peft takes a regular expression. One with repeats or groups is refused, since it may never end."""
    is_plain = re.fullmatch(r"(\^|\.\*)?(\w|\\?\.)+\$?", pattern)
    require(is_plain, f"the pattern {pattern!r} in rank_pattern or alpha_pattern is no plain path")
    return re.fullmatch(rf"(.*\.)?{pattern}", module) is not None


class Targets(NamedTuple):
    """The modules that the settings say are adapted."""

    ends: tuple[str, ...]  # of their paths; none where a regular expression names them
    is_narrowed: bool  # by further settings, so that only some of them are
    parameters: tuple[str, ...]  # the ends of the weights that are named by themselves, as a router's is

    def allow(self, path: str) -> bool:
        is_parameter = any(f".{path}.weight".endswith(f".{end}") for end in self.parameters)
        return not self.ends or self._name(path) or is_parameter or is_stack(path)

    def promise(self, path: str) -> bool:
        return not self.is_narrowed and self._name(path)

    def _name(self, path: str) -> bool:
        return any(f".{path}".endswith(f".{end}") for end in self.ends)


def _read_targets(settings: Settings) -> Targets:
    are_listed = isinstance(settings.raw("target_modules", ""), list)
    ends = tuple(settings.texts("target_modules")) if are_listed else ()
    is_narrowed = "layers_to_transform" in settings or bool(settings.raw("exclude_modules", []))
    return Targets(ends, is_narrowed, tuple(settings.texts("target_parameters", [])))


def recognise(folder: Folder) -> bool:
    return CONFIG in folder and bool("config.json" not in folder or folder.glob("adapter_model.*"))


def base_name(folder: Folder) -> BaseName:
    with folder.settings(CONFIG) as settings:
        source = settings.get("base_model_name_or_path", str, "")
        revision = settings.get("revision", str, "")
    # peft records a revision for a base on disk too, where it means nothing.
    return BaseName(source, revision if revision and not os.path.exists(source) else None)


def own_metadata(folder: Folder) -> dict[str, Any]:
    with folder.settings(OWN_FILE, optional=True) as settings:
        return read_own_metadata(settings)


def classifies(folder: Folder) -> bool:
    with folder.settings(CONFIG) as settings:
        return settings.get("task_type", str, "") == "SEQ_CLS"


def read(
    folder: Folder, backbone: DecoderConfig | None, config: str = CONFIG, files: list[str] | None = None
) -> Adapter:
    """`backbone` is the base's, if it has a text backbone."""
    keys = family_of(backbone).folder if backbone else None
    with folder.settings(config) as settings:
        targets = _read_targets(settings)
        ties = settings.get("ensure_weight_tying", bool, False)
        version = tuple(map(int, re.findall(r"\d{1,9}", settings.get("peft_version", str, ""))))
        scaling = _read_scaling(settings)
    if not files and WEIGHTS not in folder:
        raise RefzooError(f"there is no {WEIGHTS}, and refzoo never opens pickles such as adapter_model.bin")
    stored = {
        name.removeprefix("base_model.model."): tensor for name, tensor in folder.tensors(files or [WEIGHTS]).items()
    }
    used, skipped = set_aside(stored, keys.skipped_part if keys else lambda name: None)

    ups = {}
    downs = {}
    modules = {}  # peft's path for each of our weights
    replaced: dict[str, Stored] = {}
    for name, tensor in used.items():
        found = _FACTOR.fullmatch(name)
        if not found:
            replaced[_our_name(name.replace(".base_layer.", "."), keys)] = tensor
            continue
        weight = _our_name(f"{found['module']}.weight", keys)
        modules[weight] = found["module"]
        # An embedding's factors are those of its transpose, so each has the other's part.
        if found["linear"] == "B" or found["embedding"] == "A":
            ups[weight] = Factor(tensor, transposed=bool(found["embedding"]))
        else:
            downs[weight] = Factor(tensor, transposed=bool(found["embedding"]))
    untargeted = [module for module in modules.values() if not targets.allow(module)]
    require(not untargeted, f"target_modules leaves out {'; '.join(untargeted[:5])}, whose factors peft would ignore")
    tied = [name for name in (*modules, *replaced) if name.split(".")[-2:-1] in (["embed_tokens"], ["lm_head"])]
    require(not (ties and tied), "ensure_weight_tying is not supported for an adapter of the embedding or the head")

    updates: dict[str, LowRank] = {}
    for weight, update in pair_up(ups, downs, lambda weight, rank: 1.0).items():
        module = modules[weight]
        rank = update.down.shape[0]
        if is_stack(module) and isinstance(backbone, ExpertsConfig):
            stack = stack_of(update, backbone, can_be_transposed=version < KNOWN_STACKS_SINCE)
            scale = scaling.of(f"{module.removesuffix('.base_layer')}.{stack.name}", rank // backbone.num_experts)
            path = weight.removesuffix(".weight").removesuffix(".base_layer")
            updates |= by_expert(path, update._replace(scale=scale), stack, backbone.num_experts)
        else:
            updates[weight] = update._replace(scale=scaling.of(module, rank))
    return Adapter(updates, replaced=replaced, skipped=skipped, targets=targets.promise)


def _read_scaling(settings: Settings) -> Scaling:
    settings.expect(SUPPORTED)
    ranks = settings.section("rank_pattern")
    alphas = settings.section("alpha_pattern")
    scaling = Scaling(
        rank=settings.size("r", 8),
        alpha=settings.number("lora_alpha", 8),
        ranks={key: ranks.size(key) for key in ranks.values},
        alphas={key: alphas.number(key) for key in alphas.values},
        by_square_root=settings.get("use_rslora", bool, False),
    )
    switched_off = tuple(key for key, value in settings.values.items() if not value)
    settings.refuse_unread(harmless=HARMLESS + switched_off)
    return scaling


def _our_name(name: str, keys: FolderKeys | None) -> str:
    """The adapter may have been trained on the bare backbone, or on a model that holds it under another name."""
    for prefix in keys.backbone_prefixes if keys else ():
        rest = name.removeprefix(prefix)
        if name.startswith(prefix) and rest.startswith(("embed_tokens.", "layers.", "norm.")):
            return f"model.{rest}"
    return name
