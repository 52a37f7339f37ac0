"""A small, real byte-level BPE, written out without the help of the code under test."""

import json

_PLAIN = [*range(33, 127), *range(161, 173), *range(174, 256)]
_MOVED = [byte for byte in range(256) if byte not in _PLAIN]
ALPHABET = [chr(byte) if byte in _PLAIN else chr(256 + _MOVED.index(byte)) for byte in range(256)]
SPECIALS = ["<s>", "</s>", "<pad>", "<|user|>", "<|/user|>", "<|unused0|>"]
BOS, EOS, PAD = 0, 1, 2
MERGES = [["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["i", "n"], ["e", "r"], ["Ġ", "Ġ"], ["Ċ", "Ċ"], ["č", "Ċ"], ["Ċ", "ĉ"]]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
# For a Python that has PyTorch: a model of this vocabulary.
MAKE_MODEL = """
from transformers import LlamaConfig, LlamaForCausalLM
sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
LlamaForCausalLM(LlamaConfig(vocab_size=300, bos_token_id=0, eos_token_id=1, **sizes)).save_pretrained("model")
"""


def added(id, content, special=True, **flags):
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"id": id, "content": content, **defaults, "special": special, **flags}


def template(single, pair="$A $B", ids=None):
    def items(text):
        return [
            {"Sequence" if word[0] == "$" else "SpecialToken": {"id": word.lstrip("$"), "type_id": 0}}
            for word in text.split()
        ]

    ids = {"<s>": BOS, "</s>": EOS} if ids is None else ids
    tokens = {token: {"id": token, "ids": [id], "tokens": [token]} for token, id in ids.items()}
    return {"type": "TemplateProcessing", "single": items(single), "pair": items(pair), "special_tokens": tokens}


def files(filler=0):
    """The JSON files by name. `filler` adds spare entries that no text produces, to reach large ids."""
    entries = [*SPECIALS, *(f"unused{n}" for n in range(filler)), *ALPHABET, *map("".join, MERGES)]
    tokenizer = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [*(added(*pair) for pair in enumerate(SPECIALS)), added(len(entries), "    ", False)],
        "normalizer": None,
        "pre_tokenizer": dict(BYTE_LEVEL),
        "post_processor": None,
        "decoder": dict(BYTE_LEVEL),
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(entries)}, "merges": list(MERGES)},
    }
    config = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": config}


def save(folder, content=None):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in (files() if content is None else content).items():
        (folder / name).write_text(data if isinstance(data, str) else json.dumps(data))
    return folder
