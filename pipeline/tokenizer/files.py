"""Find a tokenizer's files, and read them as JSON.

A tokenizer can be a folder, a single file, a repository on the Hugging Face Hub, or one of our presets. Each file is
filed under its *kind*, which is the name that such a file usually has, such as "tokenizer.json". A file with another
name is recognized by its content.

A damaged file raises no error here. Its `problem` is recorded, so that validation can report all faults in one go.
Only JSON and Jinja files are fetched from the Hub, and no code that comes with a tokenizer is ever run.
"""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pipeline.config import CONF_DIR
from pipeline.errors import ConfigError, TokenizerError, some
from pipeline.remote import retry_on_rate_limit

Json = dict[str, Any]

# The kinds of file.
TOKENIZER = "tokenizer.json"  # the vocabulary, the added tokens and the steps
CONFIG = "tokenizer_config.json"  # the roles, and settings for `transformers`
SPECIAL_MAP = "special_tokens_map.json"  # an older home of the roles
ADDED = "added_tokens.json"  # an older list of the added tokens' ids
MODEL = "config.json"  # the language model's settings, with `vocab_size` and the ids of some roles
GENERATION = "generation_config.json"  # the ids that start and stop generation
KINDS = (TOKENIZER, CONFIG, SPECIAL_MAP, ADDED, MODEL, GENERATION)

# The file of the default chat template, and the folder of any others.
CHAT_TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"
# The roles of special tokens. A config assigns one with a key such as `eos_token`.
ROLES = ("bos", "eos", "unk", "pad", "sep", "cls", "mask")
# A larger file is not read. Real tokenizers are far smaller, so it is more likely a model's weights.
MAX_FILE_BYTES = 256 << 20

# A repository's id, such as "gpt2" or "openai-community/gpt2".
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# The names of files that hold a vocabulary in another format than tokenizer.json.
_OTHER_VOCABULARY = re.compile(r"(\.model(\.v\d\w*)?|\.tiktoken|tekken.*\.json|vocab\.json|merges\.txt|vocab\.txt)$")
# A line of a tiktoken file: a token in base64, and its rank.
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
# A line of text above the opening brace, as is left when JSON is copied from a web page with its heading.
_TITLE = re.compile(r'\s*([^\s{\["][^\r\n{]*)[\r\n]\s*(?=\{)')
# Keys that show a file to be a tokenizer_config.json.
_CONFIG_KEYS = {
    "added_tokens_decoder",
    "additional_special_tokens",
    "model_max_length",
    "tokenizer_class",
    *(f"{role}_token" for role in ROLES),
}


@dataclass(frozen=True)
class File:
    """One JSON file of a tokenizer."""

    name: str
    data: Json  # empty if the file could not be read
    problem: str | None = None  # why it could not, as the rest of a sentence that starts with the file's name
    title: str | None = None  # a line of text above the JSON, which was skipped


class NewToken(NamedTuple):
    """A token that we have appended to a pretrained tokenizer."""

    id: int
    token: str
    pieces: list[int]  # the ids that the pretrained tokenizer gives the same text


@dataclass(frozen=True)
class Files:
    """Everything that a spec is built from."""

    origin: str  # the path, Hub id or preset that the user gave
    by_kind: dict[str, File]
    # The vocabularies that are not a tokenizer.json, and so need converting: the format of each, by file name.
    unconverted_vocabularies: dict[str, str] = field(default_factory=dict)
    # The source of each chat template, by its path in the folder.
    templates: dict[str, str] = field(default_factory=dict)
    # The tokens that the user's settings assign to roles, by role. They override the files.
    chosen_roles: dict[str, str] = field(default_factory=dict)
    # The tokens that we have appended to the tokenizer.json, in order of id.
    new_tokens: list[NewToken] = field(default_factory=list)

    def data(self, kind: str) -> Json:
        """Return the content of the file of this kind, which is empty if the file is absent or unreadable."""
        return self.by_kind[kind].data if kind in self.by_kind else {}

    def name(self, kind: str) -> str:
        """Return the real name of the file of this kind, or its usual name if it is absent."""
        return self.by_kind[kind].name if kind in self.by_kind else kind


def read_files(location: str, revision: str | None = None) -> Files:
    """Read a tokenizer from a folder, a single file or a Hub repository. `revision` applies only to the last."""
    path = Path(location).expanduser()
    if path.is_dir():
        return _read_folder(path, location)
    if path.is_file():
        return _read_single_file(path, location)
    if location in _preset_paths():
        raise TokenizerError(f"{location} is a preset, not a path.", f"Write tokenizer={location}.")
    if _HUB_ID.fullmatch(location) and not location.endswith((".json", ".model")):
        return _read_folder(_download(location, revision), location)
    raise TokenizerError(
        f"The tokenizer {location} does not exist.",
        "Give a folder, a JSON file, or a Hub id such as openai-community/gpt2.",
    )


def read_preset(name: str | None) -> Files:
    """Read one of the tokenizers in conf/presets, with its chat template if it has one."""
    presets = _preset_paths()
    if name not in presets:
        raise ConfigError(
            f"There is no tokenizer preset named {name}.", f"Choose one of {', '.join(presets)}, or set tokenizer.path."
        )
    template = presets[name].with_suffix(".jinja")
    templates = {CHAT_TEMPLATE: template.read_text("utf-8")} if template.exists() else {}
    return replace(_read_single_file(presets[name], origin=name), templates=templates)


def _preset_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONF_DIR / "presets").glob("*.json"))}


def downloaded_folder(repo: str) -> Path | None:
    """Return the folder in which the Hub's cache has a repository's main branch, or None. It uses no network."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        file = try_to_load_from_cache(repo, TOKENIZER)
    except HFValidationError:
        return None
    return Path(file).parent if isinstance(file, str) else None


def _download(repo: str, revision: str | None) -> Path:
    """Fetch a repository's tokenizer files into the Hub's cache, and return their folder."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    patterns = [*KINDS, CHAT_TEMPLATE, f"{NAMED_TEMPLATES}/*.jinja"]
    try:
        with disable_progress_bars():
            folder = retry_on_rate_limit(lambda: snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub client passes on its HTTP library's errors
        lines = str(error).strip().splitlines()
        reason = lines[0][:200] if lines else type(error).__name__
        raise TokenizerError(
            f"The tokenizer {repo} is not a local path, and could not be fetched from the Hub: {reason}",
            "Check the name, tokenizer.revision, your network and HF_TOKEN, or give a local folder.",
        ) from None
    return Path(folder)


def _read_folder(folder: Path, origin: str) -> Files:
    # Names are compared in lower case, so that Tokenizer.JSON is found too.
    paths = {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_file()}
    by_kind = {kind: _read_json(paths[kind]) for kind in KINDS if kind in paths}
    unconverted = {path.name: _format_of(path) for name, path in paths.items() if _OTHER_VOCABULARY.search(name)}

    # Without a tokenizer.json, the folder may hold it or its config under another name.
    if TOKENIZER not in by_kind:
        other_files = []
        for name, path in paths.items():
            if name.endswith(".json") and name not in KINDS and path.name not in unconverted:
                other_files.append(_read_json(path))
        for kind in (TOKENIZER, CONFIG):
            if kind not in by_kind and (file := _find_by_content(other_files, kind, origin)):
                by_kind[kind] = file

    if not by_kind and not unconverted:
        raise TokenizerError(
            f"{origin} holds no tokenizer files.", f"Give a folder that has {TOKENIZER} or {CONFIG} directly inside it."
        )

    template_paths = {CHAT_TEMPLATE: paths[CHAT_TEMPLATE]} if CHAT_TEMPLATE in paths else {}
    for path in sorted(folder.glob(f"{NAMED_TEMPLATES}/*.jinja")):
        template_paths[f"{NAMED_TEMPLATES}/{path.name}"] = path
    templates = {name: path.read_text("utf-8", "replace") for name, path in template_paths.items()}
    return Files(origin, by_kind, unconverted, templates)


def _find_by_content(files: list[File], kind: str, origin: str) -> File | None:
    """Return the file whose content is of this kind, if there is one. Several are an error."""
    matches = [file for file in files if _kind_of(file.data) == kind]
    if len(matches) > 1:
        names = some(file.name for file in matches)
        raise TokenizerError(f"{origin} holds several tokenizers: {names}.", "Give the path of the file to use.")
    return matches[0] if matches else None


def _read_single_file(path: Path, origin: str) -> Files:
    file = _read_json(path)
    kind = _kind_of(file.data)
    if kind is None and path.name in KINDS:
        kind = path.name
    if kind is not None:
        return Files(origin, {kind: file})

    # Tekken is the format of Mistral's own tokenizer files.
    looks_like_tekken = {"config", "vocab"} <= file.data.keys()
    if looks_like_tekken or _OTHER_VOCABULARY.search(path.name.lower()):
        # A file that got here by its name is Tekken too if it has that format's settings, even without a "vocab".
        has_tekken_settings = "config" in file.data
        vocabulary_format = "tekken" if has_tekken_settings else _format_of(path)
        return Files(origin, {}, {path.name: vocabulary_format})

    if file.problem is None:
        file = File(file.name, {}, f"is JSON, but not a tokenizer file (its keys: {some(file.data) or 'none'})")
    return Files(origin, {TOKENIZER: file})


def _kind_of(data: Json) -> str | None:
    """Return the kind of file that this content belongs to, judging by its keys."""
    keys = data.keys()
    if isinstance(data.get("model"), dict) or {"model", "added_tokens"} <= keys:
        return TOKENIZER
    if keys & _CONFIG_KEYS and "model_type" not in keys:
        return CONFIG
    if keys & {"model_type", "architectures", "vocab_size"}:
        return MODEL
    if keys & {"bos_token_id", "eos_token_id", "pad_token_id"}:
        return GENERATION
    # A vocab.json also maps tokens to ids, but its ids start at 0.
    if data and all(type(value) is int and value > 0 for value in data.values()):
        return ADDED
    return None


def _format_of(path: Path) -> str:
    """Return the format of a vocabulary that needs converting, so that validation can say how to convert it."""
    if path.suffix.lower() in (".json", ".txt"):
        return "tekken" if "tekken" in path.name.lower() else "transformers"
    # A tokenizer.model is usually a SentencePiece model, but Llama 3's is a tiktoken file.
    with path.open("rb") as file:
        is_tiktoken = path.suffix == ".tiktoken" or _TIKTOKEN_LINE.match(file.read(200))
    return "tiktoken" if is_tiktoken else "sentencepiece"


def _read_json(path: Path) -> File:
    """Read a file that should hold a JSON object. If it does not, the result's `problem` says why."""
    if path.stat().st_size > MAX_FILE_BYTES:
        return File(path.name, {}, f"is larger than the limit of {MAX_FILE_BYTES >> 20} MB")
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        return File(path.name, {}, f"is not UTF-8 text (byte {error.start}); it may be UTF-16 or binary")
    if text.startswith("version https://git-lfs"):
        return File(path.name, {}, "is a Git LFS pointer, not the file: run `git lfs pull`")
    title = _TITLE.match(text)
    if title:
        # Leave empty lines in its place, so that a syntax error is reported on its real line.
        text = "\n" * title[0].count("\n") + text[title.end() :]
    try:
        data = _parse(text)
    except (ValueError, RecursionError) as error:
        return File(path.name, {}, f"is not valid JSON: {error}")
    if not isinstance(data, dict):
        return File(path.name, {}, f"holds a JSON {type(data).__name__}, not an object")
    return File(path.name, data, title=title[1] if title else None)


def _parse(text: str) -> Any:
    try:
        return _parse_all_but_merges(text)
    except msgspec.DecodeError:
        # Python's parser accepts the NaN and Infinity that Python writes into configs, and its errors name the line.
        data = json.loads(text)
        # It also accepts a lone surrogate. Encoding raises for that here, and not later, deep inside an engine.
        msgspec.json.encode(data)
        return data


def _parse_all_but_merges(text: str) -> Any:
    """Parse JSON, but leave `model.merges` as raw JSON, if it is there. `merges.py` says why."""
    try:
        raw_fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        raw_model = msgspec.json.decode(raw_fields["model"], type=dict[str, msgspec.Raw])
        # Formatting removes the indentation, and makes a copy that does not keep the whole file in memory.
        merges = msgspec.Raw(msgspec.json.format(raw_model["merges"], indent=-1))
    except (msgspec.ValidationError, KeyError):
        return msgspec.json.decode(text)
    model = _parse_fields(raw_model, known={"merges": merges})
    return _parse_fields(raw_fields, known={"model": model})


def _parse_fields(raw_fields: dict[str, msgspec.Raw], known: Json) -> Json:
    """Parse the value of each field, apart from those that are `known`. The fields keep their order."""
    fields = {}
    for key, raw in raw_fields.items():
        fields[key] = known[key] if key in known else msgspec.json.decode(raw)
    return fields
