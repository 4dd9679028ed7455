"""Brings a port's tensors under the golden's names, and suggests names for those that stay outside."""

import difflib
import os
import re
from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from refzoo.goldens.record.keys import split_key
from refzoo.goldens.record.stored_golden import Golden
from refzoo.loaders.containers.json_files import read_json
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.errors import RefzooError, blame, require

Names = Mapping[str, str] | Source
WILDCARD = re.compile(r"\{\}|\*+")
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
BLOCK = re.compile(r"model\.layers\.(\d+)")
LOGITS_NAMES = ("logits", "logprobs", "log_probs", "output", "result_output", "scores")
MOST_SUGGESTIONS = 12
HIDDEN_STATES = "hidden_states"


def read_names(given: Names | None) -> dict[str, str]:
    """From a port's name to the golden's. `given` is such a dict, or a JSON file that holds one."""
    if given is None:
        return {}
    where = user_path(given) if isinstance(given, str | os.PathLike) else "names"
    names = given if isinstance(where, str) else read_json(where)
    with blame(where):
        if not isinstance(names, Mapping) or not all(type(name) is str for pair in names.items() for name in pair):
            raise RefzooError("""it must map the port's names to the golden's, as {"blk.{}.out": "model.layers.{}"}""")
        for theirs, ours in names.items():
            is_named = re.search(r"\{\w+\}", theirs + ours)
            require(not is_named, f"{theirs!r}: wildcards are filled in order, so write each as {{}} or *")
            same_count = len(WILDCARD.findall(theirs)) == len(WILDCARD.findall(ours))
            require(same_count, f"{theirs!r} and {ours!r} must have equally many wildcards")
    return dict(names)


def renamed(tensors: Mapping[str, Tensor], names: Mapping[str, str], notes: list[str]) -> dict[str, Tensor]:
    """An entry that ends in a dot renames the start of a key. Each also applies to the path within a step's key."""
    unused = dict(names)

    def translated(text: str) -> str:
        for theirs, ours in sorted(names.items(), key=lambda entry: entry[0].endswith(".")):
            rest = "*" if theirs.endswith(".") else ""
            if found := re.fullmatch(_as_regex(theirs + rest), text):
                unused.pop(theirs, None)
                return _filled(ours + rest, found.groups())
        return text

    def new_name(key: str) -> str:
        prefix, path = split_key(translated(key))
        return prefix + translated(path) if prefix else path

    result: dict[str, Tensor] = {}
    for key, values in tensors.items():
        new = new_name(key)
        require(new not in result, f"names gives two of the port's tensors the name {new!r}")
        result[new] = values
    if unused:
        notes.append(f"these entries of names match none of the port's tensors: {', '.join(unused)}")
    return result


def _as_regex(pattern: str) -> str:
    """`{}` stands for a number, and `*` for any text."""
    pieces = WILDCARD.split(pattern)
    groups = ["(.+)" if wildcard.startswith("*") else r"0*(\d+)" for wildcard in WILDCARD.findall(pattern)]
    return "".join(re.escape(piece) + group for piece, group in zip(pieces, [*groups, ""], strict=True))


def _filled(template: str, values: Sequence[str]) -> str:
    remaining = iter(values)
    return WILDCARD.sub(lambda _: next(remaining), template)


def from_hidden_states(tensors: Mapping[str, Tensor], golden: Golden, layers: int | None) -> dict[str, Tensor]:
    """transformers lists the embedding and each block's output, but has the final norm's in place of the last.

    `layers` is the model's number of blocks, where it is known.
    """
    result = dict(tensors)
    for key, stack in tensors.items():
        if split_key(key)[1] == HIDDEN_STATES and stack.ndim > 2 and len(stack) > 1:
            result |= {f"{key}.{index}": values for index, values in enumerate(result.pop(key))}
    listed = {key: found for key in result if (found := re.fullmatch(rf"(.*){HIDDEN_STATES}\.(\d{{1,9}})", key))}
    if not listed:
        return result
    known = [int(found[1]) + 1 for key in golden.about.order if (found := BLOCK.fullmatch(key))]
    last = layers or max(*known, *(int(found[2]) for found in listed.values()), 0)
    names = {key: key.replace("logits", "lm_head") for key in result if split_key(key)[1] == "logits"}
    for key, found in listed.items():
        index = int(found[2])
        if index == 0:
            names[key] = f"{found[1]}model.embed_tokens"
        elif index == last:
            names[key] = f"{found[1]}model.norm"
        elif index < last:
            names[key] = f"{found[1]}model.layers.{index - 1}"
    for key, name in names.items():
        if name not in result:
            result[name] = result.pop(key)
    return result


def unfused(tensors: Mapping[str, Tensor], golden: Golden) -> dict[str, Tensor]:
    """Splits each fused projection into its parts, which lie one after another in each row."""
    result = {}
    for key, values in tensors.items():
        parent, _, name = key.rpartition(".")
        parts = [f"{parent}.{part}" for part in FUSED.get(name, ())]
        if not parts or any(part not in golden.about.order or part in tensors for part in parts):
            result[key] = values
            continue
        widths = [golden.stored[part].shape[-1] for part in parts]
        if values.numel() % sum(widths):
            result |= dict.fromkeys(parts, values)  # Its shape fails it.
        else:
            result |= dict(zip(parts, values.reshape(-1, sum(widths)).split(widths, 1), strict=True))
    return result


def near_names(ignored: Sequence[str], unused: Collection[str], logits_path: str) -> dict[str, str]:
    """For some of the port's `ignored` names, the one of the golden's `unused` keys that it may have meant."""
    suggestions = {}
    for name in sorted(ignored, key=len)[:MOST_SUGGESTIONS]:
        prefix, path = split_key(re.sub(r"^(?:step|decode)[._/-]?(\d{1,9})[._/-]", r"step.\1.", name.lower()))
        path = logits_path if path in LOGITS_NAMES else re.sub(r"^(?:blk|layers?|h)[._]?(?=\d)", "model.layers.", path)
        in_its_pass = {split_key(key)[1] for key in unused if split_key(key)[0] == prefix}
        numbers = re.findall(r"\d+", path)
        alike = [other for other in sorted(in_its_pass) if re.findall(r"\d+", other) == numbers]
        if close := difflib.get_close_matches(path, alike, n=1, cutoff=0.7):
            suggestions[name] = prefix + close[0]
    return suggestions
