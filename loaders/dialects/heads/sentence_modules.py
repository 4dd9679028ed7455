"""The files with which sentence-transformers says what follows a transformer."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.json_files import write_json
from refzoo.loaders.containers.settings import Settings
from refzoo.models import DecoderConfig
from refzoo.ops.errors import blame, require

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"
# Each of these changes the tokens or their states, unless it has the value here.
NEUTRAL: dict[str, object] = {
    "do_lower_case": False,
    "processing_kwargs": {},
    "query_length": None,
    "document_length": None,
    "query_expansion": None,
    **{key: {} for key in ("model_args", "tokenizer_args", "config_args")},
    **{key: {} for key in ("model_kwargs", "processor_kwargs", "config_kwargs")},
}


def modules_in(folder: Folder) -> list[tuple[str, str]]:
    """Each module's class, without its package, and the path of its settings. A plain folder has none."""
    if MODULES not in folder:
        return []
    listed = folder.json(MODULES)
    with blame(folder.root / MODULES):
        require(isinstance(listed, list), "the file must hold a list")
        return [
            (entry.get("type", str).rpartition(".")[2], str(PurePosixPath(entry.get("path", str, ""), "config.json")))
            for entry in map(Settings, listed)
        ]


def require_modules(folder: Folder, *known: tuple[str, ...]) -> dict[str, str]:
    """The path of each module's settings, where the modules are one of the `known` sequences."""
    modules = modules_in(folder)
    kinds = tuple(kind for kind, _ in modules)
    cause = f"{MODULES} lists {', '.join(kinds) or 'nothing'}, and refzoo runs {', '.join(known[0])}"
    require(kinds in known, f'{cause}; task="text" opens the language model alone')
    require(modules[0][1] == "config.json", f"{MODULES} has its transformer in a subfolder, which is not supported")
    return dict(modules)


def read_limit(folder: Folder, backbone: DecoderConfig) -> int | None:
    """The length at which sentence-transformers cuts a text, if that is below the backbone's."""
    with folder.settings("tokenizer_config.json", optional=True) as settings:
        tokenizers_limit = int(min(settings.number("model_max_length", backbone.context), backbone.context))
    with folder.settings(TRANSFORMER_SETTINGS, optional=True) as settings:
        settings.expect(NEUTRAL)
        limit = settings.size("max_seq_length", tokenizers_limit)
    return limit if limit < backbone.context else None


def read_prompts(folder: Folder) -> tuple[dict[str, str], str | None]:
    """The prompts by name, and the name of the default one."""
    with folder.settings(MODEL_SETTINGS, optional=True) as settings:
        prompts = settings.section("prompts")
        default = settings.get("default_prompt_name", str, "") or None
        return {name: prompts.get(name, str) for name in prompts.values}, default


def write_modules(root: Path, modules: Mapping[str, Mapping[str, object]]) -> None:
    """`modules` has each class's full name and its settings. The first is the transformer."""
    listed = []
    for index, (name, settings) in enumerate(modules.items()):
        path = f"{index}_{name.rpartition('.')[2]}" if index else ""
        listed.append({"idx": index, "name": str(index), "path": path, "type": name})
        if settings:
            (root / path).mkdir(exist_ok=True)
            write_json(root / path / ("config.json" if index else TRANSFORMER_SETTINGS), settings)
    write_json(root / MODULES, listed)
