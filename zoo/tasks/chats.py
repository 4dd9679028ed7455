"""A chat from each shape of row that holds one: messages, ShareGPT, Alpaca, or a prompt and its completion."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from refzoo.data.fields import Fields
from refzoo.data.rows import some_of
from refzoo.loaders.plain_numbers import plain
from refzoo.loaders.tokenizers.messages import CHAT_ROLES, REASONING_FIELDS, Message
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.ops.errors import RefzooError, require

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
OWN_VARIABLES = ("messages", "add_generation_prompt", "continue_final_message")
TELLING_KEYS = ("function_call", "weight", "loss", "train")
KEYS_ADVICE = "a call goes in tool_calls, and a reply with the weight 0 is not scored"
LISTS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class Chat(NamedTuple):
    messages: list[Message]
    first_scored: int = 1  # No reply before the message of this index is scored.


def typed_text(row: Fields, name: str) -> str:
    """A typed table makes a number of the answer 4."""
    value = plain(row.get(name))
    if type(value) is int:
        return str(value)
    if not isinstance(value, str) or not value:
        raise RefzooError(f"{name} must be a string that is not empty, not {reprlib.repr(value)}")
    return value


def holds_messages(row: Fields, name: str) -> bool:
    """As a list or, in a table's cell, as its text."""
    value = row[name]
    return isinstance(value, list) or (isinstance(value, str) and bool(LISTS_MESSAGES.match(value)))


def listed_chat(row: Fields) -> Chat:
    return Chat(_with_system(row, _messages(row.json("messages"), "messages")))


def completed_chat(row: Fields, prompt_field: str) -> Chat:
    def side(name: str, role: str) -> list[Message]:
        return _messages(row.json(name), name) if holds_messages(row, name) else [_said(role, typed_text(row, name))]

    given = _with_system(row, side(prompt_field, "user"))
    return Chat(given + side("completion", "assistant"), len(given))


def sharegpt_chat(row: Fields) -> Chat:
    turns = []
    for turn in _objects(row.json("conversations"), "conversations"):
        message = dict(turn)
        if "from" in message:
            speaker = str(message.pop("from")).strip().lower()
            message["role"] = SHAREGPT_ROLES.get(speaker, speaker)
        if message.get("content") is None:
            message["content"] = message.pop("value", None)
        says_something = message["content"] is not None or message.get("tool_calls")
        require(says_something, f"a turn has no value; it has {some_of(turn)}")
        turns.append(message)
    return Chat(_with_system(row, _messages(turns, "conversations")))


def alpaca_chat(row: Fields) -> Chat:
    messages = []
    history = row.json("history") or []
    are_pairs = isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)
    require(are_pairs, "history must be a list of pairs: a question, and its reply")
    for question, reply in history:
        messages += [_said("user", question), _said("assistant", reply)]
    asked = typed_text(row, "instruction")
    for name in ("input", "context"):  # Dolly calls it context.
        if str(row.get(name, "")).strip():
            asked += f"\n\n{typed_text(row, name)}"
    answer = typed_text(row, "output" if "output" in row else "response")
    messages += [_said("user", asked), _said("assistant", answer)]
    return Chat(_with_system(row, messages))


def _said(role: str, content: object) -> Message:
    return {"role": role, "content": content}


def _with_system(row: Fields, messages: list[Message]) -> list[Message]:
    if not row.get("system"):
        return messages
    system = typed_text(row, "system")
    if messages and messages[0]["role"] == "system":
        require(messages[0].get("content") == system, "its system differs from its first message; keep one")
        return messages
    return [_said("system", system), *messages]


def _objects(given: object, name: str) -> list[Mapping[str, Any]]:
    if not isinstance(given, list) or not all(isinstance(item, Mapping) for item in given):
        raise RefzooError(f"{name} must be a list of objects")
    return given


def _messages(given: object, name: str) -> list[Message]:
    messages: list[Message] = []
    for message in _objects(given, name):
        role = str(message.get("role")).strip().lower()
        require(role in CHAT_ROLES, f"the role {role!r} is not one of {', '.join(CHAT_ROLES)}")
        messages.append({**message, "role": role})
    return messages


def template_options(row: Fields, chat: Chat, tokenizer: Tokenizer) -> dict[str, Any]:
    """The row's variables for the template. A message's key that it never mentions is unused."""
    further = row.json("chat_template_kwargs") or {}
    require(isinstance(further, Mapping), "chat_template_kwargs must be an object")
    options = {name: row.json(name) for name in ("tools", "documents") if row.get(name)}
    if "enable_thinking" in row:
        options["enable_thinking"] = row.yes_or_no("enable_thinking", True)
    if "enable_thinking" in further:
        further = {**further, "enable_thinking": Fields(further).yes_or_no("enable_thinking", True)}
    for name, value in further.items():
        require(name not in OWN_VARIABLES, f"chat_template_kwargs cannot set {name} in training")
        require(options.setdefault(name, value) == value, f"{name} differs from that in chat_template_kwargs")

    template = tokenizer.template_for(options.get("tools"))
    for message in chat.messages:
        for name, value in message.items():
            if not _is_used(name, value, template):
                require(
                    name not in TELLING_KEYS, f"a message's {name} of {value!r:.40} would not be used; {KEYS_ADVICE}"
                )
                row.leave(f"a message's {name}")
    return options


def _is_used(key: str, value: object, template: str) -> bool:
    """Whether a message's key has any effect."""
    if value is None or key in ("role", "content", *REASONING_FIELDS):
        return True
    if key == "weight":  # It only says whether the reply is scored.
        return value in (0, 1)
    return str(key) in template
