"""Choose the chat template of a run, and say what of it belongs to the recipe."""

from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from pipeline.chat.answers import AnswerFinder
from pipeline.chat.conversations import Conversation
from pipeline.chat.sandbox import Template
from pipeline.config import ChatConfig
from pipeline.errors import ConfigError, TokenizerError, some
from pipeline.tokenizer.files import CHAT_TEMPLATE
from pipeline.tokenizer.spec import Spec

NO_TEMPLATE = "none"
_DEFAULT = "default"
_TOOL_USE = "tool_use"
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class ChatFormat:
    """`sources` has a template's name and text for plain conversations, and last for those with tools."""

    sources: tuple[tuple[str, str], ...]
    variables: dict[str, Any]
    today: str
    train_on: str

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("finders", "_switched")}

    @cached_property
    def finders(self) -> list[AnswerFinder]:
        today = date.fromisoformat(self.today)
        return [AnswerFinder(Template(name, source, self.variables, today), {}) for name, source in self.sources]

    @cached_property
    def _switched(self) -> dict[object, AnswerFinder]:
        return {}

    def finder_for(self, talk: Conversation) -> AnswerFinder:
        """A record's own switches, such as `enable_thinking`, can change an answer's header."""
        finder = self.finders[-1 if talk.tools else 0]
        if not (switches := {name: value for name, value in talk.variables.items() if isinstance(value, bool)}):
            return finder
        key = (finder, *switches.items())
        return self._switched.get(key) or self._switched.setdefault(key, AnswerFinder(finder.template, switches))

    def recipe(self) -> dict[str, str]:
        sources = [source for _, source in self.sources]
        used = {name: value for name, value in self.variables.items() if any(name in source for source in sources)}
        return {
            "chat.template": xxhash.xxh3_128_hexdigest(msgspec.json.encode(sources)),
            "chat.variables": msgspec.json.encode(used, order="sorted").decode(),
            **({"chat.date": self.today} if any("strftime_now" in source for source in sources) else {}),
        }


def _own_templates(spec: Spec) -> dict[str, str]:
    """Any template file replaces all those of tokenizer_config.json."""
    if spec.files.templates:
        return {
            _DEFAULT if path == CHAT_TEMPLATE else Path(path).stem: text for path, text in spec.files.templates.items()
        }
    stored = spec.config.get("chat_template")
    if isinstance(stored, list):
        return {str(item.get("name")): str(item.get("template")) for item in stored if isinstance(item, dict)}
    return {_DEFAULT: stored} if isinstance(stored, str) and stored else {}


def _read(path: Path) -> str:
    if path.stat().st_size > _MOST_BYTES:
        raise ConfigError(f"chat.template={path} is larger than 1 MB.", "Give the Jinja template alone.")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"chat.template={path} is not UTF-8 text.", "Save it as UTF-8.") from None


def choose_format(spec: Spec, options: ChatConfig, saved_date: object) -> ChatFormat | None:
    """None if there is no template. A refresh keeps the date of the first run, or every row would change daily."""
    own = _own_templates(spec)
    chosen = options.template
    if chosen == NO_TEMPLATE or (chosen is None and not own):
        return None
    if chosen is None or chosen in own:
        names = [chosen] if chosen else [_DEFAULT, *([_TOOL_USE] if _TOOL_USE in own else [])]
        if names[0] not in own:
            raise TokenizerError(
                f"{spec.files.origin} has no default chat template.", f"Set chat.template to one of: {some(own)}."
            )
        sources = tuple((f"{name} of {spec.files.origin}", own[name]) for name in names)
    elif (path := Path(chosen).expanduser()).is_file():
        sources = ((chosen, _read(path)),)
    else:
        raise ConfigError(
            f"chat.template={chosen[:80]} is neither a file nor a template of {spec.files.origin}.",
            f"Give a .jinja file{', or one of: ' + some(own) if own else ''}.",
        )
    tokens = spec.named_tokens | {f"{name}_token": role.token for name, role in spec.roles.items()}
    today = options.date or (saved_date if isinstance(saved_date, str) else date.today().isoformat())
    return ChatFormat(sources, tokens | dict(options.variables), today, options.train_on)


def with_template_of(spec: Spec, options: ChatConfig) -> Spec:
    """A template from a file is saved with the tokenizer, so that a model is served as it was trained."""
    chosen = options.template
    if chosen in (None, NO_TEMPLATE, *_own_templates(spec)) or not (path := Path(str(chosen)).expanduser()).is_file():
        return spec
    return replace(spec, files=replace(spec.files, templates={CHAT_TEMPLATE: _read(path)}))
