# Keys, types and defaults are the dataclasses in pipeline/config/ (registered as `schema`).
defaults:
  - schema
  - tokenizer: whitespace-32k
  - corpus: files
  - executor: local
  - _self_
