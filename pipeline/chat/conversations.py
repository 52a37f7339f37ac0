"""Bring conversations, in the shapes that people have them, to the one that chat templates read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pipeline.chat.messages import (
    ASSISTANT,
    HAS_IMAGE,
    BadConversationError,
    Message,
    if_json,
    is_learned,
    parsed,
    read_message,
    read_messages,
)

_OUR_VARIABLES = {"messages", "add_generation_prompt"}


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
    if if_json(record.images) or if_json(record.image):
        raise BadConversationError(HAS_IMAGE)
    prompt: list[Message] = []
    unplaced = {}
    if record.completion is None:
        before = []
        messages = read_messages(parsed(record.turns, "the conversation"))
        if if_json(record.history):
            unplaced["messages"] = 'a "history" beside its messages'
    else:
        before = _history(if_json(record.history))
        prompt, messages = _apart(_as_messages(record.turns, "user"), _as_messages(record.completion, ASSISTANT))
    if record.system:
        system = read_message({"role": "system", "content": record.system})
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
        if message["role"] == ASSISTANT and place not in in_prompt and is_learned(message)
    )
    variables = _variables(record)
    if documents := if_json(record.documents):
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


def _variables(record: Record) -> dict[str, Any]:
    variables = parsed(record.chat_template_kwargs or {}, '"chat_template_kwargs"')
    if not isinstance(variables, dict) or _OUR_VARIABLES & variables.keys():
        raise BadConversationError('"chat_template_kwargs" is not an object of the template\'s own variables')
    return {name: value for name, value in variables.items() if value is not None}


def _tools(tools: Any) -> list[Any] | None:
    if not tools or not (tools := parsed(tools, "the list of tools")):
        return None
    tools = list(map(if_json, tools)) if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadConversationError("the tools are not a list of objects")
    return [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools]


def _are_messages(value: Any) -> bool:
    turns = value if isinstance(value, list) else [value]
    return bool(turns) and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)


def _holds_messages(value: Any) -> bool:
    """A string that is JSON, but no list of messages, stays text."""
    return _are_messages(if_json(value) if isinstance(value, str) and value.lstrip().startswith("[") else value)


def _as_messages(value: Any, role: str) -> list[Message]:
    """A prompt or a completion."""
    if _holds_messages(value):
        return read_messages(if_json(value))
    if isinstance(value, list) and sum(isinstance(item, str) for item in value) > 1:
        raise BadConversationError("a prompt or an answer is a list of strings, and it is unclear which is meant")
    return [read_message({"role": role, "content": value})]


def _history(history: Any) -> list[Message]:
    """Alpaca's earlier turns, as pairs of a question and its answer."""
    if not history or _are_messages(history):
        return read_messages(history) if history else []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadConversationError('"history" is not a list of pairs of a question and its answer')
    return [
        read_message({"role": role, "content": text})
        for pair in history
        for role, text in zip(("user", ASSISTANT), pair, strict=True)
    ]
