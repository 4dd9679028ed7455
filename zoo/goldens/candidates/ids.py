"""The token ids that a port says it ran and generated."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from refzoo.goldens.record.inputs import MASK_KEY, PROMPT_KEYS, TOKEN_KEYS
from refzoo.goldens.record.stored_golden import Golden
from refzoo.ops.errors import require


def port_ids(tensors: Mapping[str, Tensor], names: Sequence[str], prefix: str = "") -> dict[str, list[int]]:
    """The ids that the port gives for a pass, under each of those `names` that it has."""
    found = {}
    for key in (prefix + name for name in names):
        # A port that starts from a copy of the golden has the golden's own, in whatever dtype it converted all to.
        if key not in tensors or (key.startswith(f"{prefix}input.") and tensors[key].is_floating_point()):
            continue
        values = tensors[key].flatten()
        are_ids = not values.is_complex() and (values.double() % 1 == 0).all()
        require(are_ids, f"the candidate's {key} must be whole numbers")
        found[key] = [int(value) for value in values.tolist()]
    return found


def prompts_of(tensors: Mapping[str, Tensor], golden: Golden) -> dict[str, list[int]]:
    """By key, the prompts that the port says it ran, without their padding and the steps that follow them."""
    decoding = golden.about.inputs.decoding
    prompts = {}
    for prefix, one in golden.about.inputs.passes().items():
        mask = tensors.get(prefix + MASK_KEY)
        for key, ids in port_ids(tensors, PROMPT_KEYS, prefix).items():
            if mask is not None and mask.numel() == len(ids):
                ids = [token for token, is_real in zip(ids, mask.flatten().tolist(), strict=True) if is_real]
            ours = list(one.ids)
            with_steps = ours + decoding.token_ids[: len(ids) - len(ours)] if decoding and not prefix else ours
            prompts[key] = ours if ids == with_steps else ids
    return prompts


def generated_ids(tensors: Mapping[str, Tensor], golden: Golden) -> dict[str, list[int]]:
    """By key, the tokens that the port went on with. They may follow a copy of the prompt."""
    prompt = list(golden.about.inputs.passes()[""].ids)
    decoding = golden.about.inputs.decoding
    if decoding is None:
        return {}
    found = port_ids(tensors, TOKEN_KEYS)
    has_prompt = {key: ids[: len(prompt)] == prompt and ids != decoding.token_ids for key, ids in found.items()}
    return {key: ids[len(prompt) :] if has_prompt[key] else ids for key, ids in found.items()}
