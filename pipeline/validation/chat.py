"""Rules on the chat template, the Jinja program that writes a conversation as one text.

They apply only where the corpus is read as conversations. `pipeline.encode.chat` renders a test conversation, the
probe, with each of the tokenizer's templates, and these rules look at the result. A template's `AnswerFinder` is the
object that finds the assistant's answers in such a text, which the loss mask needs.
"""

from collections.abc import Iterator

from pipeline.encode.chat.answers import AnswerFinder
from pipeline.encode.chat.certainty import UNCERTAIN_REMEDY
from pipeline.encode.chat.markers import MARKER
from pipeline.encode.chat.messages import BadConversationError
from pipeline.encode.chat.probes import THOUGHT, WITH_REASONING
from pipeline.errors import TokenizerError
from pipeline.tokenizer.files import CHAT_TEMPLATE, GENERATION, MODEL
from pipeline.tokenizer.library import try_encode
from pipeline.tokenizer.roles import config_ids
from pipeline.validation.rule import Problem, Subject, quoted, rule


@rule(
    "error",
    "Correct the chat template, give what it needs as chat.variables.NAME, or give another as chat.template=FILE.",
    waivable=False,
)
def chat_template_fails(subject: Subject) -> Iterator[Problem]:
    """The chat template is not valid Jinja, cannot render a plain conversation, tries to leave its sandbox, or never
    finishes."""
    if isinstance(subject.chat_finders, TokenizerError):
        yield _template_problem(subject.chat_finders.message)


@rule("error", UNCERTAIN_REMEDY, waivable=False)
def chat_mask_uncertain(subject: Subject) -> Iterator[Problem]:
    """tokenmill cannot tell for certain which tokens of a conversation are the assistant's, so the loss mask might be
    wrong."""
    if subject.chat is None or subject.chat.train_on == "all":  # training on every token needs no mask
        return
    for finder in _finders(subject):
        if finder.doubt:
            yield _template_problem(
                f"The assistant's tokens cannot be found for certain with the chat template {finder.template.name}: "
                f"{finder.doubt}."
            )


@rule(
    "warning",
    "Use the chat template that belongs to this tokenizer, unless its model was trained with this one.",
    needs_vocabulary=True,
)
def chat_marker_splits(subject: Subject) -> Iterator[Problem]:
    """The chat template writes a marker, such as `<|user|>`, that is not a single token. Any text can imitate it."""
    for finder in _finders(subject):
        markers = dict.fromkeys(MARKER.findall(finder.probe.text))
        if split := [marker for marker in markers if marker not in subject.spec.vocab]:
            yield _template_problem(
                f"The chat template {finder.template.name} writes markers that are not single tokens: {quoted(split)}."
            )


@rule(
    "warning",
    "Name the end of a turn with encode.eos_token, or stop generation at it when you serve the model.",
    needs_vocabulary=True,
)
def answer_does_not_stop(subject: Subject) -> Iterator[Problem]:
    """An answer does not end with a token that stops generation, so a model that is tuned on it would never stop."""
    spec = subject.spec
    stop_ids = {spec.role_id("eos")}
    for kind in (MODEL, GENERATION):
        stop_ids.update(config_ids(spec.files, kind, "eos"))
    for finder in _finders(subject):
        if finder.doubt or not finder.probe_answers:  # we do not know where the answer ends
            continue
        last_answer = finder.probe_answers[-1]
        ids = try_encode(spec.compiled, last_answer.rstrip())
        if not ids or ids[-1] not in stop_ids:
            yield _template_problem(
                f"The last answer of a test conversation is {last_answer[-60:]!r}, which has no EOS token at its end."
            )


@rule("warning", "Take one BOS out of the chat template.", needs_vocabulary=True)
def chat_doubles_bos(subject: Subject) -> Iterator[Problem]:
    """The chat template starts a conversation with two BOS tokens."""
    bos_id = subject.spec.role_id("bos")
    for finder in _finders(subject):
        ids = try_encode(subject.spec.compiled, finder.probe.text)
        if ids[:2] == [bos_id, bos_id]:
            yield _template_problem(f"A conversation starts with two BOS tokens: {finder.probe.text[:60]!r}.")


@rule(
    "warning",
    "Each answer with reasoning gets a row of its own, and the reasoning is written into it. For the exact text of a "
    "chat template, give one that keeps reasoning as chat.template, such as TRL's "
    "trl/chat_templates/*_training.jinja.",
)
def chat_strips_reasoning(subject: Subject) -> Iterator[Problem]:
    """The chat template removes the reasoning even from the last answer. tokenmill writes the reasoning back in, so
    that the model is trained on it."""
    for finder in _finders(subject):
        try:
            text = finder.writer.text(finder.writer.probe(WITH_REASONING))
        except BadConversationError:
            continue
        if THOUGHT not in text:
            yield _template_problem(f"The chat template {finder.template.name} strips all reasoning.")


def _finders(subject: Subject) -> list[AnswerFinder]:
    """Return the finder of each template. There are none if a template is broken, which chat-template-fails reports."""
    return [] if isinstance(subject.chat_finders, TokenizerError) else subject.chat_finders


def _template_problem(message: str) -> Problem:
    return Problem(CHAT_TEMPLATE, "", message)
