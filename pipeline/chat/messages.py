"""Bring a message, however it is spelled, to the one form that chat templates read."""

import json
from contextlib import suppress
from typing import Any

from pipeline.corpus.records import type_name

Message = dict[str, Any]
ASSISTANT = "assistant"
_ROLES = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "assistant", "function_call"), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response", "tool"), "tool"),
    "system": "system",
    "developer": "developer",
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_CONTENT = ("content", "value", "text")
_FLAGS = ("weight", "loss_weight", "loss_mask", "train", "training", "masked")
HAS_IMAGE = "it has an image, and only text can be tokenized"
_PARTLY_LEARNED = "only a part of a message is marked to be learned, and a mask covers whole answers"


class BadConversationError(Exception):
    """The record is a reject, for this reason."""


class Arguments(dict[str, Any]):
    """A call's arguments that came as a JSON string. Some templates want that string."""

    as_given: str


def is_learned(message: Message) -> bool:
    if message.keys().isdisjoint(_FLAGS):
        return True
    weights = {key: if_json(str(message[key]).lower()) for key in _FLAGS if key in message}
    for key, weight in weights.items():
        if not isinstance(weight, int | float) or not (weight <= 0 or weight == 1):
            raise BadConversationError(f'an answer has "{key}": {weight!r:.20}, and a mask holds only 0 or 1')
    return not weights.pop("masked", False) and all(weight == 1 for weight in weights.values())


def parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadConversationError(f"{what} is a string that is not JSON") from None


def if_json(value: Any) -> Any:
    """A table's cell holds a list as its JSON."""
    if value and isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def read_messages(turns: Any) -> list[Message]:
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not turns:
        raise BadConversationError(
            f"the conversation is {'empty' if turns == [] else type_name(turns)}, not a list of messages"
        )
    return list(map(read_message, turns))


def read_message(turn: Any) -> Message:
    """It has a `role`, and a string as `content`. If it has `tool_calls`, there is one at least."""
    if type(turn) is not dict and type(turn := if_json(turn)) is not dict:
        raise BadConversationError(f"a message is {type_name(turn)}, not an object")
    if len(turn) == 2 and type(turn.get("content")) is str and turn.get("role") in ("user", ASSISTANT, "system"):
        return turn
    message = {key: value for key, value in turn.items() if value is not None}
    role = message.pop("role") if "role" in message else message.pop("from", None)
    if not isinstance(role, str):
        raise BadConversationError("a message has neither `role` nor `from`")
    role = role.strip()
    if message.get("images") or message.get("image"):
        raise BadConversationError(HAS_IMAGE)
    if message.get("train_detail"):
        raise BadConversationError(_PARTLY_LEARNED)
    key = next(filter(message.get, _CONTENT), None) or next(filter(message.__contains__, _CONTENT), "content")
    content = message.pop(key, None)
    message = {"role": _ROLES.get(role.lower(), role), **message, "content": "" if content is None else content}
    if role.lower() == "function_call":
        message |= {"tool_calls": content, "content": ""}
    if "function_call" in message:
        message["tool_calls"] = message.get("tool_calls") or message["function_call"]
        del message["function_call"]
    if isinstance(content := message["content"], list) and (message["role"] != "tool" or all(map(_is_part, content))):
        _join_parts(message)
    elif not isinstance(content, str):
        message["content"] = json.dumps(content, ensure_ascii=False)
    if calls := parsed(message.pop("tool_calls", None) or None, "a tool call"):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    reasoning = next(filter(None, map(message.get, _REASONING)), None)
    if reasoning is not None and not isinstance(reasoning, str):
        raise BadConversationError(f"a message's reasoning is {type_name(reasoning)}, not text")
    if any(other != reasoning for other in filter(None, map(message.get, _REASONING))):
        raise BadConversationError(f"a message has two different reasonings, among: {', '.join(_REASONING)}")
    if key not in turn and not calls and reasoning is None:
        raise BadConversationError(f"a message has no `content`, only: {', '.join(map(str, turn)):.80}")
    return message | {"thinking": reasoning, "reasoning_content": reasoning} if reasoning else message


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in ("text", "input_text", "output_text", "image", "image_url")


def _join_parts(message: Message) -> None:
    parts = message["content"]
    message["content"] = ""
    for part in parts:
        kind = "text"
        text = part
        if isinstance(part, dict):
            flags = {key: value for key, value in part.items() if value is not None}
            if message["role"] == ASSISTANT and not is_learned(flags):
                raise BadConversationError(_PARTLY_LEARNED)
            kind = part.get("type") or "text"
            text = next((part[key] for key in ("text", "value", "thinking") if part.get(key) is not None), None)
        if kind in ("text", "input_text", "output_text") and isinstance(text, str):
            message["content"] += text
        elif kind in ("reasoning", "thinking") and isinstance(text, str):
            message["reasoning_content"] = message.get("reasoning_content", "") + text
        elif kind == "tool_call":
            message["tool_calls"] = [*message.get("tool_calls", ()), parsed(text, "a tool call")]
        else:
            raise BadConversationError(
                f"a message has a part of type {str(kind)[:40]!r}, and only text can be tokenized"
            )


def _call(call: Any) -> Message:
    call = if_json(call)
    if isinstance(call, dict) and "function" not in call:
        call = {"function": call} | ({"id": call["id"]} if "id" in call else {})
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadConversationError("a tool call names no function")
    key = next((key for key in ("arguments", "parameters", "args", "input") if function.get(key)), "arguments")
    arguments = parsed(function.get(key) or {}, "a tool call's `arguments`")
    if isinstance(function.get(key), str) and isinstance(arguments, dict):
        arguments = Arguments(arguments)
        arguments.as_given = function[key]
    function = {name: value for name, value in function.items() if name != key or key == "arguments"}
    own = {key: value for key, value in call.items() if value is not None}
    return own | {"type": own.get("type", "function"), "function": function | {"arguments": arguments}}
