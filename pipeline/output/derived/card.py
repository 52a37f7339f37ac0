"""A pack's dataset card, README.md, which tells `datasets.load_dataset` which files hold the current rows.

Without a card, `load_dataset` would take every Arrow file that it finds, those of earlier snapshots too. A card has
YAML front matter and a Markdown body:

    ---
    configs:
    - config_name: default
      data_files:
      - split: train
        path:
        - train/data-4b96e7a66e6b84af-00000.arrow
    ---
    <!-- tokenmill: begin CHECKSUM -->
    What the pack was made of.
    <!-- tokenmill: end -->

Users write cards too, or edit ours. So an update changes as little as it can. In the front matter, it sets only the
`data_files` of the default config. In the body, it replaces only the part between our two comments, and only if that
still has its checksum.
"""

import json
import re
from typing import Any

import msgspec
import xxhash
import yaml

from pipeline.output.derived.manifest import DerivedManifest
from pipeline.output.padding import padding_for
from pipeline.progress import log

CARD = "README.md"
# The paths of each split's files, relative to the card.
DataFiles = dict[str, list[str]]
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(?P<yaml>(?:.*\n)*?)---[ \t]*(?:\n|\Z)")
# The top-level key `configs`, with the lines that are indented below it or are items of its list.
_CONFIGS = re.compile(r"^configs:.*\n(?:\n*(?:#.*\n)*[ -].*\n)*", re.MULTILINE)
_OUR_SECTION = re.compile(
    r"<!-- tokenmill: begin (?P<checksum>\w+) -->\n(?P<text>.*?)<!-- tokenmill: end -->", re.DOTALL
)


def new_card(manifest: DerivedManifest[Any], data_files: DataFiles) -> bytes:
    return _assemble(_with_data_files("", data_files), f"{_our_section(manifest)}\n", manifest.number, "\n")


def updated_card(card: bytes, manifest: DerivedManifest[Any], data_files: DataFiles, root: str) -> bytes:
    """Return the card with the given data files, and with our description brought up to date if it has that."""
    # A byte order mark is dropped, because it hides the front matter from `datasets`.
    text = card.decode("utf-8-sig", "surrogateescape")
    line_end = "\r\n" if "\r\n" in text else "\n"
    text = text.replace("\r\n", "\n")
    found = _FRONT_MATTER.match(text)
    front_matter = found["yaml"] if found else ""
    body = text[found.end() :] if found else text
    try:
        front_matter = _with_data_files(front_matter, data_files)
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        # `load_dataset` fails on such a card too, so it cannot give the wrong rows.
        reason = str(error).splitlines()[0]
        log.warning("%s/%s was left as it is, because its YAML front matter is not valid: %s", root, CARD, reason)
        return card
    section = _OUR_SECTION.search(body)
    if section and section["checksum"] == _checksum(section["text"]):
        body = body[: section.start()] + _our_section(manifest) + body[section.end() :]
    return _assemble(front_matter, body, manifest.number, line_end)


def _assemble(front_matter: str, body: str, number: int, line_end: str) -> bytes:
    """Join the two halves of a card. The padding that `padding.py` explains goes after the closing `---`."""

    def with_padding(count: int) -> bytes:
        text = f"---\n{front_matter}---{' ' * count}\n{body}"
        return text.replace("\n", line_end).encode("utf-8", "surrogateescape")

    return with_padding(padding_for(len(with_padding(0)), number))


def _with_data_files(front_matter: str, data_files: DataFiles) -> str:
    """Set the default config's data files. Outside of `configs`, the YAML keeps its comments and its layout."""
    metadata = msgspec.convert(yaml.safe_load(front_matter) or {}, dict[Any, Any])
    configs = msgspec.convert(metadata.get("configs") or [], list[dict[str, Any]])
    _default_config(configs)["data_files"] = [{"split": split, "path": paths} for split, paths in data_files.items()]
    metadata["configs"] = configs

    block = _to_yaml({"configs": configs})
    edited, replacements = _CONFIGS.subn(lambda _: block, front_matter, count=1)
    if not replacements:
        edited += block
    # Editing by lines fails on rare layouts, such as a front matter that is one mapping in braces.
    return edited if _parses_to(edited, metadata) else _to_yaml(metadata)


def _default_config(configs: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the config that `load_dataset` takes if it is given no name. One is added if there is none."""
    for config in configs:
        if len(configs) == 1 or config.get("default") or config.get("config_name") == "default":
            return config
    configs.insert(0, {"config_name": "default"})
    return configs[0]


def _to_yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def _parses_to(text: str, expected: object) -> bool:
    try:
        return bool(yaml.safe_load(text) == expected)
    except yaml.YAMLError:
        return False


def _our_section(manifest: DerivedManifest[Any]) -> str:
    text = _description(manifest)
    return f"<!-- tokenmill: begin {_checksum(text)} -->\n{text}<!-- tokenmill: end -->"


def _checksum(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode("utf-8", "surrogateescape"))


def _description(manifest: DerivedManifest[Any]) -> str:
    """Say in Markdown what the pack was made of. The packs of earlier releases lack some of the figures."""
    figures = msgspec.to_builtins(manifest.figures)
    lines = [
        "# Packed training tokens",
        "",
        f"This is snapshot {manifest.number} of a pack made by tokenmill. "
        "Open it with `datasets.load_from_disk` or `datasets.load_dataset`.",
        "",
        "## Splits",
        "",
    ]
    counts = ("documents", "rows", "tokens")
    rows = [[name, *(f"{split[count]:,}" for count in counts)] for name, split in figures["splits"].items()]
    lines += _table(["Split", "Documents", "Rows", "Tokens"], rows)

    lines += ["", "## Sources", ""]
    rows = [
        [origin.name, _code(origin.output), str(origin.snapshot), origin.fingerprint] for origin in manifest.sources
    ]
    lines += _table(["Name", "Output", "Snapshot", "Fingerprint"], rows)

    if manifest.tokenizer:
        lines += [
            "",
            "## Tokenizer",
            "",
            f"The rows were made with {_code(manifest.tokenizer)}, saved in `tokenizer/`.",
        ]

    lines += ["", "## Filters", ""]
    rows = [[reason, f"{count:,}"] for reason, count in figures.get("removed", {}).items() if count]
    lines += _table(["Reason", "Documents left out"], rows) if rows else ["No document was left out."]

    lines += ["", "## Settings", "", "```json", json.dumps(manifest.settings, indent=1).replace("<", "\\u003c"), "```"]
    return "\n".join([*lines, ""])


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows]]


def _code(text: str) -> str:
    """Show a user's path as code. Characters that could end the span, the cell or our section become `?`."""
    return "`" + re.sub(r"[`|<\r\n]", "?", text) + "`"
