"""Bring a message, however a dataset spells it, to the one form that chat templates read.

That form is OpenAI's. For example, ShareGPT's `{"from": "gpt", "value": "Hi"}` becomes
`{"role": "assistant", "content": "Hi"}`. After `read_message`:

- `role` has its standard name, if we know the spelling. An unknown role is left for the template to judge.
- `content` is a string. A list of parts has been joined.
- `tool_calls` is absent or not empty, and each call has a `function` with a `name` and parsed `arguments`.
- Reasoning from a field or a part is under `reasoning_content`. `reasoning.py` moves reasoning in the text there too.
- Keys whose value is null are gone, as in `transformers`. All other keys stay, since a template may read them.

What cannot be expressed in this form, such as an image, rejects the record rather than being dropped silently.
"""

import json
from contextlib import suppress
from typing import Any

from pipeline.read.values import type_name

Message = dict[str, Any]
ASSISTANT = "assistant"
# The key of a message's reasoning, and all the keys under which datasets give it and templates read it.
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")
# The tags around a reasoning that is written in the text.
THINK_START = "<think>"
THINK_END = "</think>"
# This key is set in a message that is no answer and yet had parts of reasoning, as a system prompt may that shows the
# model how to reason. Those parts stay at their places in the content, between the tags.
HAS_REASONING_PARTS = "has_reasoning_parts"
# The reason for rejecting a record with an image.
HAS_IMAGE = "it has an image, and only text can be tokenized"

# The standard name of each role that datasets use, in lower case.
_STANDARD_ROLES = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "assistant", "function_call"), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response", "tool"), "tool"),
    "system": "system",
    "developer": "developer",
}
# The keys under which datasets give a message's content, a part's text and a call's arguments, best first.
_CONTENT_KEYS = ("content", "value", "text")
_PART_TEXT_KEYS = ("text", "value", "thinking", "reasoning")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
# The keys by which datasets say whether to train on an answer. `masked` is the only one for which true means no.
_TRAINING_FLAGS = (
    "weight",
    "loss",
    "loss_weight",
    "loss_scale",
    "loss_mask",
    "train",
    "training",
    "trainable",
    "masked",
)
# The values of a part's `type`.
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url")
_REASONING_PARTS = ("reasoning", "thinking")
_PARTLY_TRAINED = "only a part of a message is marked to be learned, and the loss mask covers whole answers"


class BadConversationError(Exception):
    """This record cannot be trained on. The message is its reason in rejects.jsonl, where "it" means the record."""


class ParsedArguments(dict[str, Any]):
    """A tool call's arguments that were parsed from a JSON string. Some templates want that string back."""

    original: str


def read_messages(turns: Any) -> list[Message]:
    """Return a list of messages, or a single message, in the standard form."""
    if isinstance(turns, dict):
        turns = [turns]
    if not isinstance(turns, list) or not turns:
        found = "empty" if turns == [] else type_name(turns)
        raise BadConversationError(f"the conversation is {found}, not a list of messages")
    return list(map(read_message, turns))


def read_message(turn: Any) -> Message:
    """Return one message in the standard form. `turn` is an object or its JSON, and is not changed."""
    if type(turn) is not dict:
        turn = decode_if_json(turn)
        if type(turn) is not dict:
            raise BadConversationError(f"a message is {type_name(turn)}, not an object")
    # Most messages are standard already.
    if len(turn) == 2 and type(turn.get("content")) is str and turn.get("role") in ("user", ASSISTANT, "system"):
        return turn

    fields = _without_nulls(turn)
    role = _pop_role(fields)
    if fields.get("images") or fields.get("image"):
        raise BadConversationError(HAS_IMAGE)
    if fields.get("train_detail"):  # axolotl's key for training on ranges of characters
        raise BadConversationError(_PARTLY_TRAINED)
    content = fields.pop(_content_key(fields), "")
    message = {"role": _STANDARD_ROLES.get(role.lower(), role), **fields, "content": content}

    _require_text_as_reasoning(message)
    _move_function_call(message, role)
    _make_tool_calls_a_list(message)
    _make_content_a_string(message)
    _standardize_tool_calls(message)
    _standardize_reasoning(message)
    if not content:
        _check_absent_content(turn, message)
    return message


def is_plain(message: Message) -> bool:
    """Return whether a message in the standard form has only its role and its content, as most have."""
    return len(message) == 2


def is_trained_on(message: Message) -> bool:
    """Return whether an answer's flags, such as `"weight": 0` or `"train": "False"`, let it be trained on."""
    if message.keys().isdisjoint(_TRAINING_FLAGS):
        return True
    weights = {}
    for flag in _TRAINING_FLAGS:
        if flag not in message:
            continue
        # This reads `False`, "False" and "0" alike. A negative weight counts as 0.
        weight = decode_if_json(str(message[flag]).lower())
        if not isinstance(weight, int | float) or not (weight <= 0 or weight == 1):
            raise BadConversationError(f'an answer has "{flag}": {weight!r:.20}, and a mask holds only 0 or 1')
        weights[flag] = weight
    is_masked = weights.pop("masked", False)
    return not is_masked and all(weight == 1 for weight in weights.values())


def decode_json(value: Any, description: str) -> Any:
    """Parse a string as JSON, or reject the record and name the value by `description`. Other values stay."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise BadConversationError(f"{description} is a string that is not JSON") from None


def decode_if_json(value: Any) -> Any:
    """Parse a string if it is JSON, as a list in a CSV cell is. Other values stay."""
    if value and isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _pop_role(fields: Message) -> str:
    role = fields.pop("role") if "role" in fields else fields.pop("from", None)
    if not isinstance(role, str):
        raise BadConversationError("a message has neither `role` nor `from`")
    return role.strip()


def _content_key(fields: Message) -> str:
    """Return the key that holds the content: the first with a value, or else the first that is there at all."""
    for key in _CONTENT_KEYS:
        if fields.get(key):
            return key
    for key in _CONTENT_KEYS:
        if key in fields:
            return key
    return "content"


def _check_absent_content(turn: dict[str, Any], message: Message) -> None:
    """Reject a question whose content is null, and a message whose text is under a key that we do not know.

    `turn` is the message as the record has it. The standard form has "" for both cases, and cannot tell them apart.
    """
    given = [turn[key] for key in _CONTENT_KEYS if key in turn]
    if message["role"] == "user" and None in given:
        raise BadConversationError("a question's content is null")
    if not given and "tool_calls" not in message and REASONING not in message:
        keys = ", ".join(map(str, turn))
        raise BadConversationError(f"a message has no `content`; its keys are: {keys:.80}")


def _require_text_as_reasoning(message: Message) -> None:
    """Reject a reasoning that is not a string. One that says there is none, such as `false` or `[]`, is dropped."""
    for key in REASONING_KEYS:
        reasoning = message.get(key, "")
        if isinstance(reasoning, str):
            continue
        if reasoning:
            raise BadConversationError(f"a message's reasoning is {type_name(reasoning)}, not text")
        del message[key]


def _move_function_call(message: Message, given_role: str) -> None:
    """Move a call to `tool_calls` from ShareGPT's role `function_call`, or from OpenAI's older key of that name."""
    if given_role.lower() == "function_call":
        message["tool_calls"] = message["content"]
        message["content"] = ""
    if "function_call" in message:
        function_call = message.pop("function_call")
        message["tool_calls"] = message.get("tool_calls") or function_call


def _make_tool_calls_a_list(message: Message) -> None:
    """Parse calls that are given as JSON, and wrap a single call. Parts of the content may then add to the list."""
    if "tool_calls" in message:
        calls = decode_json(message["tool_calls"] or [], "a tool call") or []
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]


def _make_content_a_string(message: Message) -> None:
    """Join a list of parts. Any other value, such as a tool's result that is a list of hits, is written as JSON."""
    content = message["content"]
    if isinstance(content, str):
        return
    if isinstance(content, list) and (message["role"] != "tool" or all(map(_is_part, content))):
        _join_parts(message)
    else:
        message["content"] = json.dumps(content, ensure_ascii=False)


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in _TEXT_PARTS + _IMAGE_PARTS


def _join_parts(message: Message) -> None:
    """Distribute a content that is a list of parts over the message's content, reasoning and tool calls."""
    parts = message["content"]
    message["content"] = ""
    reasoning = ""
    for part in parts:
        part_type = "text"
        text = part
        if isinstance(part, dict):
            fields = _without_nulls(part)
            if message["role"] == ASSISTANT and not is_trained_on(fields):
                raise BadConversationError(_PARTLY_TRAINED)
            part_type = fields.get("type") or "text"
            text = _text_of_part(fields)

        if part_type in _TEXT_PARTS and isinstance(text, str):
            message["content"] += text
        elif part_type in _REASONING_PARTS and isinstance(text, str) and message["role"] == ASSISTANT:
            reasoning += text
        elif part_type in _REASONING_PARTS and isinstance(text, str):
            message["content"] += THINK_START + text + THINK_END
            message[HAS_REASONING_PARTS] = True
        elif part_type == "tool_call":
            message["tool_calls"] = [*message.get("tool_calls", ()), decode_json(text, "a tool call")]
        else:
            raise BadConversationError(
                f"a message has a part of type {str(part_type)[:40]!r}, and only text can be tokenized"
            )
    if reasoning:
        if message.get(REASONING, "").strip() not in ("", reasoning.strip()):
            raise BadConversationError("a message has two different reasonings, one in a part and one in a field")
        message[REASONING] = reasoning


def _text_of_part(part: dict[str, Any]) -> Any:
    """Return what a part holds. Mistral's API gives the text of a reasoning as a list of text parts of its own."""
    value = next((part[key] for key in _PART_TEXT_KEYS if key in part), None)
    if part.get("type") in _REASONING_PARTS and isinstance(value, list):
        texts: list[Any] = [inner.get("text") if isinstance(inner, dict) else inner for inner in value]
        if all(isinstance(text, str) for text in texts):
            return "".join(texts)
    return value


def _standardize_tool_calls(message: Message) -> None:
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(_read_tool_call, calls))


def _read_tool_call(call: Any) -> Message:
    """Return a call as `{"type": "function", "function": {"name": ..., "arguments": ...}}`, with its other keys."""
    call = decode_if_json(call)
    if isinstance(call, dict) and "function" not in call:  # a bare `{"name": ..., "arguments": ...}`
        call = {"function": {key: value for key, value in call.items() if key != "id"}, "id": call.get("id")}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadConversationError("a tool call has no `name` of a function")

    key = next((key for key in _ARGUMENT_KEYS if function.get(key)), "arguments")
    given = function.get(key)
    arguments = decode_json(given or {}, "a tool call's `arguments`")
    if isinstance(given, str) and isinstance(arguments, dict):
        arguments = ParsedArguments(arguments)
        arguments.original = given
    function = function | {"arguments": arguments}
    if key != "arguments":
        del function[key]

    standard = _without_nulls(call)
    standard.setdefault("type", "function")
    standard["function"] = function
    return standard


def _standardize_reasoning(message: Message) -> None:
    given = [message.pop(key) for key in REASONING_KEYS if key in message]
    reasonings = [text for text in given if text.strip()]
    if not reasonings:
        return
    reasoning = reasonings[0]
    if any(other.strip() != reasoning.strip() for other in reasonings):
        raise BadConversationError(f"a message has two different reasonings, among: {', '.join(REASONING_KEYS)}")
    message[REASONING] = reasoning
