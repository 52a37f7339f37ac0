r"""Keep the system message where a chat template writes it only while a question waits for its answer.

Mistral Nemo's template puts the system message in front of the last message, if that is a question. A served model
therefore always sees it, but a conversation that ends with an answer would lose it:

    served                  [INST]Be brief.\n\nHi[/INST]
    with the answer         [INST]Hi[/INST]Hello</s>

Such a template is handed the last question with the system message in front of it, joined as the template joins them.
"""

from collections.abc import Callable

from pipeline.encode.chat import probes
from pipeline.encode.chat.messages import Message


def probe_system_separator(render: Callable[[list[Message]], str]) -> str | None:
    """Return what such a template writes between the system message and the question, or None for any other template.

    `render` returns the text of some messages, or "" if the template raises an error.
    """
    question, answer, _, _ = probes.PLAIN
    answered = render([probes.SYSTEM, question, answer])
    if not answered or probes.INSTRUCTION in answered:
        return None
    served = render([probes.SYSTEM, question])
    _, instruction, after_instruction = served.partition(probes.INSTRUCTION)
    separator, _, _ = after_instruction.partition(probes.FIRST_QUESTION)
    joined = render(with_system_in_last_question([probes.SYSTEM, question, answer], separator))
    return separator if instruction and joined.startswith(served) else None


def with_system_in_last_question(messages: list[Message], separator: str) -> list[Message]:
    """Copy the system message into the last question. It also stays in the list, so that no message's index changes."""
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if messages[0]["role"] != "system" or not questions or questions[-1] == len(messages) - 1:
        return messages
    handed = list(messages)
    question = messages[questions[-1]]
    handed[questions[-1]] = question | {"content": messages[0]["content"] + separator + question["content"]}
    return handed
