"""Turn a spec into the files of a folder that `transformers` loads with the same ids and roles.

Every output has such a folder. Its files are written from the spec, and are not copies of the user's, so they agree
with each other and describe just what we encoded with. Two choices keep `transformers` from changing the ids:

- We write tokenizer.json ourselves. The library's `Tokenizer.save` writes format 2.0, which `transformers` cannot read.
- The config names the generic tokenizer class, because a model's class, such as Llama's, rebuilds the pre-tokenizer.
"""

import msgspec

from pipeline.tokenizer.declarations import FLAGS
from pipeline.tokenizer.files import CONFIG, TOKENIZER, Json
from pipeline.tokenizer.spec import Spec
from pipeline.version import FORMAT_VERSION

# The list of the tokens that were appended to a pretrained tokenizer, from which the user initializes their embeddings.
NEW_TOKENS = "new_tokens.json"
# The settings of the user's tokenizer_config.json that are carried over. Others, such as remote code, are left out.
_KEPT_SETTINGS = (
    "chat_template",
    "clean_up_tokenization_spaces",
    "model_max_length",
    "model_input_names",
    "padding_side",
    "add_bos_token",
    "add_eos_token",
)


def export_tokenizer(spec: Spec) -> dict[str, bytes]:
    """Return the content of each file, by its path in the folder."""
    files = {
        TOKENIZER: msgspec.json.encode(spec.effective),
        CONFIG: msgspec.json.format(msgspec.json.encode(_tokenizer_config(spec))),
    }
    for path, chat_template in spec.files.templates.items():
        files[path] = chat_template.encode()
    if spec.files.new_tokens:
        lines = [msgspec.json.encode(token._asdict()) for token in spec.files.new_tokens]
        files[NEW_TOKENS] = b"[\n%s\n]\n" % b",\n".join(lines)
    return files


def _tokenizer_config(spec: Spec) -> Json:
    # `transformers` would append a named token that the vocabulary lacks, so only those that exist are named.
    role_tokens = {f"{name}_token": role.token for name, role in spec.roles.items() if role.token in spec.vocab}
    named_tokens = {name: token for name, token in spec.named_tokens.items() if token in spec.added}
    settings = {key: spec.config[key] for key in _KEPT_SETTINGS if spec.config.get(key) is not None}
    tokens_by_id = {}
    for token in spec.added.values():
        tokens_by_id[str(token["id"])] = {key: token[key] for key in ("content", *FLAGS)}
    config = {
        "format_version": FORMAT_VERSION,
        "tokenizer_class": "PreTrainedTokenizerFast",
        **role_tokens,
        **named_tokens,
        "additional_special_tokens": [token for token in spec.special if token not in role_tokens.values()],
        **settings,
        "added_tokens_decoder": tokens_by_id,
    }
    # `transformers` 4 overwrites the pre-tokenizer's value with the config's, and takes an absent one for false.
    pre_tokenizer = spec.stored.get("pre_tokenizer") or {}
    if pre_tokenizer.get("add_prefix_space"):
        config["add_prefix_space"] = True
    return config
