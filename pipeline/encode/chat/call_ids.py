"""Give tool calls the ids that a strict template insists on.

Mistral's templates raise an error unless each call, and the result that answers it, has an id of exactly nine letters
or digits. Datasets have ids such as `call_3f9`, or none at all. An id only links a result to its call, so another one
says the same.
"""

import re

import xxhash

from pipeline.encode.chat.messages import Message

_LENGTH = 9
_STRICT_ID = re.compile(f"[A-Za-z0-9]{{{_LENGTH}}}")


def with_strict_ids(messages: list[Message]) -> list[Message]:
    """Return the messages with a strict id for each call and result. An id that is strict already stays.

    A result that names no call gets the id of the first unanswered call in the latest message with calls.
    """
    renamed = []
    unanswered: list[str] = []
    for index, message in enumerate(messages):
        changes: Message = {}
        if calls := message.get("tool_calls"):
            # A call without an id is identified by its position in the conversation.
            unanswered = [_strict(call.get("id") or (index, number)) for number, call in enumerate(calls)]
            changes["tool_calls"] = [call | {"id": call_id} for call, call_id in zip(calls, unanswered, strict=True)]
        elif message["role"] == "tool" and (message.get("tool_call_id") or unanswered):
            call_id = _strict(message.get("tool_call_id") or unanswered[0])
            changes["tool_call_id"] = call_id
            if call_id in unanswered:
                unanswered.remove(call_id)
        renamed.append(message | changes)
    return renamed


def _strict(identity: object) -> str:
    if isinstance(identity, str) and _STRICT_ID.fullmatch(identity):
        return identity
    return xxhash.xxh3_64_hexdigest(str(identity).encode())[:_LENGTH]
