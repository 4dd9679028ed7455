"""The text that a model is to learn as its reply: what follows the prompt that `chat` would give."""

from collections.abc import Mapping, Sequence
from typing import Any

from refzoo.loaders.tokenizers.messages import OTHER_TEMPLATE, REASONING_FIELDS, Message, content_text
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.ops.errors import require

OPEN = "<think>"
CLOSE = "</think>"


def exchange(tokenizer: Tokenizer, messages: Sequence[Message], options: Mapping[str, Any]) -> tuple[str, str]:
    """The prompt and the reply of the final message. They never hold half a block of reasoning, or two."""
    prompt = tokenizer.chat_prompt(messages[:-1], **options)
    whole = tokenizer.chat_prompt(messages, add_generation_prompt=False, **options)
    final = messages[-1]
    reasoning = _reasoning(final)
    opens_block = prompt.rstrip().endswith(OPEN)
    knows_blocks = opens_block or CLOSE in tokenizer.template_for(options.get("tools"))
    content = content_text(final.get("content"))
    if knows_blocks:
        _require_whole_block(content)
    if final.get("tool_calls"):
        is_shown = content.rpartition(CLOSE)[2].strip() in whole
        require(is_shown, f"the chat template has no place for a reply's text beside its tool calls; {OTHER_TEMPLATE}")

    def has_reasoning(text: str) -> bool:
        """The answer may have the same words."""
        return not reasoning or text.count(reasoning) > content.rpartition(CLOSE)[2].count(reasoning)

    if whole.startswith(prompt):
        reply = whole.removeprefix(prompt)
        is_one_block = not opens_block or (CLOSE in reply and OPEN not in reply.partition(CLOSE)[0])
        if is_one_block and has_reasoning(reply):
            return prompt, reply

    # The template renders a finished reply differently from how the model generates it: R1's drops the reasoning.
    before = prompt.rstrip().removesuffix(OPEN) if opens_block else prompt
    if whole.startswith(before):
        written = whole.removeprefix(before)
    else:
        cause = "the chat template does not show where a reply starts"
        require(final.get("content") is not None, f"a reply has no content, and {cause}")
        require(not final.get("tool_calls"), f"a reply has tool calls, and {cause}")
        written = content
    answer = written.rpartition(CLOSE)[2].lstrip()
    if opens_block:
        return prompt, f"{reasoning}\n{CLOSE}\n\n{answer}"
    if not reasoning:
        return prompt, written
    require(not prompt.rstrip().endswith(CLOSE), "a reply has reasoning, and its prompt has turned thinking off")
    if knows_blocks:
        return prompt, f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{answer}"
    require(has_reasoning(written), f"the chat template has no place for a reply's reasoning; {OTHER_TEMPLATE}")
    return prompt, written


def _require_whole_block(content: str) -> None:
    """The opening may be missing, since some prompts end in it."""
    require(CLOSE in content or OPEN not in content, f"a reply opens {OPEN} and never closes it")
    is_one = content.count(CLOSE) < 2 and OPEN not in content.lstrip().removeprefix(OPEN)
    require(is_one, f"a reply may have one {OPEN} block, at its start, and those marks nowhere else")


def _reasoning(message: Message) -> str:
    """From a field of its own, or from the start of the content."""
    block, closed, _ = content_text(message.get("content")).partition(CLOSE)
    inline = block.strip().removeprefix(OPEN).strip() if closed else ""
    apart = next((str(message[name]).strip() for name in REASONING_FIELDS if message.get(name)), "")
    require(not (inline and apart) or inline == apart, "a reply has reasoning both in its content and beside it")
    return apart or inline
