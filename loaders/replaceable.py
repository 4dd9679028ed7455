"""What a saved model may replace: an earlier model's file or files, and nothing else."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

from refzoo.ops.errors import RefzooError, blame, require

from .containers.atomic import matching
from .containers.folders import Folder
from .containers.gguf_reader import read_gguf
from .containers.json_files import read_json
from .containers.settings import Settings
from .containers.sources import open_source
from .containers.stored import ChosenRows, Stored
from .dialects.heads.sentence_modules import MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS
from .opening import read_checkpoint
from .registry import Task, architecture_of, tiny_configs
from .tokenizers.tokenizer import Tokenizer
from .tokenizers.tokenizer_folder import read_tokenizer
from .weights import plan

INDEX = "model.safetensors.index.json"
SHARDS = "model-?????-of-?????.safetensors"
# refzoo, transformers or llama.cpp's converter reads these as part of whatever checkpoint is in their folder.
TOKENIZER_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
)
# These make a language model's folder an embedder's or a reranker's.
SENTENCE_FILES = (MODULES, MODEL_SETTINGS, TRANSFORMER_SETTINGS, "1_Pooling/config.json", "1_LogitScore/config.json")
SHARED_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES, *SENTENCE_FILES)
WEIGHT_FILES = ("model.safetensors", INDEX)
# The further files that a checkpoint of each task takes for its own, when refzoo has written it.
TASK_FILES: dict[Task, tuple[str, ...]] = {
    "text": WEIGHT_FILES,
    "embedding": WEIGHT_FILES,
    "rerank": WEIGHT_FILES,
    "classification": WEIGHT_FILES,
    "speech": (*WEIGHT_FILES, "preprocessor_config.json", "processor_config.json"),
    "decision": (
        "backbone/config.json",
        "backbone/model.safetensors",
        f"backbone/{INDEX}",
        "decision_config.json",
        "decision_head.safetensors",
        "MODEL_MANIFEST.json",
        "score_bias.json",
    ),
}


def require_model_file(path: Path) -> None:
    """Refuses to let a GGUF model take the place of the file, unless that is a model too, or empty."""
    if not path.is_file() or not path.stat().st_size:
        return
    advice = "a model replaces only a model, so choose another name or delete the file"
    with path.open("rb") as file:
        require(file.read(4) == b"GGUF", f"this file is not a GGUF; {advice}")
        file.seek(0)
        try:
            metadata, tensors = read_gguf(file, path)
        except RefzooError:
            return  # It is a damaged GGUF, such as half a download.
    keys = Settings(metadata)
    require(keys.get("split.count", int, 1) <= 1, "this is one shard of a model; choose another name")
    is_model = "general.architecture" in keys and keys.get("general.type", str, "model") == "model"
    has_weights = tensors.keys() - {"tokens", "logits"}  # A file of llama-results has only these two.
    require(is_model and has_weights, f"this GGUF holds no model; {advice}")


def require_nothing_lost(target: Path, task: Task, stored: Mapping[str, Stored], is_adapted: bool) -> None:
    """Refuses to replace a checkpoint that holds more than a load takes from it, or that an adapter needs.

    `stored` has the weights of the model that is to be saved, as they were loaded.
    """
    files = [target] if target.is_file() else [target / name for name in _checkpoint_files(target)]
    sources = {tensor.path for tensor in stored.values()}
    is_source = not set(map(os.path.realpath, sources)).isdisjoint(map(os.path.realpath, files))
    advice = "choose another name"
    require(not (is_source and is_adapted), f"this is the adapter's base, which the adapter still needs; {advice}")
    try:
        with warnings.catch_warnings(action="ignore"):
            old = read_checkpoint(open_source(target) if target.is_file() else Folder(target))
            planned = plan(old, compare_copies=False)
    except RefzooError as error:
        require(not is_source, f"the model was loaded from only a part of this checkpoint ({error}); {advice}")
        return
    old_task = architecture_of(old.config).task
    lost = list(planned.skipped)
    head = planned.stored.get("score.weight")
    if isinstance(head, ChosenRows) and head.whole.raw(0, 4).any(1).sum() <= 2:
        lost = []  # A reranker that refzoo saved has only zeros beside its two rows of the language head.
    if is_source and old_task != task:
        lost.append(f"its use for the task {old_task}")
    elif is_source:
        lost += [name for name, _ in planned.module.named_parameters() if name not in stored][:3]
    require(not lost, f"a save here would destroy what the model does not hold: {'; '.join(lost)}; {advice}")


def own_tokenizer_files(root: Path, tokenizer: Tokenizer | None) -> set[str]:
    """The tokenizer's files in a folder with no checkpoint, if they have no token and no template that it lacks.

    While the model is not loaded, there is no `tokenizer`, and the files are taken to be its own.
    """
    if os.path.lexists(root / "config.json") or not os.path.isfile(root / "tokenizer.json"):
        return set()
    try:
        found = read_tokenizer(Folder(root))
    except RefzooError:
        return set()
    if tokenizer is not None:
        has_tokens = found.backend.get_vocab().items() <= tokenizer.backend.get_vocab().items()
        has_template = found.chat_template in (None, tokenizer.chat_template)
        has_other_templates = found.other_templates.items() <= tokenizer.other_templates.items()
        if not (has_tokens and has_template and has_other_templates):
            return set()
    return matching(root, TOKENIZER_FILES)


def replaced_files(root: Path, added: Iterable[str], task: Task, tokenizer_files: set[str]) -> set[str]:
    """The files of the checkpoint in `root`. Refuses any other file that a new one would overwrite or be read with."""
    old = _checkpoint_files(root) | tokenizer_files
    claimed = matching(root, (*SHARED_FILES, *TASK_FILES[task]))
    claimed |= {name for name in added if os.path.lexists(root / name)}
    if matching(root, ["adapter_model.*"]):
        claimed |= matching(root, ["adapter_config.json"])
    others = ", ".join(sorted(claimed - old))
    cause = f"the new checkpoint would overwrite or be read with files that are not part of the one here: {others}"
    require(not others, f"{cause}; move them away, or choose another folder")
    return old


def _checkpoint_files(root: Path) -> set[str]:
    """The names that the folder's config and index claim. Some of them may not exist."""
    if not os.path.isfile(root / "config.json"):
        return set()
    with blame(root / "config.json"):
        config = Settings(read_json(root / "config.json"))
        if "decision_format" in config:
            return matching(root, SHARED_FILES) | _package_files(config)
        require("model_type" in config, "this is no model's config; choose another folder")
        known = tiny_configs().get(config.get("model_type", str))
    patterns = TASK_FILES[architecture_of(known).task] if known else WEIGHT_FILES
    return matching(root, (*SHARED_FILES, *patterns)) | _shards(root)


def _shards(root: Path) -> set[str]:
    if not os.path.isfile(root / INDEX):
        return set() if os.path.isfile(root / "model.safetensors") else matching(root, [SHARDS])
    with blame(root / INDEX):
        return _texts(Settings(read_json(root / INDEX)).section("weight_map"))


def _package_files(pointer: Settings) -> set[str]:
    """The files that a decision package's config.json points to."""
    backbone = pointer.section("backbone")
    weights = backbone.texts("weights", [])
    names = {"MODEL_MANIFEST.json", "score_bias.json", pointer.get("model_config", str, ""), *weights}
    names.add(pointer.section("calibration").get("temperature_file", str, ""))
    for section in (backbone, pointer.section("decision_weights"), pointer.section("tokenizer")):
        names |= _texts(section)
    names |= {os.path.join(os.path.dirname(name), INDEX) for name in weights}
    return {os.path.normpath(name) for name in names if name}


def _texts(section: Settings) -> set[str]:
    return {os.path.normpath(value) for value in section.values.values() if isinstance(value, str)}
