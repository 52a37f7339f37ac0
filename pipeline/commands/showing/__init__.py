"""The command `tokenmill show`, which prints documents token by token.

search.py finds documents in an output, and packed.py reads one row of a pack. shown.py decodes and prints what either
has found.
"""
