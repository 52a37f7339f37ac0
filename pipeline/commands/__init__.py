"""The function behind each command. Each takes a `Config`, checks it, and returns a result.

These functions only connect the packages below them, and print nothing. The command line prints what they return, and
Python programs call them as `pipeline.run`, `pipeline.pack` and so on. `pipeline/config/commands.py` says which
function belongs to which command.
"""
