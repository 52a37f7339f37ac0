"""Render conversations as text, tokenize that, and find the tokens that each message became.

The chat and preference encoders both use a `Renderer`, in up to three steps:

1. `render` turns one record into the text of its rows. It notes the spans of characters that each message took, and
   those to train on.
2. `encode` tokenizes the rows of a whole batch at once.
3. `token_spans` converts the spans from characters to tokens.

Rendering first and tokenizing the whole text gives exactly the ids that the model sees when it is served. Tokenizing
message by message would not, since tokens can merge across the border of two messages.

A message may itself contain a special token's string, such as "<|im_end|>". That must stay ordinary text, or a user
could forge a turn. Such a string is disguised with a stand-in character while the template runs (see
`encode/chat/literals.py`), and its row is tokenized separately.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline import arrays
from pipeline.arrays import Ints, Ragged
from pipeline.encode.chat.conversations import Conversation, Record, first_messages, map_strings, read_conversation
from pipeline.encode.chat.literals import LiteralGuard, check_restorable
from pipeline.encode.chat.masks import ByteOffsets, overlapping_tokens, utf8_offsets
from pipeline.encode.chat.messages import THINK_END, BadConversationError
from pipeline.encode.chat.pieces import pieces_of
from pipeline.encode.chat.reasoning import require_closed_reasoning, with_reasoning_apart
from pipeline.encode.chat.rows import Row, RowMaker
from pipeline.encode.chat.templated import opening_markers, starts_with_marker
from pipeline.encode.chat.templates import ChatFormat
from pipeline.encode.compared import Compared
from pipeline.encode.encoder import EncoderOptions
from pipeline.errors import TokenizerError
from pipeline.read.masking import Masker
from pipeline.tokenizer.engines.reference import Engine
from pipeline.tokenizer.spec import Spec

# The label of a span is the index of its message's role in this tuple, or else TRAINED.
ROLES = ("system", "user", "assistant", "tool", "other")
TRAINED = -1
_LABEL_OF_ROLE = {role: label for label, role in enumerate(ROLES)}
_OTHER_ROLE = _LABEL_OF_ROLE["other"]
# The names under which the statistics count the messages of each role.
_TURN_EVENTS = [f"turns.{role}" for role in ROLES]


@dataclass(frozen=True, slots=True)
class RenderedRow:
    """The text of one row, with labelled spans of its characters.

    An answer usually has two spans, one for its role and one for training. With the prompt "Hi" and the answer "Yes",
    `span_edges` is [0, 2, 2, 5, 2, 5], and `span_labels` says user, assistant and TRAINED.
    """

    # The text as it was rendered, with any stand-in characters still in it.
    text: str
    compared: Compared
    # The start and the end of each span, in one flat list.
    span_edges: list[int] = field(default_factory=list)
    span_labels: list[int] = field(default_factory=list)
    # The text in which the statistics count special tokens' strings. It has nothing that the template wrote, and is
    # empty if the record is known to have no such string.
    record_text: str = ""
    # The `str.translate` table that turns the stand-in characters back, if the text has any.
    stand_ins: dict[int, str] | None = None

    @property
    def plain_text(self) -> str:
        """The text with its real characters in place of the stand-ins."""
        return self.text.translate(self.stand_ins) if self.stand_ins else self.text


class Renderer:
    """Renders records with a chat template. If `chat` is None, it joins a prompt and its completion as they are."""

    def __init__(self, spec: Spec, options: EncoderOptions, chat: ChatFormat | None, masker: Masker) -> None:
        self._spec = spec
        self._options = options
        self._chat = chat
        self._masker = masker
        self._row_maker = RowMaker(options.chat, as_served=options.corpus.chosen_field is None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments. Each process builds its own caches."""
        return Renderer, (self._spec, self._options, self._chat, self._masker)

    def render(self, record: Record, events: Counter[str], *, with_prompt: bool = False) -> list[RenderedRow]:
        """Return the rows of one record, and count its messages in `events`.

        A record has several rows if later turns change how the template writes an earlier answer.
        `with_prompt` adds a first row with only the prompt, as a served model would be given it.
        Raises `BadConversationError` if the record must be rejected.
        """
        conversation = read_conversation(record)
        for kind, description in conversation.left_out.items():
            self._require_consent(kind, f"it has {description}, which would be left out")
        as_json = _as_json(conversation)

        if self._chat:
            if b"think>" in as_json:  # both tags end like this
                conversation = with_reasoning_apart(conversation)
                require_closed_reasoning(conversation)
                as_json = _as_json(conversation)
            rows = self._render_with_template(self._chat, conversation, as_json, with_prompt)
            if starts_with_marker(record, conversation, self._opening_markers):
                events["prompts.templated"] += 1
                events["prompts.templated_in_messages"] += self._needs_template(conversation, record)
        else:
            rows = self._join_without_template(conversation, record, with_prompt)
        events["prompts.all"] += 1
        for message in conversation.messages:
            label = _LABEL_OF_ROLE.get(message["role"], _OTHER_ROLE)
            events[_TURN_EVENTS[label]] += 1
        return rows

    def encode(self, rows: list[RenderedRow], plain_texts: pa.Array, engine: Engine) -> Ragged:
        """Tokenize a batch of rows. `plain_texts` has the `plain_text` of each."""
        ids = engine.encode(plain_texts)
        # The engine has turned the special strings inside messages into special tokens. Do those rare rows again.
        corrected: dict[int, Ragged] = {}
        for index, row in enumerate(rows):
            if row.stand_ins:
                corrected[index] = self._literals.encode([row.text], row.stand_ins)
        if not corrected:
            return ids
        return ids.replace_rows(list(corrected), Ragged.joined(list(corrected.values())))

    def token_spans(self, ids: Ragged, rows: list[RenderedRow], utf8_sizes: Ints, engine: Engine) -> tuple[Ints, Ints]:
        """Return where every span of every row starts and ends, as indices into `ids.values`.

        Fast engines report no offsets. But every token stands for a known number of bytes, so a running sum gives each
        token's byte offset, and a span's tokens are those that overlap its bytes.
        """
        token_offsets = self._byte_offsets.of_tokens(ids)
        row_offsets = token_offsets[ids.offsets]
        sizes_agree = np.diff(row_offsets) == utf8_sizes

        byte_edges: list[int] = []
        for row, size_agrees in zip(rows, sizes_agree.tolist(), strict=True):
            if size_agrees and not row.stand_ins and self._byte_offsets.match_utf8(row.text):
                byte_edges += utf8_offsets(row.text, row.span_edges)
            else:
                # The tokenizer changes this text, for example by normalizing it, so its bytes are not the tokens'.
                encode = partial(self._encode_like, row, engine)
                byte_edges += self._byte_offsets.by_encoding_prefixes(row.text, row.span_edges, encode).tolist()

        row_of_edge = np.repeat(np.arange(len(rows)), [len(row.span_edges) for row in rows])
        edges = np.array(byte_edges, np.int64) + row_offsets[row_of_edge]
        byte_starts = edges[0::2]
        byte_ends = edges[1::2]
        starts, ends = overlapping_tokens(token_offsets, byte_starts, byte_ends)

        # Keep each span inside its row, and keep an empty span empty.
        row_of_span = row_of_edge[0::2]
        row_ends = ids.offsets[row_of_span + 1]
        starts = np.clip(starts, ids.offsets[row_of_span], row_ends)
        ends = np.where(byte_ends > byte_starts, np.clip(ends, starts, row_ends), starts)
        return starts, ends

    def missing_template_error(self) -> TokenizerError:
        if self._options.chat.template == "none":
            cause = "chat.template is none"
        else:
            cause = f"{self._spec.files.origin} has no chat template"
        return TokenizerError(
            f"Conversations need a chat template, and {cause}.",
            "Give the chat template of the model that you tune as chat.template=FILE.",
        )

    def _render_with_template(
        self, chat: ChatFormat, conversation: Conversation, as_json: bytes, with_prompt: bool
    ) -> list[RenderedRow]:
        """Render a conversation's rows. `as_json` is what `_as_json` returns for it."""
        pieces = pieces_of(conversation)
        compared = Compared.of(conversation, pieces)
        has_literal = self._literals.found_in(as_json)
        record_text = as_json.decode() if has_literal else ""

        # Disguise special tokens' strings first. Then write those that masking put in place of personal data, which
        # are meant to become tokens.
        stand_ins = None
        if has_literal and self._options.encode.special_tokens == "text":
            conversation, stand_ins = self._literals.hide(conversation, record_text)
            pieces = pieces_of(conversation)
        if any(marker.encode() in as_json for marker in self._masker.markers):
            conversation = self._with_mask_tokens(conversation)
            pieces = pieces_of(conversation)

        finder = chat.finder_for(conversation)
        role_labels = [_LABEL_OF_ROLE.get(message["role"], _OTHER_ROLE) for message in conversation.messages]
        rows: list[RenderedRow] = []
        for row in self._row_maker.rows(finder, conversation, pieces):
            if stand_ins:
                check_restorable(row.rendered.text, stand_ins)
            edges, labels = _labelled_spans(row, role_labels)
            if rows:
                # Only a conversation's first row carries its text, so that it is compared and counted once.
                rows.append(RenderedRow(row.rendered.text, compared.for_continuation(), edges, labels, "", stand_ins))
            else:
                rows.append(RenderedRow(row.rendered.text, compared, edges, labels, record_text, stand_ins))

        if with_prompt:
            prompt = finder.writer.prompt_text(first_messages(conversation, conversation.prompt_end))
            rows.insert(0, RenderedRow(prompt, compared, stand_ins=stand_ins))
        return rows

    def _with_mask_tokens(self, conversation: Conversation) -> Conversation:
        """Replace the placeholders that masking left in a conversation with their special tokens' strings."""
        messages, tools, variables = map_strings(
            [conversation.messages, conversation.tools, conversation.variables], self._masker.with_tokens
        )
        return replace(conversation, messages=messages, tools=tools, variables=variables)

    def _needs_template(self, conversation: Conversation, record: Record) -> bool:
        """Whether a record is more than a plain prompt and its completion, which `chat.template=none` can join."""
        has_message_list = self._options.corpus.messages_field is not None or isinstance(record.turns, list)
        return has_message_list or len(conversation.messages) != 2 or bool(conversation.tools)

    def _join_without_template(
        self, conversation: Conversation, record: Record, with_prompt: bool
    ) -> list[RenderedRow]:
        """Make one row of a prompt followed by its completion. Anything richer needs a template."""
        if self._needs_template(conversation, record):
            raise self.missing_template_error()
        prompt, completion = (message["content"] for message in conversation.messages)
        completion_index = 1
        if not completion:
            raise BadConversationError("it has nothing to train on: the completion is empty")
        if completion_index not in conversation.trained and self._options.chat.train_on != "all":
            raise BadConversationError("it has nothing to train on: the completion is marked as not to be learned")

        # Reasoning that is written inside the completion is part of its text here, and so is not lost.
        pieces = pieces_of(conversation)
        for piece in pieces:
            if piece.kind != "messages":
                self._require_consent(piece.kind, f"only a chat template could write {piece.describe(conversation)}")

        text = prompt + completion
        prompt_span = (0, len(prompt))
        completion_span = (len(prompt), len(text))
        if THINK_END in completion:  # compare it with other conversations as if it had a template
            pieces = pieces_of(with_reasoning_apart(conversation))
        row = RenderedRow(
            text,
            Compared.of(conversation, pieces),
            span_edges=[*prompt_span, *completion_span, *completion_span],
            span_labels=[_LABEL_OF_ROLE["user"], _LABEL_OF_ROLE["assistant"], TRAINED],
            record_text=text,
        )
        return [RenderedRow(prompt, row.compared), row] if with_prompt else [row]

    def _require_consent(self, kind: str, loss: str) -> None:
        """Reject a record that would lose something, unless `chat.allow_loss` lists that kind of loss."""
        if kind not in self._options.chat.allow_loss:
            raise BadConversationError(f"{loss}; consent with chat.allow_loss=[{kind}]")

    def _encode_like(self, row: RenderedRow, engine: Engine, texts: list[str]) -> Ragged:
        """Tokenize parts of a row's text in the way that the row itself was tokenized."""
        if row.stand_ins:
            return self._literals.encode(texts, row.stand_ins)
        return engine.encode(arrays.strings(texts))

    @cached_property
    def _byte_offsets(self) -> ByteOffsets:
        return ByteOffsets(self._spec)

    @cached_property
    def _literals(self) -> LiteralGuard:
        assert self._chat is not None
        return LiteralGuard(self._spec, self._chat)

    @cached_property
    def _opening_markers(self) -> tuple[str, ...]:
        assert self._chat is not None
        return opening_markers(self._chat.finders[0].writer)


def _as_json(conversation: Conversation) -> bytes:
    """Return all of a conversation as one string, which is quick to search."""
    try:
        return msgspec.json.encode((conversation.messages, conversation.tools, conversation.variables))
    except UnicodeEncodeError:
        raise BadConversationError("it holds a lone surrogate, which is not Unicode text") from None


def _labelled_spans(row: Row, role_labels: list[int]) -> tuple[list[int], list[int]]:
    """Return a row's `span_edges` and `span_labels`, given the label of each message."""
    edges: list[int] = []
    labels = []
    for message_index, start, end in row.rendered.message_spans:
        edges += (start, end)
        labels.append(role_labels[message_index])
    for span in row.trained:
        edges += span
        labels.append(TRAINED)
    return edges, labels
