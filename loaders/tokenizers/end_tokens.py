"""The tokens at which llama.cpp ends a generation. It knows them by a GGUF's keys, and by their text."""

from collections.abc import Container, Mapping

END_TEXTS = (
    "<|endoftext|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "</s>",
    "<|end|>",
    "<|eot|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<eos>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
)
# Each of these roles ends a generation. Where a file gives it no id, a token with one of these texts has the role.
FILL_IN_TEXTS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
END_ROLES = ("eos", "eot", "eom", *FILL_IN_TEXTS)
# These roles end nothing, and are found in the same way.
INFILL_TEXTS = {
    "fim_pre": (
        "<|fim_prefix|>",
        "<fim-prefix>",
        "<fim_prefix>",
        "<｜fim▁begin｜>",
        "<PRE>",
        "▁<PRE>",
        "<|code_prefix|>",
        "<|prefix|>",
    ),
    "fim_suf": (
        "<|fim_suffix|>",
        "<fim-suffix>",
        "<fim_suffix>",
        "<｜fim▁hole｜>",
        "<SUF>",
        "▁<SUF>",
        "<|code_suffix|>",
        "<|suffix|>",
    ),
    "fim_mid": (
        "<|fim_middle|>",
        "<fim-middle>",
        "<fim_middle>",
        "<｜fim▁end｜>",
        "<MID>",
        "▁<MID>",
        "<|code_middle|>",
        "<|middle|>",
    ),
}


def llama_cpp_ends(vocabulary: Container[str], roles: Mapping[str, str]) -> list[str]:
    """Their texts, the file's own end token first. `roles` has the text of each `<role>_token_id` in the file."""
    texts = [roles[role] for role in END_ROLES if role in roles]
    texts += END_TEXTS
    for role, usual in FILL_IN_TEXTS.items():
        if role not in roles:
            texts += usual
    ends = [text for text in dict.fromkeys(texts) if text in vocabulary]

    exceptions = []
    calls_tools = "<|call|>" in ends or "<|calls|>" in ends
    if calls_tools and ("<|return|>" in ends or "<|flush|>" in ends):
        exceptions.append("<|end|>")  # There it closes one of a reply's several messages.
    if "<|tool_response>" in ends or "<|plamo:eos|>" in ends or '<rfl:parameter name="' in vocabulary:
        exceptions.append("</s>")  # There it is an HTML tag.
    return [text for text in ends if text not in exceptions]


def llama_cpp_controls(vocabulary: Container[str], roles: Container[str]) -> list[str]:
    """The texts that llama.cpp matches whole, whatever their type. `roles` are those that the file gives an id."""
    texts = [text for text in llama_cpp_ends(vocabulary, {}) if text in END_TEXTS]
    for role, usual in (FILL_IN_TEXTS | INFILL_TEXTS).items():
        if role not in roles:
            texts += [text for text in usual if text in vocabulary]
    return texts
