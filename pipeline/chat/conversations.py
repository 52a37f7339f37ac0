"""Bring conversations, in the shapes that people have them, to the one that chat templates read."""

import json
from dataclasses import dataclass
from typing import Any

from pipeline.corpus.records import type_name

Message = dict[str, Any]
ASSISTANT = "assistant"
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "assistant", "function_call"), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response", "tool"), "tool"),
    "system": "system",
}
_REASONING = ("reasoning_content", "thinking", "reasoning")


class BadConversationError(Exception):
    """The record is a reject, for this reason."""


@dataclass(frozen=True, slots=True)
class Conversation:
    """The messages before `first_trained` are a prompt, of which no answer is trained on."""

    messages: list[Message]
    tools: list[Any] | None = None
    first_trained: int = 0


def conversation(turns: Any, completion: Any, tools: Any, system: Any) -> Conversation:
    """`turns` is a list of messages or, beside a `completion`, a prompt. Each may be a string."""
    if completion is None:
        messages = _messages(_parsed(turns, "the conversation"))
        first_trained = 0
    else:
        prompt = [{"role": "user", "content": turns}] if isinstance(turns, str) else _messages(turns)
        answer = [{"role": ASSISTANT, "content": completion}] if isinstance(completion, str) else _messages(completion)
        messages = [*prompt, *answer]
        first_trained = len(prompt)
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
        first_trained += bool(first_trained)
    return Conversation(messages, _tools(_parsed(tools, "the list of tools")) if tools else None, first_trained)


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadConversationError(f"{what} is a string that is not JSON") from None


def _tools(tools: Any) -> list[Any] | None:
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadConversationError("the tools are not a list of objects")
    return [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools or ()] or None


def _messages(turns: Any) -> list[Message]:
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not turns:
        raise BadConversationError(
            f"the conversation is {'empty' if turns == [] else type_name(turns)}, not a list of messages"
        )
    return list(map(_message, turns))


def _message(turn: Any) -> Message:
    if type(turn) is not dict:
        raise BadConversationError(f"a message is {type_name(turn)}, not an object")
    if len(turn) == 2 and type(turn.get("content")) is str and turn.get("role") in ("user", ASSISTANT, "system"):
        return turn
    message = {key: value for key, value in turn.items() if value is not None}
    role = message.pop("role") if "role" in message else message.pop("from", None)
    if not isinstance(role, str):
        raise BadConversationError("a message has neither `role` nor `from`")
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    message = {"role": _ROLES.get(role.lower(), role), **message}
    if role == "function_call":
        message["tool_calls"] = _parsed(message.get("content"), "a function call")
        message["content"] = ""
    if "function_call" in message:
        message["tool_calls"] = message.pop("function_call")
    if isinstance(message.get("content"), list):
        _join_parts(message)
    if not isinstance(message.get("content", ""), str):
        raise BadConversationError(f"a message's content is {type_name(message['content'])}, not text")
    if "tool_calls" in message:
        calls = _parsed(message["tool_calls"], "a tool call")
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if (reasoning := next((message[key] for key in _REASONING if key in message), None)) is not None:
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _join_parts(message: Message) -> None:
    parts = message["content"]
    message["content"] = ""
    for part in parts:
        kind = "text"
        text = part
        if isinstance(part, dict):
            kind = part.get("type") or "text"
            text = next((part[key] for key in ("text", "value", "thinking") if part.get(key) is not None), None)
        if kind in ("text", "input_text", "output_text") and isinstance(text, str):
            message["content"] += text
        elif kind in ("reasoning", "thinking") and isinstance(text, str):
            message["reasoning_content"] = message.get("reasoning_content", "") + text
        elif kind == "tool_call":
            message["tool_calls"] = [*message.get("tool_calls", ()), _parsed(text, "a tool call")]
        else:
            raise BadConversationError(
                f"a message has a part of type {str(kind)[:40]!r}, and only text can be tokenized"
            )


def _call(call: Any) -> Message:
    call = {"function": call} if isinstance(call, dict) and "function" not in call else call
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadConversationError("a tool call names no function")
    arguments = _parsed(function.get("arguments") or {}, "a tool call's `arguments`")
    own = {key: value for key, value in call.items() if value is not None}
    return own | {"type": own.get("type", "function"), "function": function | {"arguments": arguments}}
