"""The keys for conversations and preference pairs."""

from dataclasses import dataclass
from typing import Any

from pipeline.config.commands import Group
from pipeline.config.key import InRecipe, Section, key
from pipeline.config.sections.compare import WITHOUT_CANDIDATES
from pipeline.config.sections.corpus import WITHOUT_CONVERSATIONS
from pipeline.errors import ConfigError


def _check_date(name: str, text: str) -> None:
    from datetime import date  # imported here, since most runs never need it

    try:
        if text:
            date.fromisoformat(text)
    except ValueError:
        raise ConfigError(f"{name}={text} is not a date.", "Write it as 2026-07-31.") from None


@dataclass(kw_only=True)
class ChatConfig(Section):
    """How a conversation is written out as text, and which of its tokens the model is trained on."""

    READ_BY = (Group.LOADS_TOKENIZER, "compare")
    NO_EFFECT = (WITHOUT_CANDIDATES, WITHOUT_CONVERSATIONS)

    template: str | None = key(
        None,
        "The chat template, which is the Jinja program that puts the model's markers around each message. Give a "
        "file, the name of one of the tokenizer's chat templates, or `none`.",
        manual="chat.md#the-template",
        default_text="the tokenizer's",
        recipe=InRecipe.BY_EFFECT,
    )
    variables: dict[str, Any] = key(
        {},
        "Variables to pass to the chat template, as in `chat.variables.enable_thinking=false`.",
        recipe=InRecipe.BY_EFFECT,
    )
    train_on: str = key(
        "assistant",
        "Which tokens the model is trained on. `assistant` trains on every answer, `last` only on what follows the "
        "last question, and `all` on every token.",
        manual="chat.md#the-mask",
        choices=["assistant", "last", "all"],
        recipe=InRecipe.BY_EFFECT,
    )
    date: str | None = key(
        None,
        "The date to use if the chat template prints today's date, such as `2026-07-31`.",
        default_text="the day of the first run",
        check=_check_date,
        recipe=InRecipe.BY_EFFECT,
    )
    turns: str = key(
        "auto",
        "Some chat templates write an answer differently once a later turn follows, for example without its "
        "reasoning. With `auto`, each answer that would change gets an output row of its own, written as the served "
        "model would write it. With `one`, a conversation is always one output row, and whatever the chat template "
        "drops from earlier answers is lost.",
        manual="chat.md#an-answer-is-learned-as-it-is-served",
        choices=["auto", "one"],
        recipe=InRecipe.BY_EFFECT,
    )
    allow_loss: list[str] = key(
        [],
        "A record is rejected if the chat template leaves out a part of it. List here the parts that may be left "
        "out: `messages`, `reasoning`, `calls`, `tools` or `documents`. Add `label` to accept records whose `label` "
        "field is false.",
        manual="chat.md#nothing-is-lost",
        choices=["messages", "reasoning", "calls", "tools", "documents", "label"],
        recipe=InRecipe.BY_EFFECT,
    )
