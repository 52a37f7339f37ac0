"""Tokenizer files in; a merged spec, framing, trained vocabularies and engines out."""
