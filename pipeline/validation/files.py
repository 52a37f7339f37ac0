"""Rules on a tokenizer's files: whether they can be read, have a vocabulary, and store safe settings.

Reading and merging the files never raises an error for what is in them, and records each fault instead. The first
rules here turn those records into findings. The later ones report settings that tokenmill overrides or ignores, but
that would make other tools give other ids.
"""

from collections.abc import Iterator

from pipeline.errors import some
from pipeline.tokenizer.files import CONFIG, MODEL, TOKENIZER
from pipeline.tokenizer.library import compile_tokenizer, try_encode
from pipeline.tokenizer.probes import ALL_PROBES
from pipeline.tokenizer.rebuilt import rebuilt_by_class
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import steps
from pipeline.validation.rule import Occurrence, Problem, Severity, Subject, one_problem, rule

_NO_VOCABULARY_REMEDY = "Set tokenizer.vocabulary=train to train one, or tokenizer.vocabulary=PATH to borrow one."
# Two parts that the remedies in `_CONVERSIONS` share.
_RESAVE = "`from transformers import AutoTokenizer; AutoTokenizer.from_pretrained(FOLDER).save_pretrained(NEW_FOLDER)`"
_USE_RESULT = (
    "Give NEW_FOLDER as tokenizer.path, and set encode.bos=true if the model wants BOS, as Mistral and Llama do."
)
# How to convert each format of vocabulary to a tokenizer.json. The tests run the Python between the backticks. For a
# folder that has several formats, the first one here is recommended.
_CONVERSIONS = {
    "tekken": "Convert it once, with transformers and mistral-common installed: "
    "`from transformers.integrations.mistral import convert_tekken_tokenizer; "
    f"convert_tekken_tokenizer(FILE).save_pretrained(NEW_FOLDER)`. {_USE_RESULT}",
    "tiktoken": "This file lacks its pattern and its special tokens, so prefer the model's own tokenizer.json. Or take "
    "them from the model's code, with SPECIAL_TOKENS as a list in the order of their ids, in which a placeholder fills "
    "each gap. Then, with transformers and tiktoken installed: `from transformers import PreTrainedTokenizerFast; "
    "from transformers.convert_slow_tokenizer import TikTokenConverter; PreTrainedTokenizerFast(tokenizer_object="
    "TikTokenConverter(FILE, PATTERN, extra_special_tokens=SPECIAL_TOKENS).converted(), bos_token=BOS, eos_token=EOS)"
    f".save_pretrained(NEW_FOLDER)`. {_USE_RESULT}",
    "sentencepiece": "Convert it once, with transformers, sentencepiece and protobuf installed. Put it alone into a "
    f"FOLDER, as tokenizer.model, and run {_RESAVE}. {_USE_RESULT}",
    "transformers": f"Convert it once, from the FOLDER that also has the model's config.json: {_RESAVE}.",
}
# A `model_max_length` from this size on is a placeholder. `transformers` writes about 10**30 for "no limit".
_PLACEHOLDER_LENGTH = 10**9
# Up to this many added tokens are tried in a text, half of them from each end of the list.
_MAX_PROBED_TOKENS = 20


@rule("error", "Download or save the file again, as UTF-8 JSON.", waivable=False)
def unreadable_file(subject: Subject) -> Iterator[Problem]:
    """A file is not JSON, is only a Git LFS pointer, or was saved in format 2.0 of `tokenizers`, which `transformers`
    cannot read."""
    for kind, file in subject.spec.files.by_kind.items():
        if file.problem:
            yield Problem(kind, "", f"{file.name} {file.problem}.")


@rule("error", "Give the field the type that the message names.", waivable=False)
def wrong_field_type(subject: Subject) -> Iterator[Problem]:
    """A field has the wrong type, such as a string where a token id belongs."""
    for field in subject.spec.mistyped:
        yield Problem(field.file_name, field.key, f"The field {field.key} is not valid. {field.complaint}.")


@rule("warning", "Delete that line.")
def title_above_json(subject: Subject) -> Iterator[Problem]:
    """There is a line of text above the JSON. tokenmill skips it, but `transformers` cannot read such a file."""
    for kind, file in subject.spec.files.by_kind.items():
        if file.title:
            yield Problem(kind, "line 1", f"The file has the line {file.title[:60]!r} above its JSON.")


@rule("error", "Convert it once with `transformers`. The finding has the Python for its kind of file.", waivable=False)
def vocabulary_needs_conversion(subject: Subject) -> Iterator[Problem]:
    """The vocabulary exists only as a SentencePiece model, tekken.json, a tiktoken file, vocab.json or vocab.txt.
    tokenmill needs a tokenizer.json."""
    files = subject.spec.files
    formats = files.unconverted_vocabularies
    if not formats or TOKENIZER in files.by_kind or subject.awaits_vocabulary:
        return
    preferred_formats = list(_CONVERSIONS)
    file_to_convert = min(formats, key=lambda name: preferred_formats.index(formats[name]))
    message = f"There is no {TOKENIZER}, and the vocabulary in {some(formats)} has a format that tokenmill cannot read."
    yield Problem(file_to_convert, "", message, remedy=_CONVERSIONS[formats[file_to_convert]])


@rule("warning", _NO_VOCABULARY_REMEDY, waivable=False)
def no_vocabulary(subject: Subject) -> Iterator[Problem]:
    """There is a config, but no vocabulary. This is an error in a run, and only a note if one will be trained."""
    files = subject.spec.files
    if TOKENIZER in files.by_kind:
        return
    first_kind = next(iter(files.by_kind), CONFIG)
    if subject.awaits_vocabulary:
        yield Problem(first_kind, "", "There is no vocabulary yet. A run will train one on the corpus.", "info")
    elif not files.unconverted_vocabularies:  # vocabulary-needs-conversion reports those
        severity: Severity = "error" if subject.for_run else "warning"
        yield Problem(first_kind, "", "There is no vocabulary, so no text can be encoded.", severity)


@rule("error", _NO_VOCABULARY_REMEDY, waivable=False)
def empty_vocabulary(subject: Subject) -> Iterator[Problem]:
    """The model in tokenizer.json has no entries, so all text encodes to nothing. This is only a note if a vocabulary
    will be trained."""
    if not subject.spec.stored or subject.spec.has_vocabulary:
        return
    if subject.awaits_vocabulary:
        yield Problem(TOKENIZER, "model.vocab", "The vocabulary is empty. A run will train one on the corpus.", "info")
    else:
        yield Problem(TOKENIZER, "model.vocab", "The vocabulary is empty, so all text encodes to nothing.")


@rule(
    "error",
    "Restore the file from its source. The merges and the vocabulary must come from the same training.",
    waivable=False,
)
def tokenizer_does_not_load(subject: Subject) -> Iterator[Problem]:
    """The `tokenizers` library refuses tokenizer.json. For example, a merge names a token that does not exist, or the
    post-processor has no place for the text."""
    spec = subject.spec
    if spec.has_vocabulary and spec.load_error is not None:
        yield Problem(TOKENIZER, "model", f"The file does not load. `tokenizers` says: {spec.load_error[:300]}")


@rule("warning", "Set it to null, so that other tools do not cut documents.")
def stored_truncation(subject: Subject) -> Iterator[Problem]:
    """The tokenizer was saved with truncation, which silently cuts long documents. tokenmill switches it off."""
    if setting := subject.spec.stored.get("truncation"):
        yield Problem(TOKENIZER, "truncation", f"Truncation is set to {setting}. tokenmill switches it off.")


@rule("warning", "Set it to null, so that other tools do not pad documents.")
def stored_padding(subject: Subject) -> Iterator[Problem]:
    """The tokenizer was saved with padding, which adds pad tokens to documents. tokenmill switches it off."""
    if setting := subject.spec.stored.get("padding"):
        yield Problem(TOKENIZER, "padding", f"Padding is set to {setting}. tokenmill switches it off.")


@rule("warning", "Set it to null, so that other tools give the same ids every time.")
def stored_dropout(subject: Subject) -> Iterator[Problem]:
    """The BPE model has dropout, so the same text gets different token ids each time. tokenmill switches it off."""
    if setting := subject.spec.model.get("dropout"):
        yield Problem(TOKENIZER, "model.dropout", f"BPE dropout is set to {setting}. tokenmill switches it off.")


@rule(
    "warning",
    "Load the tokenizer from the output's tokenizer/ folder, which gives the same ids as tokenmill.",
    needs_vocabulary=True,
)
def class_rebuilds_tokenizer(subject: Subject) -> Iterator[Problem]:
    """The config names a class for which `transformers` 5 builds its own normalizer and pre-tokenizer. On a test text,
    that class gives other token ids than tokenizer.json, which tokenmill follows."""
    spec = subject.spec
    rebuilt_json = rebuilt_by_class(spec)
    if rebuilt_json is None:
        return
    splitters = " + ".join(step["type"] for step in steps(rebuilt_json["pre_tokenizer"]))
    opening = f"The class {spec.config['tokenizer_class']} builds its own {splitters} pre-tokenizer"
    try:
        rebuilt = compile_tokenizer(rebuilt_json)
    except ValueError as error:
        yield Problem(CONFIG, "tokenizer_class", f"{opening}, with which the tokenizer does not load: {error}")
        return
    for text in _texts_that_steps_affect(spec):
        our_ids = try_encode(spec.compiled, text)
        their_ids = try_encode(rebuilt, text)
        if their_ids != our_ids:
            difference = f"{text!r} is [{some(their_ids, 12)}] there, and [{some(our_ids, 12)}] by tokenizer.json"
            yield Problem(CONFIG, "tokenizer_class", f"{opening}, which gives other ids: {difference}.")
            return


def _texts_that_steps_affect(spec: Spec) -> list[str]:
    """Return the probes, and texts around added tokens. After one of those, a step may or may not add a space."""
    tokens = list(spec.added)
    half = _MAX_PROBED_TOKENS // 2
    texts = [*ALL_PROBES, "in  2024, 12 of 345", "cafe\N{COMBINING ACUTE ACCENT}"]
    for token in dict.fromkeys(tokens[-half:] + tokens[:half]):
        texts += [f"{token}user\nHello", f"one {token} two"]
    return texts


@rule("info", "Check that tokenizer.json alone gives the ids that you expect.")
def remote_code(subject: Subject) -> list[Problem]:
    """A config points to Python code for the tokenizer. tokenmill never runs it."""
    occurrences = []
    for kind in (CONFIG, MODEL):
        code = subject.spec.files.data(kind).get("auto_map")
        # The language model's config also lists the code of the model itself, which is none of our concern.
        if code and (kind == CONFIG or "AutoTokenizer" in str(code)):
            occurrences.append(Occurrence(kind, "auto_map", str(code)[:100]))
    return one_problem(occurrences, "The config names Python code, which tokenmill does not run")


@rule("info", "Set it to your context length if your training code reads it.")
def unlimited_max_length(subject: Subject) -> Iterator[Problem]:
    """`model_max_length` is a huge number that stands for "no limit"."""
    length = subject.spec.config.get("model_max_length") or 0
    if length >= _PLACEHOLDER_LENGTH:
        yield Problem(CONFIG, "model_max_length", f"model_max_length is {str(length)[:40]}, which means no limit.")
