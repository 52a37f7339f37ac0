"""The `tokenizer/` folder of a pack.

A trainer saves its tokenizer with each checkpoint, and the model is served with that. If the trainer loaded the base
model's tokenizer, the checkpoint would get the base model's chat template, whichever one had laid out the rows. So a
pack carries the tokenizer of its rows, copied from the output.
"""

import msgspec

from pipeline.output.recipe import digest
from pipeline.output.snapshot import Snapshot
from pipeline.tokenizer.files import CHAT_TEMPLATE, CONFIG, NAMED_TEMPLATES

_TEMPLATE_ENTRY = "chat.template"
_CONFIG = f"tokenizer/{CONFIG}"
_NAMED = f"tokenizer/{NAMED_TEMPLATES}/"


def tokenizer_digest(snapshot: Snapshot) -> str:
    """Hash the tokenizer's files. They can change while the rows stay the same, and the pack must then follow."""
    files = snapshot.manifest.files
    return digest({name: files[name].checksum for name in files if name.startswith("tokenizer/")})[:16]


def tokenizer_files(snapshot: Snapshot) -> dict[str, bytes]:
    """Return the files of the pack's `tokenizer/`, by their paths in the pack.

    A tokenizer may have several named templates. If `chat.template` chose one of those, it becomes the only one.
    """
    files = snapshot.tokenizer_files()
    config = msgspec.json.decode(files[_CONFIG])
    named = [content.decode() for path, content in files.items() if path.startswith(_NAMED)]
    if isinstance(config.get("chat_template"), list):
        named += [str(item.get("template")) for item in config["chat_template"] if isinstance(item, dict)]
    # The recipe has the hash of the list of the templates that were used.
    used = snapshot.manifest.recipe.entries.get(_TEMPLATE_ENTRY)
    chosen = next((template for template in named if digest([template]) == used), None)
    if chosen is None:
        return files
    files = {path: content for path, content in files.items() if not path.startswith(_NAMED)}
    config.pop("chat_template", None)
    files[_CONFIG] = msgspec.json.format(msgspec.json.encode(config))
    files[f"tokenizer/{CHAT_TEMPLATE}"] = chosen.encode()
    return files
