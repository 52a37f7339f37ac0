"""Small made-up conversations, called probes, that show what a chat template does.

Their words are names of fruits and nuts, which no template contains. So wherever such a word turns up in a rendered
text, the template took it from that message.
"""

from typing import Any, NamedTuple

from pipeline.encode.chat.messages import ASSISTANT, REASONING, Message

FIRST_QUESTION = "Quince"
FIRST_ANSWER = "Apricot"
LAST_QUESTION = "Walnut"
LAST_ANSWER = "Damson"
INSTRUCTION = "Hazel"  # a system message
THOUGHT = "Sloe"  # an answer's reasoning
PARAMETER = "cultivar"  # the name of the tool's one parameter
ARGUMENT = "Medlar"  # the value that the call gives that parameter
RESULT = "Raisin"  # what the tool returns
_TOOL_NAME = "pluck"
# Mistral's templates insist on an id of exactly nine letters or digits.
_CALL_ID = "a1b2c3d4e"
LONG_CALL_ID = "call_a1b2c3d4e"

# Where the two answers are, in both `PLAIN` and `WITH_CALL`.
FIRST_ANSWER_INDEX = 1
LAST_ANSWER_INDEX = 3
ANSWER_INDICES = (FIRST_ANSWER_INDEX, LAST_ANSWER_INDEX)


def tool(name: str) -> dict[str, Any]:
    """Return the definition of a tool with this name and one parameter."""
    properties = {PARAMETER: {"type": "string", "description": PARAMETER}}
    parameters = {"type": "object", "properties": properties, "required": [PARAMETER]}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


TOOLS = [tool(_TOOL_NAME)]

# Two exchanges, since many templates write the last answer differently from earlier ones.
PLAIN: list[Message] = [
    {"role": "user", "content": FIRST_QUESTION},
    {"role": ASSISTANT, "content": FIRST_ANSWER},
    {"role": "user", "content": LAST_QUESTION},
    {"role": ASSISTANT, "content": LAST_ANSWER},
]

_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": _TOOL_NAME, "arguments": {PARAMETER: ARGUMENT}}}
# The first answer is a tool call, and the last one follows the tool's result.
WITH_CALL: list[Message] = [
    {"role": "user", "content": FIRST_QUESTION},
    {"role": ASSISTANT, "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": _TOOL_NAME, "tool_call_id": _CALL_ID, "content": RESULT},
    {"role": ASSISTANT, "content": LAST_ANSWER},
]

SYSTEM: Message = {"role": "system", "content": INSTRUCTION}
WITH_REASONING: list[Message] = [PLAIN[0], PLAIN[FIRST_ANSWER_INDEX] | {REASONING: THOUGHT}]


class Features(NamedTuple):
    """What a conversation has besides plain questions and answers."""

    has_system: bool
    has_tools: bool
    has_calls: bool
    has_reasoning: bool


def long_conversation(features: Features) -> list[Message]:
    """Return three exchanges with these features. If there is reasoning, the second one still lacks it."""
    question, call, result, answer = WITH_CALL
    exchange = [question, call, result, call, result, answer] if features.has_calls else [question, answer]
    messages = [SYSTEM] if features.has_system else []
    for has_reasoning in (features.has_reasoning, False, features.has_reasoning):
        for message in exchange:
            reasons = has_reasoning and message["role"] == ASSISTANT
            messages.append(message | {REASONING: THOUGHT} if reasons else message)
    return messages
