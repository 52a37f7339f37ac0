"""Small conversations with words that no template has, to see what a template does with them."""

from typing import Any

from pipeline.chat.messages import ASSISTANT, Message

QUESTIONS = ("Quince", "Walnut")
ANSWERS = ("Apricot", "Damson")
RESULT = "Raisin"
ARGUMENT = "Medlar"
PARAMETER = "cultivar"
THOUGHT = "Sloe"
_TOOL = "pluck"
_CALL_ID = "a1b2c3d4e"


def tool(name: str) -> dict[str, Any]:
    properties = {PARAMETER: {"type": "string", "description": PARAMETER}}
    parameters = {"type": "object", "properties": properties, "required": [PARAMETER]}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


TOOLS = [tool(_TOOL)]
PLAIN: list[Message] = [
    {"role": role, "content": text}
    for pair in zip(QUESTIONS, ANSWERS, strict=True)
    for role, text in zip(("user", ASSISTANT), pair, strict=True)
]
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": _TOOL, "arguments": {PARAMETER: ARGUMENT}}}
WITH_CALL: list[Message] = [
    PLAIN[0],
    {"role": ASSISTANT, "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": _TOOL, "tool_call_id": _CALL_ID, "content": RESULT},
    PLAIN[3],
]
WITH_REASONING: list[list[Message]] = [
    [PLAIN[0], PLAIN[1] | {"content": f"<think>\n{THOUGHT}\n</think>\n\n{ANSWERS[0]}"}],
    [PLAIN[0], PLAIN[1] | {"reasoning_content": THOUGHT, "thinking": THOUGHT}],
]
