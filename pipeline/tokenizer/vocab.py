"""Forward the imports of `pipeline.tokenizing`, until it names `layout.py`, `training.py` and `borrowing.py` itself."""

from pipeline.tokenizer.borrowing import borrow
from pipeline.tokenizer.layout import Layout, assign_ids, with_vocabulary
from pipeline.tokenizer.training import DEFAULT_SIZE, check_trainable, learn

__all__ = ["DEFAULT_SIZE", "Layout", "assign_ids", "borrow", "check_trainable", "learn", "with_vocabulary"]
