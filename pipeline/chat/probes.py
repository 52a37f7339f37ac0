"""Small conversations with words that no template has, to see what a template does with them."""

from pipeline.chat.conversations import ASSISTANT, Message

QUESTIONS = ("Quince", "Walnut")
ANSWERS = ("Apricot", "Damson")
RESULT = "Raisin"
ARGUMENT = "Medlar"
_INSTRUCTION = "Sloe"
_TOOL = "pluck"
_PARAMETER = "cultivar"
_CALL_ID = "a1b2c3d4e"
WORDS = (*QUESTIONS, *ANSWERS, RESULT, ARGUMENT, _INSTRUCTION, _TOOL, _PARAMETER, _CALL_ID)
PLAIN: list[Message] = [
    {"role": role, "content": text}
    for pair in zip(QUESTIONS, ANSWERS, strict=True)
    for role, text in zip(("user", ASSISTANT), pair, strict=True)
]
WITH_SYSTEM: list[Message] = [{"role": "system", "content": _INSTRUCTION}, *PLAIN]
_PARAMETERS = {
    "type": "object",
    "properties": {_PARAMETER: {"type": "string", "description": _PARAMETER}},
    "required": [_PARAMETER],
}
TOOLS = [{"type": "function", "function": {"name": _TOOL, "description": _TOOL, "parameters": _PARAMETERS}}]


def _with_call(arguments: object) -> list[Message]:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": _TOOL, "arguments": arguments}}
    result = {"role": "tool", "name": _TOOL, "tool_call_id": _CALL_ID, "content": RESULT}
    return [PLAIN[0], {"role": ASSISTANT, "content": "", "tool_calls": [call]}, result, PLAIN[3]]


WITH_CALL = _with_call({_PARAMETER: ARGUMENT})
# Some templates take a call's arguments only as a JSON string.
WITH_CALL_AS_STRING = _with_call(f'{{"{_PARAMETER}": "{ARGUMENT}"}}')
