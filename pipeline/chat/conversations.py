"""Bring conversations, in the shapes that people have them, to the one that chat templates read."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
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
_HAS_IMAGE = "it has an image, and only text can be tokenized"
_PARTLY_LEARNED = "only a part of a message is marked to be learned, and a mask covers whole answers"
_OUR_VARIABLES = {"messages", "add_generation_prompt"}


class BadConversationError(Exception):
    """The record is a reject, for this reason."""


class Arguments(dict[str, Any]):
    """A call's arguments that came as a JSON string. Some templates want that string."""

    as_given: str


@dataclass(frozen=True, slots=True)
class Record:
    """The fields of a record. `turns` is a list of messages or, beside a `completion`, a prompt."""

    turns: Any
    completion: Any = None
    tools: Any = None
    system: Any = None
    history: Any = None
    label: Any = None
    chat_template_kwargs: Any = None
    documents: Any = None
    images: Any = None
    image: Any = None


@dataclass(frozen=True, slots=True)
class Conversation:
    """`trained` has the places of the answers to learn from, and `variables` the record's own for the template.

    A completion starts at `prompt_end`. `unplaced` says what the record has that no template can be given, by its kind.
    """

    messages: list[Message]
    tools: list[Any] | None = None
    trained: tuple[int, ...] = ()
    variables: dict[str, Any] = field(default_factory=dict)
    prompt_end: int = 0
    unplaced: dict[str, str] = field(default_factory=dict)


def conversation(record: Record) -> Conversation:
    if _if_json(record.images) or _if_json(record.image):
        raise BadConversationError(_HAS_IMAGE)
    prompt: list[Message] = []
    unplaced = {}
    if record.completion is None:
        before = []
        messages = _messages(_parsed(record.turns, "the conversation"))
        if _if_json(record.history):
            unplaced["messages"] = 'a "history" beside its messages'
    else:
        before = _history(_if_json(record.history))
        prompt, messages = _apart(_as_messages(record.turns, "user"), _as_messages(record.completion, ASSISTANT))
    if record.system:
        system = _message({"role": "system", "content": record.system})
        own = [turn for turn in [*before[:1], *(prompt or messages)[:1]] if turn["role"] == "system"]
        if not own:
            before = [system, *before]
        elif system["content"].strip() not in own[0]["content"]:
            unplaced["messages"] = 'a "system" beside another system message'
    in_prompt = range(len(before), len(before) + len(prompt))
    messages = [*before, *prompt, *messages]
    trained = tuple(
        place
        for place, message in enumerate(messages)
        if message["role"] == ASSISTANT and place not in in_prompt and _is_learned(message)
    )
    variables = _variables(record)
    if documents := _if_json(record.documents):
        if isinstance(documents, list | dict):
            variables["documents"] = documents if isinstance(documents, list) else [documents]
        else:
            unplaced["documents"] = '"documents" that are no list'
    tools = _tools(variables.pop("tools", None) or record.tools)
    return Conversation(messages, tools, trained, variables, in_prompt.stop, unplaced)


def pair_of(prompt: Any, chosen: Any, rejected: Any, context: list[Any]) -> tuple[Record, Record]:
    """Without a prompt, or where both sides repeat it, the prompt is what they start with."""
    has_prompt = prompt not in (None, "")
    is_repeated = has_prompt and all(
        _holds_messages(side) and _end_of(_as_messages(prompt, "user"), _as_messages(side, ASSISTANT))
        for side in (chosen, rejected)
    )
    if is_repeated or not has_prompt:
        sides = [_as_messages(side, ASSISTANT) if _holds_messages(side) else str(side) for side in (chosen, rejected)]
        same = next((n for n, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), min(map(len, sides)) - 1)
        same -= sides[0][same - 1 : same] == " "  # a space belongs to the word after it
        if same < 1:
            raise BadConversationError("it has no prompt (see corpus.text_field), and its two sides start differently")
        prompt, chosen, rejected = sides[0][:same], sides[0][same:], sides[1][same:]
    records = Record(prompt, chosen, *context), Record(prompt, rejected, *context)
    for talk in map(conversation, records):
        side = range(talk.prompt_end, len(talk.messages))
        if talk.messages[side.start]["role"] != ASSISTANT:
            raise BadConversationError("its two sides must have the same prompt, and start with an answer")
        if any(talk.messages[place]["role"] == ASSISTANT and place not in talk.trained for place in side):
            raise BadConversationError("a side has an answer that is marked as not to be learned, and no mask for it")
    return records


def is_plain_text(prompt: Any, chosen: Any, rejected: Any) -> bool:
    """Whether a pair is two whole texts, of which no part is known to be a question."""
    return prompt in (None, "") and not (_holds_messages(chosen) and _holds_messages(rejected))


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy in which each string is changed, however deep it lies."""
    if isinstance(value, dict):
        return {change(key): with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _apart(prompt: list[Message], completion: list[Message]) -> tuple[list[Message], list[Message]]:
    """Some completions are the whole conversation. The prompt is then what they have up to its repetition."""
    end = _end_of(prompt, completion)
    return (completion[:end], completion[end:]) if end else (prompt, completion)


def _end_of(prompt: list[Message], completion: list[Message]) -> int:
    """Where a whole conversation has repeated the prompt, or 0."""
    if completion[0]["role"] == ASSISTANT != prompt[0]["role"]:
        return 0
    wanted, said = ([(turn["role"], turn["content"].strip()) for turn in turns] for turns in (prompt, completion))
    return next((end for end in range(len(wanted), len(said)) if said[end - len(wanted) : end] == wanted), 0)


def _is_learned(message: Message) -> bool:
    if message.keys().isdisjoint(_FLAGS):
        return True
    weights = {key: _if_json(str(message[key]).lower()) for key in _FLAGS if key in message}
    for key, weight in weights.items():
        if not isinstance(weight, int | float) or not (weight <= 0 or weight == 1):
            raise BadConversationError(f'an answer has "{key}": {weight!r:.20}, and a mask holds only 0 or 1')
    return not weights.pop("masked", False) and all(weight == 1 for weight in weights.values())


def _variables(record: Record) -> dict[str, Any]:
    variables = _parsed(record.chat_template_kwargs or {}, '"chat_template_kwargs"')
    if not isinstance(variables, dict) or _OUR_VARIABLES & variables.keys():
        raise BadConversationError('"chat_template_kwargs" is not an object of the template\'s own variables')
    return {name: value for name, value in variables.items() if value is not None}


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadConversationError(f"{what} is a string that is not JSON") from None


def _if_json(value: Any) -> Any:
    """A table's cell holds a list as its JSON."""
    if value and isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _tools(tools: Any) -> list[Any] | None:
    if not tools or not (tools := _parsed(tools, "the list of tools")):
        return None
    tools = list(map(_if_json, tools)) if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadConversationError("the tools are not a list of objects")
    return [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools]


def _are_messages(value: Any) -> bool:
    turns = value if isinstance(value, list) else [value]
    return bool(turns) and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)


def _holds_messages(value: Any) -> bool:
    """A string that is JSON, but no list of messages, stays text."""
    return _are_messages(_if_json(value) if isinstance(value, str) and value.lstrip().startswith("[") else value)


def _as_messages(value: Any, role: str) -> list[Message]:
    """A prompt or a completion."""
    if _holds_messages(value):
        return _messages(_if_json(value))
    if isinstance(value, list) and sum(isinstance(item, str) for item in value) > 1:
        raise BadConversationError("a prompt or an answer is a list of strings, and it is unclear which is meant")
    return [_message({"role": role, "content": value})]


def _history(history: Any) -> list[Message]:
    """Alpaca's earlier turns, as pairs of a question and its answer."""
    if not history or _are_messages(history):
        return _messages(history) if history else []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadConversationError('"history" is not a list of pairs of a question and its answer')
    return [
        _message({"role": role, "content": text})
        for pair in history
        for role, text in zip(("user", ASSISTANT), pair, strict=True)
    ]


def _messages(turns: Any) -> list[Message]:
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not turns:
        raise BadConversationError(
            f"the conversation is {'empty' if turns == [] else type_name(turns)}, not a list of messages"
        )
    return list(map(_message, turns))


def _message(turn: Any) -> Message:
    """It has a `role`, and a string as `content`. If it has `tool_calls`, there is one at least."""
    if type(turn) is not dict and type(turn := _if_json(turn)) is not dict:
        raise BadConversationError(f"a message is {type_name(turn)}, not an object")
    if len(turn) == 2 and type(turn.get("content")) is str and turn.get("role") in ("user", ASSISTANT, "system"):
        return turn
    message = {key: value for key, value in turn.items() if value is not None}
    role = message.pop("role") if "role" in message else message.pop("from", None)
    if not isinstance(role, str):
        raise BadConversationError("a message has neither `role` nor `from`")
    role = role.strip()
    if message.get("images") or message.get("image"):
        raise BadConversationError(_HAS_IMAGE)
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
    if calls := _parsed(message.pop("tool_calls", None) or None, "a tool call"):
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
            if message["role"] == ASSISTANT and not _is_learned(flags):
                raise BadConversationError(_PARTLY_LEARNED)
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
    call = _if_json(call)
    if isinstance(call, dict) and "function" not in call:
        call = {"function": call} | ({"id": call["id"]} if "id" in call else {})
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadConversationError("a tool call names no function")
    key = next((key for key in ("arguments", "parameters", "args", "input") if function.get(key)), "arguments")
    arguments = _parsed(function.get(key) or {}, "a tool call's `arguments`")
    if isinstance(function.get(key), str) and isinstance(arguments, dict):
        arguments = Arguments(arguments)
        arguments.as_given = function[key]
    function = {name: value for name, value in function.items() if name != key or key == "arguments"}
    own = {key: value for key, value in call.items() if value is not None}
    return own | {"type": own.get("type", "function"), "function": function | {"arguments": arguments}}
