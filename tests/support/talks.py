"""Conversations for tests, and their rows as text."""

import functools
import itertools

from pipeline import ChatConfig, CorpusConfig, EncodeConfig
from pipeline.encode.conversation import ChatEncoder
from pipeline.encode.encoder import EncoderOptions
from pipeline.output.columns import MASKS
from pipeline.read.batch import BatchBuilder
from pipeline.read.records import Columns
from pipeline.tokenizer.engines.choice import choose_engines
from pipeline.tokenizer.files import read_files
from pipeline.tokenizer.spec import Spec
from tests.support import formats, needs

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'assistant' %}Bot: {{ m.content }}{{ eos_token }}"
    "{% else %}<|user|>{{ m.content }}<|/user|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}Bot: {% endif %}"
)
ALL_LOSSES = ("messages", "reasoning", "calls", "tools", "documents", "label")


def talk(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def answer(content="", **keys):
    return {"role": "assistant", "content": content, **keys}


def write(mill, *talks):
    mill.write("a.jsonl", formats.lines(one if isinstance(one, dict) else {"messages": one} for one in talks))


def template(name):
    return needs.shared(f"chat-templates/{name}.jinja")


def bracketed(spec, ids, mask):
    """The text, with what is trained on in brackets."""
    borders = [0, *(n for n in range(1, len(ids)) if mask[n] != mask[n - 1]), len(ids)]
    texts = (
        (spec.compiled.decode(ids[a:b], skip_special_tokens=False), mask[a]) for a, b in itertools.pairwise(borders)
    )
    return "".join(f"[{text}]" if on else text for text, on in texts)


def shown(mill, rows=None):
    spec = Spec.merge(read_files(str(mill.out / "tokenizer")))
    return [bracketed(spec, row["input_ids"], row["assistant_masks"]) for row in rows or mill.rows()]


class Encoders:
    """One tokenizer with many templates, in this process: a whole run for each would take minutes."""

    def __init__(self, folder, special_tokens="match"):
        self.spec = Spec.merge(read_files(str(folder)))
        self._options = EncodeConfig(special_tokens=special_tokens)
        self._engine = choose_engines(self.spec, EncodeConfig(special_tokens="match")).active
        self._of = functools.cache(self._encoder)

    def _encoder(self, path, corpus, **keys):
        options = ChatConfig(template=str(path), **keys)
        return ChatEncoder(self.spec, EncoderOptions(CorpusConfig(**dict(corpus)), self._options, options))

    def encode(self, path, records, corpus=(("messages_field", "messages"),), **keys):
        """For each record, the ids and the mask of each of its rows, or the reason why it is rejected."""
        fields = ChatEncoder.fields(CorpusConfig(**dict(corpus)))
        builder = BatchBuilder(fields)
        builder.start("a")
        builder.add(Columns.of_records(list(enumerate(records)), fields), 0)
        batch, framed = self._of(path, corpus, **keys).encode(builder.build(), self._engine, "uint32")
        found = [[] for _ in records]
        for reject in batch.rejects:
            found[reject.line] = reject.reason
        for row, record in enumerate(batch.origins["row"].to_pylist()):
            start, end = framed.ids.offsets[row : row + 2]
            found[record].append((framed.ids[row].tolist(), framed.columns[MASKS][start:end].tolist()))
        return found

    def shown(self, name, record, **keys):
        """The rows of one record as text, or its reason. `name` is that of a shared template, or the path of any."""
        path = template(name) if isinstance(name, str) else name
        (rows,) = self.encode(path, [record if isinstance(record, dict) else {"messages": record}], **keys)
        return rows if isinstance(rows, str) else [bracketed(self.spec, *row) for row in rows]
