"""The tokenizer that goes with a pack or an export.

A trainer saves its tokenizer with each checkpoint, and the model is served with that. If the trainer loaded the base
model's tokenizer, the checkpoint would get the base model's chat template, whichever one had laid out the rows. So a
pack carries the tokenizer of its rows, copied from the output.

An export for nanotron names its tokenizer in each part. nanotron passes that name to `AutoTokenizer`, and blends only
datasets in which it is the same. So the name must not depend on where the output or the export lies.
"""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from pipeline.errors import TokenizerError
from pipeline.output.recipe import digest
from pipeline.output.snapshot import Snapshot
from pipeline.tokenizer.files import CHAT_TEMPLATE, CONFIG, NAMED_TEMPLATES, TOKENIZER, downloaded_folder, read_files
from pipeline.tokenizer.spec import Spec

_TEMPLATE_ENTRY = "chat.template"
_CONFIG_PATH = f"tokenizer/{CONFIG}"
_NAMED_TEMPLATES_FOLDER = f"tokenizer/{NAMED_TEMPLATES}/"


def tokenizer_digest(snapshot: Snapshot) -> str:
    """Hash the tokenizer's files. They can change while the rows stay the same, and the pack must then follow."""
    files = snapshot.manifest.files
    return digest({name: files[name].checksum for name in files if name.startswith("tokenizer/")})[:16]


def tokenizer_files(snapshot: Snapshot) -> dict[str, bytes]:
    """Return the files of the pack's `tokenizer/`, by their paths in the pack.

    A tokenizer may have several named templates. If `chat.template` chose one of those, it becomes the only one.
    """
    files = snapshot.tokenizer_files()
    config = msgspec.json.decode(files[_CONFIG_PATH])
    named = [content.decode() for path, content in files.items() if path.startswith(_NAMED_TEMPLATES_FOLDER)]
    if isinstance(config.get("chat_template"), list):
        named += [str(item.get("template")) for item in config["chat_template"] if isinstance(item, dict)]
    # The recipe has the hash of the list of the templates that were used.
    used = snapshot.manifest.recipe.entries.get(_TEMPLATE_ENTRY)
    chosen = next((template for template in named if digest([template]) == used), None)
    if chosen is None:
        return files
    files = {path: content for path, content in files.items() if not path.startswith(_NAMED_TEMPLATES_FOLDER)}
    config.pop("chat_template", None)
    files[_CONFIG_PATH] = msgspec.json.format(msgspec.json.encode(config))
    files[f"tokenizer/{CHAT_TEMPLATE}"] = chosen.encode()
    return files


class NamedTokenizer(NamedTuple):
    """What an export calls its tokenizer, and the files that it must carry for that name to load, by their paths."""

    name: str
    files: dict[str, bytes]


def name_tokenizer(snapshot: Snapshot) -> NamedTokenizer:
    """Name the tokenizer by its origin if it can be loaded from there, and otherwise by a folder in the export.

    That folder is named after the tokenizer's content, so that two exports agree only if their tokenizers do.
    """
    if origin := _loadable_origin(snapshot):
        return NamedTokenizer(origin, {})
    folder = f"tokenizer-{snapshot.manifest.recipe.entries['tokenizer']:.12}"
    files = {path.replace("tokenizer", folder, 1): content for path, content in tokenizer_files(snapshot).items()}
    return NamedTokenizer(folder, files)


def _loadable_origin(snapshot: Snapshot) -> str | None:
    """Return the origin as a Hub id or an absolute path, if `AutoTokenizer` would find the rows' vocabulary there.

    The origin is only what the user once typed. A folder may have changed since, and the vocabulary may have been
    trained, extended, borrowed or taken from another revision. So the files are compared, without asking the Hub.
    """
    name = snapshot.manifest.tokenizer.origin
    path = Path(name).expanduser()
    if path.is_dir():
        name = os.path.abspath(path)
    folder = path if path.is_dir() else downloaded_folder(name)
    if folder is None or not (folder / TOKENIZER).is_file():
        return None
    # nanotron reads the name from one line, up to a `|`.
    if "|" in name or "\n" in name:
        return None
    try:
        vocabulary = Spec.merge(read_files(str(folder))).vocab
    except TokenizerError:
        return None
    return name if vocabulary == snapshot.spec().vocab else None
