"""Messages, tools and documents as transformers hands them to a chat template, and the prompt that results."""

import dataclasses
import inspect
import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Protocol, runtime_checkable

from refzoo.loaders.containers.json_files import check_depth, parse_json
from refzoo.loaders.plain_numbers import plain_tree
from refzoo.ops.errors import RefzooError, blame, require

from .chat_template import TemplateFailure, render
from .tool_schemas import function_schema

CHAT_ROLES = ("system", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # Templates know one thing by these names.
MARK = "5f0c3e9a7d1b"  # This marks a text's place in the prompt. No template treats it specially.
OTHER_TEMPLATE = "leave that out, or set tokenizer.chat_template"
ONE_STRING = "give each content as one string"


class Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, "dataclasses.Field[Any]"]]


@runtime_checkable
class PydanticModel(Protocol):
    """Such as a message from OpenAI's client."""

    def model_dump(self) -> dict[str, Any]: ...


Message = Mapping[str, Any]
PlainChat = list[dict[str, Any]]
GivenMessage = Message | PydanticModel | Dataclass


def is_message(value: object) -> bool:
    return isinstance(value, Mapping | PydanticModel) or dataclasses.is_dataclass(value)


def plain_data(value: object) -> Any:
    """A copy as JSON holds it, which is how it reaches the template."""
    data = plain_tree(value)
    check_depth(data)
    return data


def plain_messages(messages: Sequence[GivenMessage]) -> PlainChat:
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
            are_parts = isinstance(content, list) and all(map(_is_text_part, content))
            require(are_parts, f"its content must be a string or a list of text parts, not {reprlib.repr(content)}")
        calls = message.get("tool_calls") or []
        are_named = isinstance(calls, list) and all(isinstance(_function(call).get("name"), str) for call in calls)
        require(are_named, 'tool_calls must be a list of {"function": {"name": …, "arguments": …}}')
    for name in REASONING_FIELDS:
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _function(call: object) -> dict[str, Any]:
    """A tool call's name and arguments stand under "function", or in the call itself."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}


def _functions(messages: PlainChat) -> list[dict[str, Any]]:
    return [_function(call) for message in messages for call in message.get("tool_calls") or []]


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type", "text") == "text" and isinstance(part.get("text"), str)


def _text_parts(content: object) -> list[dict[str, Any]]:
    return list(filter(_is_text_part, content)) if isinstance(content, list | tuple) else []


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
            plain[name] = plain_data(value)
    for name, kinds in (("tools", "JSON schemas or Python functions"), ("documents", "dicts")):
        items = plain[name] or []
        listed = isinstance(items, list | tuple) and all(isinstance(item, dict) for item in items)
        require(listed, f"{name} must be a list of {kinds}")
    return plain


def chat_text(template: str, messages: PlainChat, variables: dict[str, Any], continued: str | None) -> str:
    """The prompt for plain messages. With `continued`, it stops at the end of that field of the final message."""
    is_prompt = bool(continued) or variables["add_generation_prompt"] or messages[-1]["role"] != "assistant"
    messages = _form_that_shows(template, messages, variables, is_prompt)
    variables = variables | {"messages": messages}
    prompt = render(template, variables)
    for name in ("tools", "documents"):
        if variables[name]:
            with suppress(TemplateFailure):  # A template that fails without them does read them.
                without = render(template, variables | {name: None})
                require(prompt != without, f"the chat template has no place for {name}; {OTHER_TEMPLATE}")
    return _open_ended(template, messages, variables, continued) if continued else prompt


def _form_that_shows(template: str, messages: PlainChat, variables: dict[str, Any], is_prompt: bool) -> PlainChat:
    """The first way of writing the messages in which the template drops nothing that the model must see."""
    is_only_text = all(isinstance(each.get("content"), str) and not each.get("tool_calls") for each in messages)
    if is_only_text and all(message["role"] in ("user", "assistant") for message in messages):
        return messages
    faults: list[RefzooError] = []
    for form in _forms(messages):
        try:
            fault = _fault_of(template, form, messages, variables, is_prompt)
        except TemplateFailure as failure:
            faults.append(failure)
            continue
        if fault is None:
            return form
        faults.insert(0, RefzooError(f"the chat template {fault}"))  # This says more than a template's own error.
    raise faults[0]


def _forms(messages: PlainChat) -> Iterator[PlainChat]:
    """Templates differ in whether they want arguments as an object or as text, and in how they want no content."""
    decoded = plain_data(messages)
    encoded = plain_data(messages)
    for as_object, as_text in zip(_functions(decoded), _functions(encoded), strict=True):
        arguments = as_object.get("arguments")
        if isinstance(arguments, str):  # This is OpenAI's form.
            with blame(f"the arguments of {as_object['name']}"):
                as_object["arguments"] = parse_json(arguments or "{}")
                require(isinstance(as_object["arguments"], dict), "they must be a JSON object")
        elif arguments is not None:
            as_text["arguments"] = json.dumps(arguments, ensure_ascii=False)
    for chat in (decoded, encoded):
        yield chat
        yield [{**message, "content": message.get("content", "")} for message in chat]
        yield [_with_null_content(message) for message in chat]


def _with_null_content(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": None} if message.get("tool_calls") and not message.get("content") else message


def _fault_of(
    template: str, form: PlainChat, given: PlainChat, variables: dict[str, Any], is_prompt: bool
) -> str | None:
    """Renders a copy with a mark on each thing that must show. A search for the text itself could find it elsewhere."""
    marked = plain_data(form)
    needed: dict[str, str] = {}

    def mark(what: str) -> str:
        label = f"{MARK}{len(needed)}x"
        needed[label] = what
        return label

    for index, message in enumerate(marked):
        role = message["role"]
        content = message.get("content")
        parts = _text_parts(content)
        for part in parts[-1:] if role == "assistant" else parts:  # A reply's thinking may rightly be dropped.
            part["text"] += mark(f"text from the list of parts in message {index}; {ONE_STRING}")
        for function in _functions([message]):
            function["name"] += mark(f"a tool call in message {index}; {OTHER_TEMPLATE}")
        # Mistral's templates write the system prompt only into a turn that is still to be answered.
        may_drop = role in ("user", "assistant") or (role == "system" and not is_prompt)
        if isinstance(content, str) and content.strip() and not may_drop:
            message["content"] += mark(f"message {index}, with the role {role!r}; {OTHER_TEMPLATE}")

    prompt = render(template, variables | {"messages": marked})
    shown = set(re.findall(rf"{MARK}\d+x", prompt.lower()))
    for label, what in needed.items():
        if label not in shown:
            return f"drops {what}"
    if any(_text_parts(message.get("content")) and repr(message["content"]) in prompt for message in marked):
        return f"prints a list of parts with its brackets and keys; {ONE_STRING}"
    for function, original in zip(_functions(marked), _functions(given), strict=True):
        arguments = function.get("arguments")
        was_decoded = arguments and isinstance(arguments, dict) and isinstance(original["arguments"], str)
        if was_decoded and repr(arguments) in prompt:
            return "prints a tool call's arguments as Python does"
    return None


def _open_ended(template: str, messages: PlainChat, variables: dict[str, Any], field: str) -> str:
    """Cuts the prompt at a mark after the final text. A search for the text itself could find it in the template."""
    final = plain_data(messages[-1])
    parts = _text_parts(final.get(field))
    holder, key = (parts[-1], "text") if parts else (final, field)
    text: Any = holder.get(key)
    require(isinstance(text, str), f"the final message has no {field} to continue")
    for name in REASONING_FIELDS if key in REASONING_FIELDS else (key,):
        holder[name] = f"{text}{MARK} "  # The space shows whether the template trims the text.
    before, found, after = render(template, variables | {"messages": [*messages[:-1], final]}).rpartition(MARK)
    require(found and text.strip() in before, "the chat template changes the final message, so it cannot be continued")
    trims = not after.startswith(" ")
    return before.rstrip() if trims and text.strip() else before
