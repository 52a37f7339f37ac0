"""Use the probes to check that `answers.py` finds all of a template's answers, and no other text.

A wrong loss mask would go unnoticed until a model has been trained, so a template that fails here is refused. Each
function returns its doubt as a clause in which "it" is the template, or None if it has no doubt.
"""

import re

from pipeline.encode.chat import probes
from pipeline.encode.chat.markers import MARKER

_WORD = re.compile(r"\w+")
UNCERTAIN_REMEDY = (
    "Copy the chat template, put {% generation %} and {% endgeneration %} around what the assistant writes, and give "
    "it as chat.template=FILE. Or train on every token with chat.train_on=all."
)


def doubt_about_plain_answers(probe_text: str, answers: list[str], has_generation_tags: bool) -> str | None:
    """Check the `answers` that were found in the plain probe. They must hold every answer, and no question."""
    trained = "".join(answers)
    # A template may leave an earlier answer out altogether, and that is no fault of the mask.
    misses_first = probes.FIRST_ANSWER in probe_text and probes.FIRST_ANSWER not in trained
    if misses_first or probes.LAST_ANSWER not in trained:
        return "it does not write each answer as a turn of its own"
    has_question = probes.FIRST_QUESTION in trained or probes.LAST_QUESTION in trained
    if has_question and not has_generation_tags:  # tags are obeyed, whatever they enclose
        return "it writes the user's words along with an answer"
    return None


def doubt_about_marked_answers(probe_text: str, question_turn: str) -> str | None:
    """Check a template whose turns are found by marks, and that appends nothing when it is asked for a prompt.

    It may append the header of an answer to every text, which `marking.py` would take for the end of the last turn.
    So some text must follow the answer, and it must end with another word than the question's turn does. In
    `<user>Hi<bot>Hello<bot>`, both seem to end with "bot". That may be a header and no end, so there is doubt.
    """
    _, _, after_question = question_turn.rpartition(probes.FIRST_QUESTION)
    _, _, after_answer = probe_text.rpartition(probes.LAST_ANSWER)
    if not after_answer.strip() or _WORD.findall(after_answer)[-1:] == _WORD.findall(after_question)[-1:]:
        return "its loop over the messages cannot be followed, and its text does not show where an answer ends"
    return None


def doubt_about_tool_answers(probe_text: str, answers: list[str], plain_answers: list[str]) -> str | None:
    """Check the `answers` that were found in the probe with a tool call, against those of the plain probe."""
    has_result = any(probes.RESULT in answer for answer in answers)
    if has_result or not answers or probes.LAST_ANSWER not in answers[-1]:
        return "it writes a tool's result along with an answer"

    # Before its content, the answer after a result may have only what a plain answer has too, such as `<think>`.
    plain = "".join(plain_answers)
    plain_markers = set(MARKER.findall(plain))
    before_content, _, _ = answers[-1].partition(probes.LAST_ANSWER)
    has_other_markers = not plain_markers.issuperset(MARKER.findall(before_content))
    # Words between those markers, such as the name of a channel, must occur in a plain answer as well.
    has_other_text = MARKER.sub("", before_content).strip() not in MARKER.sub("", plain)
    if has_other_markers or has_other_text:
        return "it writes the end of a tool's result along with an answer"

    # If the template writes the call, the trained text must include it. If plain answers have markers, a marker must
    # also follow the call, or the model would not learn where a call ends.
    if probes.ARGUMENT in probe_text:
        _, argument, after_argument = answers[0].rpartition(probes.ARGUMENT)
        if not argument or (plain_markers and not MARKER.search(after_argument)):
            return "it does not write a tool call, with a marker that ends it, as part of the answer"
    return None
