"""Bring a record, in any of the shapes that datasets use, to one `Conversation`.

A record holds either a list of messages (OpenAI, ShareGPT), or a prompt and a completion (TRL, Alpaca).
`read_conversation` takes these steps:

1. Read the messages. With a prompt and a completion, their order is: history, prompt, completion.
2. Put the record's `system` text in front.
3. Note which answers to train on: those outside the prompt, unless a flag such as `"weight": 0` excludes them.
4. Collect the tools, documents and other variables for the template.

What fits nowhere, such as a second system text, is listed in `left_out`. The caller then rejects the record, unless
the user has accepted that kind of loss.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.encode.chat.messages import (
    ASSISTANT,
    HAS_IMAGE,
    BadConversationError,
    Message,
    decode_if_json,
    decode_json,
    is_trained_on,
    read_message,
    read_messages,
)

# The template variables that we set, and that a record therefore may not.
_RESERVED_VARIABLES = {"messages", "add_generation_prompt"}


@dataclass(frozen=True, slots=True)
class Record:
    """The values of a record, as the corpus has them. In a table, any list or object may be a JSON string.

    From `system` on, each attribute has the name of the record's field. `records.py` relies on that, and on the order.
    """

    turns: Any  # the list of messages or, if there is a completion, the prompt
    completion: Any = None
    tools: Any = None
    system: Any = None
    history: Any = None  # Alpaca's turns before the prompt
    label: Any = None  # false marks a bad answer in unpaired preference data (KTO); `encode/conversation.py` checks it
    chat_template_kwargs: Any = None  # the record's variables for the template
    documents: Any = None  # retrieved passages
    images: Any = None  # these two are read only to reject a record that has any
    image: Any = None


@dataclass(frozen=True, slots=True)
class Conversation:
    """A record in the form that a chat template reads."""

    messages: list[Message]
    tools: list[Any] | None = None
    trained: tuple[int, ...] = ()  # the indices in `messages` of the answers to train on
    variables: dict[str, Any] = field(default_factory=dict)  # this record's variables for the template
    prompt_end: int = 0  # the index of the completion's first message; it has no meaning without a completion
    # The parts of the record that fit nowhere above. Each key is a kind of loss, as `chat.allow_loss` names it, and
    # its value describes the part for the user.
    left_out: dict[str, str] = field(default_factory=dict)


def read_conversation(record: Record) -> Conversation:
    """Return the record as a conversation, or raise `BadConversationError`."""
    if decode_if_json(record.images) or decode_if_json(record.image):
        raise BadConversationError(HAS_IMAGE)
    left_out = {}

    # The messages come in three sections: the preamble (system text and history), the prompt, and the rest.
    preamble: list[Message] = []
    prompt: list[Message] = []
    if record.completion is None:
        rest = read_messages(decode_json(record.turns, "the conversation"))
        if decode_if_json(record.history):
            left_out["messages"] = 'a "history" beside its messages'
    else:
        preamble = _read_history(decode_if_json(record.history))
        prompt = as_messages(record.turns, "user")
        rest = as_messages(record.completion, ASSISTANT)
        if repeated := end_of_repeated_prompt(prompt, rest):
            prompt, rest = rest[:repeated], rest[repeated:]

    if record.system:
        system = read_message({"role": "system", "content": record.system})
        existing = _opening_system_message(preamble, prompt or rest)
        if existing is None:
            preamble = [system, *preamble]
        elif system["content"].strip() not in existing["content"]:
            left_out["messages"] = 'a "system" beside another system message'

    messages = [*preamble, *prompt, *rest]
    prompt_indices = range(len(preamble), len(preamble) + len(prompt))
    trained = _answers_to_train_on(messages, prompt_indices)

    variables = _read_variables(record.chat_template_kwargs)
    if documents := decode_if_json(record.documents):
        if isinstance(documents, list):
            variables["documents"] = documents
        elif isinstance(documents, dict):
            variables["documents"] = [documents]
        else:
            left_out["documents"] = '"documents" that are not a list'
    tools = _read_tools(variables.pop("tools", None) or record.tools)
    return Conversation(messages, tools, trained, variables, prompt_indices.stop, left_out)


def first_messages(conversation: Conversation, count: int) -> Conversation:
    """Return the conversation as it was after this many messages."""
    if count == len(conversation.messages):
        return conversation
    return replace(conversation, messages=conversation.messages[:count])


def as_messages(value: Any, role: str) -> list[Message]:
    """Return a prompt or a completion as messages. A plain text becomes one message of this role."""
    if holds_messages(value):
        return read_messages(decode_if_json(value))
    if isinstance(value, list) and sum(isinstance(item, str) for item in value) > 1:
        raise BadConversationError("a prompt or an answer is a list of strings, and it is unclear which is meant")
    return [read_message({"role": role, "content": value})]


def holds_messages(value: Any) -> bool:
    """Return whether a value is messages, or the JSON of a list of them. Other JSON, such as `[1]`, is a text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = decode_if_json(value)
    return _are_messages(value)


def end_of_repeated_prompt(prompt: list[Message], completion: list[Message]) -> int:
    """Return the index at which a completion has finished repeating its prompt, or 0 if it does not repeat it.

    Some datasets give the whole conversation as the completion. For the prompt [question] and the completion
    [system, question, answer], the result is 2.
    """
    if completion[0]["role"] == ASSISTANT and prompt[0]["role"] != ASSISTANT:
        return 0  # the usual case: the completion starts with its answer
    prompt_turns = [(message["role"], message["content"].strip()) for message in prompt]
    completion_turns = [(message["role"], message["content"].strip()) for message in completion]
    for end in range(len(prompt), len(completion)):
        if completion_turns[end - len(prompt) : end] == prompt_turns:
            return end
    return 0


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of nested lists and dicts with `change` applied to every string, keys included."""
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _are_messages(value: Any) -> bool:
    turns = value if isinstance(value, list) else [value]
    return bool(turns) and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)


def _opening_system_message(*sections: list[Message]) -> Message | None:
    for section in sections:
        if section and section[0]["role"] == "system":
            return section[0]
    return None


def _answers_to_train_on(messages: list[Message], prompt_indices: range) -> tuple[int, ...]:
    answers = []
    for index, message in enumerate(messages):
        if message["role"] == ASSISTANT and index not in prompt_indices and is_trained_on(message):
            answers.append(index)
    return tuple(answers)


def _read_history(history: Any) -> list[Message]:
    """Return Alpaca's earlier turns as messages. They are `[question, answer]` pairs, or messages already."""
    if not history:
        return []
    if _are_messages(history):
        return read_messages(history)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadConversationError('"history" is not a list of pairs of a question and its answer')
    messages = []
    for question, answer in history:
        messages.append(read_message({"role": "user", "content": question}))
        messages.append(read_message({"role": ASSISTANT, "content": answer}))
    return messages


def _read_variables(given: Any) -> dict[str, Any]:
    if not given:
        return {}
    variables = decode_json(given, '"chat_template_kwargs"')
    if not isinstance(variables, dict) or _RESERVED_VARIABLES & variables.keys():
        raise BadConversationError(
            '"chat_template_kwargs" must be an object, and may not set `messages` or `add_generation_prompt`'
        )
    return {name: value for name, value in variables.items() if value is not None}


def _read_tools(given: Any) -> list[Any] | None:
    """Return the tools, with each bare function wrapped as `{"type": "function", "function": ...}`."""
    decoded = decode_json(given, "the list of tools") if given else None
    if not decoded:
        return None
    candidates = map(decode_if_json, decoded) if isinstance(decoded, list) else [decoded]
    tools = []
    for tool in candidates:
        if not isinstance(tool, dict):
            raise BadConversationError("the tools are not a list of objects")
        tools.append({"type": "function", "function": tool} if "name" in tool else tool)
    return tools
