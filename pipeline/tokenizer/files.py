"""Find a tokenizer's JSON files and read them. No code of the tokenizer's is ever fetched or run."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from pipeline.config import CONF_DIR
from pipeline.errors import ConfigError, TokenizerError, some
from pipeline.remote import patiently

Json = dict[str, Any]
TOKENIZER = "tokenizer.json"
CONFIG = "tokenizer_config.json"
SPECIAL_MAP = "special_tokens_map.json"
ADDED = "added_tokens.json"
MODEL = "config.json"
GENERATION = "generation_config.json"
KINDS = (TOKENIZER, CONFIG, SPECIAL_MAP, ADDED, MODEL, GENERATION)
CHAT_TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"
ROLES = ("bos", "eos", "unk", "pad", "sep", "cls", "mask")
MAX_FILE_BYTES = 256 << 20
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# Files that hold a vocabulary in another form than tokenizer.json.
_SLOW_VOCABULARIES = re.compile(r"(\.model(\.v\d\w*)?|\.tiktoken|tekken.*\.json|vocab\.json|merges\.txt|vocab\.txt)$")
_RANKS = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")


@dataclass(frozen=True)
class File:
    """One JSON file. `data` is empty and `problem` says why, if it could not be read."""

    name: str
    data: Json
    problem: str | None = None
    title: str | None = None


@dataclass(frozen=True)
class Files:
    """A tokenizer's files by kind, which is the name that such a file usually has. `templates` are by path.

    `slow_vocabularies` has the form of each file that needs conversion, by its name.
    """

    origin: str
    by_kind: dict[str, File]
    slow_vocabularies: dict[str, str] = field(default_factory=dict)
    templates: dict[str, str] = field(default_factory=dict)
    chosen_roles: dict[str, str] = field(default_factory=dict)

    def data(self, kind: str) -> Json:
        return self.by_kind[kind].data if kind in self.by_kind else {}

    def name(self, kind: str) -> str:
        return self.by_kind[kind].name if kind in self.by_kind else kind


def read_preset(name: str | None) -> Files:
    presets = {path.stem: path for path in sorted((CONF_DIR / "presets").glob("*.json"))}
    if name not in presets:
        raise ConfigError(
            f"There is no tokenizer preset named {name}.", f"Choose one of {', '.join(presets)}, or set tokenizer.path."
        )
    template = presets[name].with_suffix(".jinja")
    templates = {CHAT_TEMPLATE: template.read_text("utf-8")} if template.exists() else {}
    return replace(_read_one(presets[name], origin=name), templates=templates)


def read_files(location: str, revision: str | None = None) -> Files:
    """Read a folder, a single file or a Hub repository."""
    path = Path(location).expanduser()
    if path.is_dir():
        return _read_folder(path, location)
    if path.is_file():
        return _read_one(path, location)
    if any(location == preset.stem for preset in (CONF_DIR / "presets").glob("*.json")):
        raise TokenizerError(f"{location} is a preset, not a path.", f"Write tokenizer={location}.")
    if _HUB_ID.fullmatch(location) and not location.endswith((".json", ".model")):
        return _read_folder(_download(location, revision), location)
    raise TokenizerError(
        f"The tokenizer {location} does not exist.",
        "Give a folder, a JSON file, or a Hub id such as openai-community/gpt2.",
    )


def _download(repo: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            patterns = [*KINDS, CHAT_TEMPLATE, f"{NAMED_TEMPLATES}/*.jinja"]
            folder = patiently(lambda: snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub client passes on its HTTP library's errors
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        raise TokenizerError(
            f"The tokenizer {repo} is not a local path, and could not be fetched from the Hub: {reason}",
            "Check the name, tokenizer.revision, your network and HF_TOKEN, or give a local folder.",
        ) from None
    return Path(folder)


def _read_folder(folder: Path, origin: str) -> Files:
    present = {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_file()}
    found = {kind: _read_json(present[kind]) for kind in KINDS if kind in present}
    slow = {path.name: _form_of(path) for name, path in present.items() if _SLOW_VOCABULARIES.search(name)}
    if TOKENIZER not in found:
        renamed = [
            _read_json(path)
            for name, path in present.items()
            if name.endswith(".json") and name not in KINDS and path.name not in slow
        ]
        for kind in (TOKENIZER, CONFIG):
            matches = [file for file in renamed if _kind_of(file.data) == kind]
            if kind not in found and len(matches) > 1:
                names = some(file.name for file in matches)
                raise TokenizerError(f"{origin} holds several tokenizers: {names}.", "Name the file to use.")
            if matches:
                found.setdefault(kind, matches[0])
    if not found and not slow:
        raise TokenizerError(
            f"{origin} holds no tokenizer files.", f"Expected {TOKENIZER} or {CONFIG} directly inside it."
        )
    templates = {CHAT_TEMPLATE: present[CHAT_TEMPLATE]} if CHAT_TEMPLATE in present else {}
    templates |= {f"{NAMED_TEMPLATES}/{path.name}": path for path in sorted(folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))}
    return Files(origin, found, slow, {name: path.read_text("utf-8", "replace") for name, path in templates.items()})


def _read_one(path: Path, origin: str) -> Files:
    file = _read_json(path)
    kind = _kind_of(file.data) or (path.name if path.name in KINDS else None)
    if kind is None and (_SLOW_VOCABULARIES.search(path.name.lower()) or {"config", "vocab"} <= file.data.keys()):
        return Files(origin, {}, {path.name: "tekken" if "config" in file.data else _form_of(path)})
    if kind is None and file.problem is None:
        file = File(file.name, {}, f"is JSON, but not a tokenizer file (its keys: {some(file.data) or 'none'})")
    return Files(origin, {kind or TOKENIZER: file})


def _form_of(path: Path) -> str:
    if path.suffix.lower() in (".json", ".txt"):
        return "tekken" if "tekken" in path.name.lower() else "transformers"
    with path.open("rb") as file:
        return "tiktoken" if path.suffix == ".tiktoken" or _RANKS.match(file.read(200)) else "sentencepiece"


def _kind_of(data: Json) -> str | None:
    role_keys = {f"{role}_token" for role in ROLES} | {"additional_special_tokens"}
    if isinstance(data.get("model"), dict) or {"model", "added_tokens"} <= data.keys():
        return TOKENIZER
    if data.keys() & {"added_tokens_decoder", "tokenizer_class", "model_max_length", *role_keys}:
        return CONFIG if "model_type" not in data else MODEL
    if data.keys() & {"model_type", "architectures", "vocab_size"}:
        return MODEL
    if data.keys() & {"bos_token_id", "eos_token_id", "pad_token_id"}:
        return GENERATION
    # A vocab.json has the same shape, and its ids start at 0.
    if data and all(type(value) is int and value > 0 for value in data.values()):
        return ADDED
    return None


def _read_json(path: Path) -> File:
    if path.stat().st_size > MAX_FILE_BYTES:
        return File(path.name, {}, f"is larger than the limit of {MAX_FILE_BYTES >> 20} MB")
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        return File(path.name, {}, f"is not UTF-8 text (byte {error.start}); it may be UTF-16 or binary")
    if text.startswith("version https://git-lfs"):
        return File(path.name, {}, "is a Git LFS pointer, not the file: run `git lfs pull`")
    title = re.match(r'\s*([^\s{\["][^\r\n{]*)[\r\n]\s*(?=\{)', text)
    if title:  # keep the line count, so that a syntax error is reported on its real line
        text = "\n" * title[0].count("\n") + text[title.end() :]
    try:
        data = _parse(text)
    except (ValueError, RecursionError) as error:
        return File(path.name, {}, f"is not valid JSON: {error}")
    if not isinstance(data, dict):
        return File(path.name, {}, f"holds a JSON {type(data).__name__}, not an object")
    return File(path.name, data, title=title[1] if title else None)


def _without_parsing_merges(text: str) -> Any:
    try:
        top = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        model = msgspec.json.decode(top["model"], type=dict[str, msgspec.Raw])
        merges = msgspec.Raw(msgspec.json.format(model["merges"], indent=-1))
    except (msgspec.ValidationError, KeyError):
        return msgspec.json.decode(text)
    parsed = {key: merges if key == "merges" else msgspec.json.decode(value) for key, value in model.items()}
    return {key: parsed if key == "model" else msgspec.json.decode(value) for key, value in top.items()}


def _parse(text: str) -> Any:
    try:
        return _without_parsing_merges(text)
    except msgspec.DecodeError:
        # Python writes NaN and Infinity into config files, and its errors name the line.
        data = json.loads(text)
        msgspec.json.encode(data)  # a lone surrogate raises here, and not deep inside an engine
        return data
