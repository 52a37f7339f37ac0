"""Ask `tokenizers` 0.23 and `transformers`, in an environment of their own, what the ids should be."""

import json
import subprocess
import sys
from pathlib import Path


def ask(question, environment_name="oracle", **arguments):
    from tests.support.needs import environment

    command = [environment(environment_name, "test"), "-I", __file__, question]
    answer = subprocess.run(command, input=json.dumps(arguments, default=str), capture_output=True, text=True)
    assert answer.returncode == 0, answer.stderr
    return json.loads(answer.stdout)


def encode(folder, texts, as_text=True, template=True):
    """A text may be a pair. Gives the ids, the vocabulary's entries and the type ids of each."""
    import tokenizers

    assert tokenizers.__version__.startswith("0.23")
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = as_text
    inputs = [text if isinstance(text, str) else tuple(text) for text in texts]
    encodings = tokenizer.encode_batch(inputs, add_special_tokens=template)
    return {"ids": [e.ids for e in encodings], "types": [e.type_ids for e in encodings], "vocab": tokenizer.get_vocab()}


def auto(folders, texts):
    """What `AutoTokenizer` makes of each folder."""
    from transformers import AutoTokenizer

    answers = []
    for folder in folders:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        ids = tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        roles = {key.removesuffix("_token"): value for key, value in tokenizer.special_tokens_map.items()}
        answers.append({"ids": ids, "roles": roles, "size": len(tokenizer), "templates": tokenizer.chat_template})
    return answers


def train(pattern, size, texts, held_out):
    """The tokens of `held_out`, with a byte-level BPE that the library's own trainer has learned from `texts`."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level])
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=byte_level.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return sum(map(len, tokenizer.encode_batch(held_out)))


def quality(texts):
    """Whether each of datatrove's three filters keeps each text."""
    from datatrove.data import Document
    from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter

    filters = {
        "gopher": GopherQualityFilter(),
        "repetition": GopherRepetitionFilter(),
        "fineweb": FineWebQualityFilter(),
    }
    return {name: [own.filter(Document(text, "")) is True for text in texts] for name, own in filters.items()}


def chat(folder, templates, talks):
    """The ids and the mask of each conversation with each template, or None where the template raises."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)

    def apply(template, messages, tools):
        options = {
            "return_dict": True,
            "return_assistant_tokens_mask": "endgeneration" in (template or "endgeneration"),
        }
        try:
            answer = tokenizer.apply_chat_template(messages, tools, chat_template=template, **options)
        except Exception:
            return None
        return answer["input_ids"], answer.get("assistant_masks")

    def shaped(path, messages):
        as_parts = [m | {"content": [{"type": "text", "text": m.get("content", "")}]} for m in messages]
        return as_parts if "llava" in str(path) else messages

    return [
        [apply(path and Path(path).read_text(), shaped(path, m), tools) for m, tools in talks] for path in templates
    ]


if __name__ == "__main__":
    json.dump(globals()[sys.argv[1]](**json.load(sys.stdin)), sys.stdout)
