"""Rules on the chat template. They apply where the corpus is read as conversations."""

from collections.abc import Iterator
from contextlib import suppress

from pipeline.chat.answers import MARKER, UNCERTAIN_REMEDY, AnswerFinder
from pipeline.chat.conversations import Conversation
from pipeline.chat.messages import BadConversationError
from pipeline.chat.probes import THOUGHT, WITH_REASONING
from pipeline.chat.rows import KEEP_REASONING
from pipeline.errors import TokenizerError
from pipeline.rules.rule import Problem, Subject, quoted, rule
from pipeline.tokenizer.files import CHAT_TEMPLATE, GENERATION, MODEL
from pipeline.tokenizer.library import plain_ids
from pipeline.tokenizer.roles import config_ids


def _finders(subject: Subject) -> list[AnswerFinder]:
    return [] if isinstance(subject.chat_finders, TokenizerError) else subject.chat_finders


@rule(
    "error",
    "Mend the template, give what it needs as chat.variables.NAME, or give another as chat.template=FILE.",
    waivable=False,
)
def chat_template_fails(subject: Subject) -> Iterator[Problem]:
    """The chat template is not valid, cannot render a plain conversation, leaves its sandbox or does not end."""
    if isinstance(subject.chat_finders, TokenizerError):
        yield Problem(CHAT_TEMPLATE, "", subject.chat_finders.message)


@rule("error", UNCERTAIN_REMEDY, waivable=False)
def chat_mask_uncertain(subject: Subject) -> Iterator[Problem]:
    """The assistant's tokens cannot be told from the others with certainty, so a loss mask might be wrong."""
    for finder in _finders(subject):
        if subject.chat and subject.chat.train_on != "all" and finder.doubt:
            yield Problem(CHAT_TEMPLATE, "", f"with the template {finder.template.name}: {finder.doubt}")


@rule(
    "warning",
    "Use the template that belongs to this tokenizer, unless its model was trained so.",
    needs_vocabulary=True,
)
def chat_marker_splits(subject: Subject) -> Iterator[Problem]:
    """A marker that the chat template writes is not a single token, so any text can imitate it."""
    for finder in _finders(subject):
        markers = dict.fromkeys(MARKER.findall(finder.probe.text))
        if split := [marker for marker in markers if marker not in subject.spec.vocab]:
            yield Problem(
                CHAT_TEMPLATE,
                "",
                f"the template {finder.template.name} writes markers that are no tokens: {quoted(split)}",
            )


@rule(
    "warning",
    "Name the end of a turn with encode.eos_token, or stop generation at it when you serve the model.",
    needs_vocabulary=True,
)
def answer_does_not_stop(subject: Subject) -> Iterator[Problem]:
    """An answer does not end with a token that stops generation, so a tuned model would talk on."""
    spec = subject.spec
    stops = {spec.role_id("eos"), *(id for kind in (MODEL, GENERATION) for id in config_ids(spec.files, kind, "eos"))}
    for finder in _finders(subject):
        if finder.doubt:
            continue
        for answer in finder.probe_answers[-1:]:
            if not stops.intersection(plain_ids(spec.compiled, answer.rstrip())[-1:]):
                yield Problem(
                    CHAT_TEMPLATE, "", f"the last answer of a probe is {answer[-60:]!r}, which ends with no EOS token"
                )


@rule("warning", "Take one BOS out of the template.", needs_vocabulary=True)
def chat_doubles_bos(subject: Subject) -> Iterator[Problem]:
    """The chat template starts a conversation with BOS twice."""
    for finder in _finders(subject):
        if plain_ids(subject.spec.compiled, finder.probe.text)[:2] == [subject.spec.role_id("bos")] * 2:
            yield Problem(CHAT_TEMPLATE, "", f"a conversation starts with {finder.probe.text[:60]!r}")


@rule("warning", f"If the records have reasoning, {KEEP_REASONING}. Or consent with chat.allow_loss=[reasoning].")
def chat_strips_reasoning(subject: Subject) -> Iterator[Problem]:
    """The chat template removes the reasoning even of the last answer, so a record that has any is rejected."""
    for finder in _finders(subject):
        with suppress(BadConversationError):
            texts = [finder.render(Conversation(messages, finder.tools)).text for messages in WITH_REASONING]
            if not any(THOUGHT in text for text in texts):
                yield Problem(CHAT_TEMPLATE, "", f"the template {finder.template.name} strips all reasoning")
