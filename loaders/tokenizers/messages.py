"""Messages, tools and documents as transformers hands them to a chat template, and the prompt that results."""

import dataclasses
import inspect
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from refzoo.ops.errors import RefzooError, blame, require

from .chat_template import TemplateFailure, render
from .template_values import PydanticModel, plain_data
from .tool_schemas import function_schema

CHAT_ROLES = ("system", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # Templates know one thing by these names.
MARK = "5f0c3e9a7d1b"  # It shows where a text lands in the prompt. No template treats it specially.


class Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, "dataclasses.Field[Any]"]]


Message = Mapping[str, Any]
GivenMessage = Message | PydanticModel | Dataclass


def is_message(value: object) -> bool:
    return isinstance(value, Mapping | PydanticModel) or dataclasses.is_dataclass(value)


def plain_messages(messages: Sequence[GivenMessage]) -> list[dict[str, Any]]:
    require(isinstance(messages, list | tuple) and messages, "a chat needs a list with at least one message")
    return [_plain_message(message, f"message {index}") for index, message in enumerate(messages)]


def _plain_message(given: object, place: str) -> dict[str, Any]:
    with blame(place):
        fields = plain_data(given)
        has_role = isinstance(fields, dict) and isinstance(fields.get("role"), str)
        if not has_role or fields.keys().isdisjoint(("content", "tool_calls", *REASONING_FIELDS)):
            raise RefzooError(f"a message needs a role and a content, not {reprlib.repr(given)}")
        message = {key: value for key, value in fields.items() if value is not None}
        content = message.get("content", "")
        if message["role"] != "tool" and not isinstance(content, str):  # A tool's result can be any JSON.
            _check_parts(content)
    for name in REASONING_FIELDS:
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _check_parts(content: object) -> None:
    if not isinstance(content, list | tuple):
        raise RefzooError(f"its content must be a string or a list of text parts, not {reprlib.repr(content)}")
    for part in content:
        if not _is_text_part(part):
            raise RefzooError(f'a part must be {{"type": "text", "text": …}}, not {reprlib.repr(part)}')


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type", "text") == "text" and isinstance(part.get("text"), str)


def _text_parts(content: object) -> list[dict[str, Any]]:
    if not isinstance(content, list | tuple):
        return []
    return [part for part in content if _is_text_part(part)]


def content_text(content: object) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in _text_parts(content))


def plain_options(options: Mapping[str, object]) -> dict[str, Any]:
    """The template's other variables, with each Python function among the tools as its JSON schema."""
    given = {"tools": None, "documents": None, **options}
    if isinstance(given["tools"], list | tuple):
        given["tools"] = [function_schema(tool) if inspect.isroutine(tool) else tool for tool in given["tools"]]
    plain = {}
    for name, value in given.items():
        with blame(name):
            plain[name] = plain_data(value, open_records=name in ("tools", "documents"))
    for name, kinds in (("tools", "JSON schemas or Python functions"), ("documents", "dicts")):
        items = plain[name] or []
        listed = isinstance(items, list | tuple) and all(isinstance(item, dict) for item in items)
        require(listed, f"{name} must be a list of {kinds}")
    for tool in plain["tools"] or []:
        function = tool.get("function")
        require(not callable(function), f"tools: a tool's function must be a JSON schema, not {reprlib.repr(function)}")
    return plain


def chat_text(template: str, messages: list[dict[str, Any]], variables: dict[str, Any], continued: str | None) -> str:
    """The prompt for plain messages. With `continued`, it stops at the end of that field of the final message."""
    for name in ("tools", "documents"):
        if variables.get(name) and name not in template:
            warnings.warn(f"the chat template has no place for {name}, so the model does not see them", stacklevel=3)
    _check_that_parts_show(template, messages, variables)
    if continued:
        prompt = _open_ended(template, messages, variables, continued)
    else:
        prompt = _render(template, messages, variables)
    for message in messages:
        if message["role"] not in CHAT_ROLES and isinstance(message.get("content"), str):
            cause = f"the chat template drops a message with the role {message['role']!r}"
            require(message["content"].strip() in prompt, f"{cause}; use {', '.join(CHAT_ROLES)}")
    return prompt


def _render(template: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    try:
        return render(template, variables | {"messages": messages})
    except TemplateFailure:
        if all("content" in message for message in messages):
            raise
    # Many templates add the content to a string even beside a tool call, and so need an empty one.
    filled = [message | {"content": message.get("content", "")} for message in messages]
    return render(template, variables | {"messages": filled})


def _check_that_parts_show(template: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> None:
    """A template that was written for strings may fail on a list of parts, print it as Python does, or skip it."""
    if not any(_text_parts(message.get("content")) for message in messages):
        return
    marked = plain_data(messages)
    needed = []
    for index, message in enumerate(marked):
        parts = _text_parts(message.get("content"))
        for number, part in enumerate(parts):
            label = f"{index}x{number}"
            part["text"] += f"{MARK}{label}{MARK}"
            if message["role"] != "assistant" or part is parts[-1]:  # A reply's thinking may rightly be dropped.
                needed.append((index, label))

    advice = "give each content as one string"
    try:
        prompt = _render(template, marked, variables)
    except TemplateFailure as failure:
        raise RefzooError(f"{failure}. If it takes no list of parts, {advice}") from None
    shown = set(prompt.split(MARK))
    for index, label in needed:
        require(label in shown, f"the chat template drops text from the list of parts in message {index}; {advice}")
    first_listed, _ = needed[0]
    if repr(marked[first_listed]["content"]) in prompt:
        warnings.warn(f"the chat template prints a list of parts with its brackets and keys; {advice}", stacklevel=4)


def _open_ended(template: str, messages: list[dict[str, Any]], variables: dict[str, Any], field: str) -> str:
    """Cuts the prompt at a mark behind the final text. A search for the text itself could find the template's own."""
    final = plain_data(messages[-1])
    parts = _text_parts(final.get(field))
    text = parts[-1]["text"] if parts else final.get(field)
    require(isinstance(text, str), f"the final message has no {field} to continue")
    marked = f"{text}{MARK} "  # The space shows whether the template trims the text.
    if parts:
        parts[-1]["text"] = marked
    else:
        names = REASONING_FIELDS if field in REASONING_FIELDS else (field,)
        final |= {name: marked for name in names if final.get(name) == text}

    before, found, after = _render(template, [*messages[:-1], final], variables).rpartition(MARK)
    require(found and text.strip() in before, "the chat template changes the final message, so it cannot be continued")
    trims = not after.startswith(" ")
    return before.rstrip() if trims and text.strip() else before
