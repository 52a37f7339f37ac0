"""The text that a chat template writes of its own: the names of roles, a default system prompt, advice on tools."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import product

from pipeline.chat import probes
from pipeline.chat.conversations import BadConversationError
from pipeline.chat.templates import saved_format
from pipeline.tokenizer.spec import Spec


def boilerplate(spec: Spec, recipe: Mapping[str, object]) -> list[str]:
    """Line by line, and cut at each special token. Nothing if the recipe has no template."""
    chat = saved_format(spec, recipe)
    if chat is None:
        return []
    texts = []
    talks = (probes.PLAIN, probes.WITH_SYSTEM, probes.WITH_CALL, probes.WITH_CALL_AS_STRING)
    for finder, messages, tools in product(chat.finders, talks, (None, probes.TOOLS)):
        with suppress(BadConversationError):
            texts.append(finder.template.render(messages, tools).text)
    text = "\n".join(texts)
    ends = [*sorted(filter(text.__contains__, spec.special_texts), key=len, reverse=True), *probes.WORDS, "\n"]
    return sorted(set(re.split("|".join(map(re.escape, ends)), text)))
