"""Choose the chat template of a run, and collect all else that decides the text which it writes.

`chat.template` may be `none`, the name of one of the tokenizer's templates, or a file. If it is not set, the choice is
that of `transformers`: the tokenizer's `default` template, or its `tool_use` template for a conversation with tools.

The template, the variables that it reads and the date that it prints all go into the output's *recipe*: the settings
that must stay the same for a later run to reuse the rows.
"""

from dataclasses import dataclass, fields, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from pipeline.config import ChatConfig
from pipeline.encode.chat.answers import AnswerFinder
from pipeline.encode.chat.conversations import Conversation
from pipeline.encode.chat.tracing import Template
from pipeline.errors import ConfigError, TokenizerError, some
from pipeline.tokenizer.files import CHAT_TEMPLATE
from pipeline.tokenizer.spec import Spec

# The value of `chat.template` that turns templates off.
NO_TEMPLATE = "none"
# The names that `transformers` gives to a tokenizer's templates.
_DEFAULT = "default"
_TOOL_USE = "tool_use"
# Real templates have some kilobytes. A larger file is something else, such as a tokenizer.json.
_MAX_TEMPLATE_BYTES = 1 << 20


class TemplateSource(NamedTuple):
    name: str  # what error messages call the template
    text: str


@dataclass(frozen=True)
class ChatFormat:
    """The templates of a run with their settings. Each process compiles them when it first needs them."""

    # One template for all conversations, or two: one for those without tools, then one for those with tools.
    sources: tuple[TemplateSource, ...]
    variables: dict[str, Any]  # the special tokens, such as `bos_token`, and `chat.variables`
    today: str  # the date that a template prints, as YYYY-MM-DD
    train_on: str  # `chat.train_on`, for validation: with "all", a template need not show where its answers are

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached finders, since compiled templates cannot be pickled."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def finders(self) -> list[AnswerFinder]:
        """An answer finder for each of `sources`."""
        today = date.fromisoformat(self.today)
        templates = (Template(source.name, source.text, self.variables, today) for source in self.sources)
        return [AnswerFinder(template, {}) for template in templates]

    @cached_property
    def _finders_by_switches(self) -> dict[object, AnswerFinder]:
        return {}

    def finder_for(self, conversation: Conversation) -> AnswerFinder:
        """Return the finder for a conversation.

        A record's *switches* are its variables that choose among the template's modes: a boolean such as
        `enable_thinking`, or a string that the template's code spells out. They can change how an answer is written,
        so the template is probed again for each combination of them.
        """
        finder_for_tools = self.finders[-1]  # with one template, this is also the first
        finder = finder_for_tools if conversation.tools else self.finders[0]
        switches = {}
        for name, value in conversation.variables.items():
            if isinstance(value, bool) or (isinstance(value, str) and value in finder.template.constants):
                switches[name] = value
        if not switches:
            return finder
        key = (finder, *switches.items())
        if key not in self._finders_by_switches:
            self._finders_by_switches[key] = AnswerFinder(finder.template, switches)
        return self._finders_by_switches[key]

    def recipe(self) -> dict[str, str]:
        """Return the entries for the recipe. A variable or a date that no template mentions is left out."""
        texts = [source.text for source in self.sources]

        def is_mentioned(name: str) -> bool:
            return any(name in text for text in texts)

        used_variables = {name: value for name, value in self.variables.items() if is_mentioned(name)}
        entries = {
            "chat.template": xxhash.xxh3_128_hexdigest(msgspec.json.encode(texts)),
            "chat.variables": msgspec.json.encode(used_variables, order="sorted").decode(),
        }
        if is_mentioned("strftime_now"):
            entries["chat.date"] = self.today
        return entries


def choose_format(spec: Spec, options: ChatConfig, saved_date: object) -> ChatFormat | None:
    """Return the format for a run, or None if there is no template.

    `saved_date` is the date in an existing output's recipe, if any. A later run into that output keeps it, or the
    rows of a template that prints the date would change daily.
    """
    sources = _choose_sources(spec, options.template)
    if not sources:
        return None
    role_tokens = {f"{name}_token": role.token for name, role in spec.roles.items()}
    variables = spec.named_tokens | role_tokens | dict(options.variables)
    default_date = saved_date if isinstance(saved_date, str) else date.today().isoformat()
    return ChatFormat(sources, variables, options.date or default_date, options.train_on)


def with_template_of(spec: Spec, options: ChatConfig) -> Spec:
    """If `chat.template` names a file, return the tokenizer with that as its only template, and else unchanged.

    The output saves this tokenizer, so the model is served with the template that it was trained with.
    """
    chosen = options.template
    if chosen is None or chosen == NO_TEMPLATE or chosen in _tokenizer_templates(spec):
        return spec
    path = Path(chosen).expanduser()
    if not path.is_file():
        return spec  # `choose_format` reports that
    return replace(spec, files=replace(spec.files, templates={CHAT_TEMPLATE: _read_template_file(path)}))


def _choose_sources(spec: Spec, chosen: str | None) -> tuple[TemplateSource, ...]:
    """Return the templates that the value of `chat.template` stands for."""
    available = _tokenizer_templates(spec)
    origin = spec.files.origin
    if chosen == NO_TEMPLATE or (chosen is None and not available):
        return ()
    if chosen is None:
        if _DEFAULT not in available:
            raise TokenizerError(
                f"{origin} has no default chat template.", f"Set chat.template to one of: {some(available)}."
            )
        names = [name for name in (_DEFAULT, _TOOL_USE) if name in available]
        return tuple(TemplateSource(f"{name} of {origin}", available[name]) for name in names)
    if chosen in available:
        return (TemplateSource(f"{chosen} of {origin}", available[chosen]),)
    path = Path(chosen).expanduser()
    if path.is_file():
        return (TemplateSource(chosen, _read_template_file(path)),)
    alternatives = f", or one of: {some(available)}" if available else ""
    raise ConfigError(
        f"chat.template={chosen[:80]} is neither a file nor a chat template of {origin}.",
        f"Give a .jinja file{alternatives}.",
    )


def _tokenizer_templates(spec: Spec) -> dict[str, str]:
    """Return the tokenizer's templates by name. As in `transformers`, any template file hides those of the config."""
    templates = {}
    for path, text in spec.files.templates.items():
        name = _DEFAULT if path == CHAT_TEMPLATE else Path(path).stem
        templates[name] = text
    if templates:
        return templates
    configured = spec.config.get("chat_template")
    if isinstance(configured, list):
        return {str(item.get("name")): str(item.get("template")) for item in configured if isinstance(item, dict)}
    if isinstance(configured, str) and configured:
        return {_DEFAULT: configured}
    return {}


def _read_template_file(path: Path) -> str:
    if path.stat().st_size > _MAX_TEMPLATE_BYTES:
        raise ConfigError(
            f"chat.template={path} is larger than 1 MB, which is too large for a chat template.",
            "Give a file that holds only the Jinja template.",
        )
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"chat.template={path} is not UTF-8 text.", "Save it as UTF-8.") from None
