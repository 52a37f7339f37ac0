"""Rules on the files themselves, and on the settings stored in them."""

from collections.abc import Iterator

from pipeline.errors import some
from pipeline.rules.rule import Problem, Severity, Subject, grouped, rule
from pipeline.tokenizer.files import CONFIG, MODEL, TOKENIZER

_GET_VOCABULARY = "Set tokenizer.vocabulary=train, or tokenizer.vocabulary=PATH to borrow one."
_AUTO = "`from transformers import AutoTokenizer; AutoTokenizer.from_pretrained(FOLDER).save_pretrained(NEW_FOLDER)`"
_ADD_BOS = "Give NEW_FOLDER as tokenizer.path, and set encode.bos=true if the model wants BOS, as Mistral and Llama do."
_CONVERSIONS = {
    "tekken": "Convert it once, with transformers and mistral-common installed: "
    "`from transformers.integrations.mistral import convert_tekken_tokenizer; "
    f"convert_tekken_tokenizer(FILE).save_pretrained(NEW_FOLDER)`. {_ADD_BOS}",
    "tiktoken": "This file lacks its pattern and its special tokens, so prefer the model's own tokenizer.json. Or take "
    "them from the model's code, with SPECIAL_TOKENS as a list in the order of their ids, in which a placeholder fills "
    "each gap. Then, with transformers and tiktoken installed: `from transformers import PreTrainedTokenizerFast; "
    "from transformers.convert_slow_tokenizer import TikTokenConverter; PreTrainedTokenizerFast(tokenizer_object="
    "TikTokenConverter(FILE, PATTERN, extra_special_tokens=SPECIAL_TOKENS).converted(), bos_token=BOS, eos_token=EOS)"
    f".save_pretrained(NEW_FOLDER)`. {_ADD_BOS}",
    "sentencepiece": "Convert it once, with transformers, sentencepiece and protobuf installed. Put it alone into a "
    f"FOLDER, as tokenizer.model, and run {_AUTO}. {_ADD_BOS}",
    "transformers": f"Convert it once, from the FOLDER that also has the model's config.json: {_AUTO}.",
}
_NO_LIMIT = 10**9
# The pre-tokenizer that `transformers` 5 builds for a class, whatever tokenizer.json holds.
_CLASS_SPLITS = {"Llama": ["Metaspace"], "GPT2": ["ByteLevel"], "GPTNeoX": ["ByteLevel"], "Roberta": ["ByteLevel"]}


@rule("error", "Download or save the file again, as UTF-8 JSON.", waivable=False)
def unreadable_file(subject: Subject) -> Iterator[Problem]:
    """A file is not JSON, is a Git LFS pointer, or is in the 2.0 format that `transformers` cannot read."""
    for kind, file in subject.spec.files.by_kind.items():
        if file.problem:
            yield Problem(kind, "", f"{file.name} {file.problem}")


@rule("error", "Give the field the type that the message names.", waivable=False)
def wrong_field_type(subject: Subject) -> Iterator[Problem]:
    """A field has the wrong type, such as a string for an id."""
    for name, key, complaint in subject.spec.mistyped:
        yield Problem(name, key, complaint)


@rule("warning", "Delete the line.")
def title_above_json(subject: Subject) -> Iterator[Problem]:
    """A line of text stands above the JSON. tokenmill reads past it; `transformers` fails."""
    for kind, file in subject.spec.files.by_kind.items():
        if file.title:
            yield Problem(kind, "line 1", f"the title {file.title[:60]!r} stands above the JSON")


@rule("error", "Convert it once with `transformers`. The finding has the Python for its kind of file.", waivable=False)
def vocabulary_needs_conversion(subject: Subject) -> Iterator[Problem]:
    """The vocabulary exists only as a SentencePiece model, tekken.json, a tiktoken file, or vocab.json or vocab.txt."""
    files = subject.spec.files
    if files.slow_vocabularies and TOKENIZER not in files.by_kind and not subject.awaits_vocabulary:
        name, form = min(files.slow_vocabularies.items(), key=lambda item: list(_CONVERSIONS).index(item[1]))
        message = f"found {some(files.slow_vocabularies)}, and no {TOKENIZER}"
        yield Problem(name, "", message, remedy=_CONVERSIONS[form])


@rule("warning", _GET_VOCABULARY, waivable=False)
def no_vocabulary(subject: Subject) -> Iterator[Problem]:
    """There is a config and no vocabulary. An error for a run; a note if one is to be trained."""
    files = subject.spec.files
    if TOKENIZER not in files.by_kind and (subject.awaits_vocabulary or not files.slow_vocabularies):
        kind = next(iter(files.by_kind), CONFIG)
        if subject.awaits_vocabulary:
            yield Problem(kind, "", "there is no vocabulary; a run trains one on the corpus", "info")
        else:
            severity: Severity = "error" if subject.for_run else "warning"
            yield Problem(kind, "", "there is no vocabulary, so no text can be encoded", severity)


@rule("error", _GET_VOCABULARY, waivable=False)
def empty_vocabulary(subject: Subject) -> Iterator[Problem]:
    """The model has no entries, so all text encodes to nothing. A note if they are to be trained."""
    if subject.spec.stored and not subject.spec.has_vocabulary:
        if subject.awaits_vocabulary:
            yield Problem(TOKENIZER, "model.vocab", "the vocabulary is empty; a run trains one", "info")
        else:
            yield Problem(TOKENIZER, "model.vocab", "the vocabulary is empty: all text encodes to nothing")


@rule("error", "Restore the file from its source. Merges and vocabulary must come from one training.", waivable=False)
def tokenizer_does_not_load(subject: Subject) -> Iterator[Problem]:
    """`tokenizers` refuses the file: a merge names a missing token, say, or a template leaves out its text."""
    if subject.spec.has_vocabulary and isinstance(subject.spec.loaded, str):
        yield Problem(TOKENIZER, "model", f"`tokenizers` says: {subject.spec.loaded[:300]}")


@rule("warning", "Set it to null, so that other tools do not cut documents.")
def stored_truncation(subject: Subject) -> Iterator[Problem]:
    """tokenizer.json stores a truncation, which cuts documents silently. tokenmill switches it off."""
    if setting := subject.spec.stored.get("truncation"):
        yield Problem(TOKENIZER, "truncation", f"truncation is stored, and is switched off here: {setting}")


@rule("warning", "Set it to null, so that other tools do not pad documents.")
def stored_padding(subject: Subject) -> Iterator[Problem]:
    """tokenizer.json stores a padding. tokenmill switches it off."""
    if setting := subject.spec.stored.get("padding"):
        yield Problem(TOKENIZER, "padding", f"padding is stored, and is switched off here: {setting}")


@rule("warning", "Set it to null, so that other tools give the same ids every time.")
def stored_dropout(subject: Subject) -> Iterator[Problem]:
    """The BPE model has dropout, which makes ids random. tokenmill switches it off."""
    if setting := subject.spec.model.get("dropout"):
        yield Problem(TOKENIZER, "model.dropout", f"BPE dropout is {setting}, and is switched off here")


@rule("warning", "Load the output's tokenizer/ folder, which names the generic class and gives our ids.")
def class_rebuilds_tokenizer(subject: Subject) -> Iterator[Problem]:
    """`transformers` 5 builds this class's own pre-tokenizer, so its ids differ from tokenizer.json's."""
    spec = subject.spec
    name = spec.config.get("tokenizer_class") or ""
    built = _CLASS_SPLITS.get(name.removesuffix("Fast").removesuffix("Tokenizer"))
    stored = spec.step_types("pre_tokenizer")
    if built and spec.has_vocabulary and stored != built:
        yield Problem(
            CONFIG,
            "tokenizer_class",
            f"{name} splits text with {built[0]}, and tokenizer.json with {' + '.join(stored) or 'nothing'}",
        )


@rule("info", "Check that tokenizer.json alone gives the ids that you expect.")
def remote_code(subject: Subject) -> list[Problem]:
    """A config points to Python code for the tokenizer. tokenmill never runs it."""
    seen = []
    for kind in (CONFIG, MODEL):
        code = subject.spec.files.data(kind).get("auto_map")
        if code and (kind == CONFIG or "AutoTokenizer" in str(code)):
            seen.append((kind, "auto_map", str(code)[:100]))
    return grouped(seen, "remote code is named, and is not run")


@rule("info", "Set it to your context length if your training code reads it.")
def unlimited_max_length(subject: Subject) -> Iterator[Problem]:
    """`model_max_length` is a placeholder for "no limit"."""
    length = subject.spec.config.get("model_max_length") or 0
    if length >= _NO_LIMIT:
        yield Problem(CONFIG, "model_max_length", f"model_max_length is {str(length)[:40]}, which means no limit")
