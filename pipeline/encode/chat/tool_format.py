"""Find out which spellings of a tool's definition a chat template cannot read, and correct those.

The standard definition has its parameters as a JSON schema, and datasets often depart from that:

    standard          "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}
    another key       "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}
    no schema         "parameters": {"city": {"type": "string"}}
    no parameters     "parameters": {}
    Python's types    "parameters": {"type": "object", "properties": {"city": {"type": "str"}}}

A template that prints the definition as JSON takes them all, and is given each as it is. One that walks through the
schema drops the parameters or raises an error. So each spelling is probed, and corrected only if the template needs it.
"""

import re
from collections.abc import Callable
from typing import Any

from pipeline.encode.chat import probes

Function = dict[str, Any]  # the part of a tool's definition that has its name, description and parameters
Correction = Callable[[Function], Function]

# The keys under which a tool describes its parameters, in the formats of OpenAI, Anthropic and MCP.
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "set": "array",
    "dict": "object",
}
_WORD = re.compile(r"\w+")


def probe_corrections(render: Callable[[list[Any]], str]) -> list[Correction]:
    """Return the corrections that a template needs, in the order in which they apply.

    `render` returns the text of a conversation with these tools, or "" if the template raises an error.
    """

    def is_read(function: Function) -> bool:
        text = render([{"type": "function", "function": function}])
        return bool(text) and all(name in text for name in parameters_of(function))

    standard = probes.TOOLS[0]["function"]
    schema = standard["parameters"]
    named = {"name": standard["name"], "description": standard["description"]}
    python_typed = {probes.PARAMETER: schema["properties"][probes.PARAMETER] | {"type": "str"}}
    examples: dict[Correction, Function] = {
        _with_standard_key: named | {"input_schema": schema},
        _with_schema: named | {"parameters": schema["properties"]},
        _with_empty_schema: named | {"parameters": {}},
        _with_json_types: named | {"parameters": schema | {"properties": python_typed}},
    }
    return [correct for correct, example in examples.items() if not is_read(example) and is_read(correct(example))]


def corrected(tool: dict[str, Any], corrections: list[Correction]) -> dict[str, Any]:
    """Return a tool's definition with these corrections. A standard definition stays as it is."""
    function = tool.get("function")
    if not isinstance(function, dict):
        return tool
    for correct in corrections:
        function = correct(function)
    return tool | {"function": function}


def parameters_of(function: Function) -> dict[str, Any]:
    """Return a function's parameters by name, however it spells them."""
    parameters = next((function[key] for key in _SCHEMA_KEYS if function.get(key)), None)
    if isinstance(parameters, dict) and _is_schema(parameters):
        parameters = parameters.get("properties")
    return parameters if isinstance(parameters, dict) else {}


def _is_schema(parameters: dict[str, Any]) -> bool:
    return "properties" in parameters or parameters.get("type") in ("object", "dict")


def _with_standard_key(function: Function) -> Function:
    if function.get("parameters"):
        return function
    return {"parameters" if key in _SCHEMA_KEYS else key: value for key, value in function.items()}


def _with_schema(function: Function) -> Function:
    """Wrap bare parameters in a schema. A parameter that is only a string, as in `{"city": "str"}`, names its type."""
    parameters = function.get("parameters")
    if not parameters or not isinstance(parameters, dict) or _is_schema(parameters):
        return function
    properties = {name: {"type": value} if isinstance(value, str) else value for name, value in parameters.items()}
    return function | {"parameters": {"type": "object", "properties": properties}}


def _with_empty_schema(function: Function) -> Function:
    parameters = function.get("parameters") or {"type": "object"}
    if parameters_of(function) or not isinstance(parameters, dict):
        return function
    return function | {"parameters": parameters | {"properties": {}}}


def _with_json_types(function: Function) -> Function:
    schema = function.get("parameters")
    if not isinstance(schema, dict) or not isinstance(schema.get("properties"), dict):
        return function
    properties = {name: _with_json_type(parameter) for name, parameter in schema["properties"].items()}
    return function | {"parameters": schema | {"properties": properties}}


def _with_json_type(parameter: Any) -> Any:
    """Translate a type by its first word, so that "List[int]" is an array, and "str, optional" a string."""
    given = parameter.get("type") if isinstance(parameter, dict) else None
    first_word = _WORD.match(given.lower()) if isinstance(given, str) else None
    if first_word and first_word[0] in _JSON_TYPES:
        return parameter | {"type": _JSON_TYPES[first_word[0]]}
    return parameter
