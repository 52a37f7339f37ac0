"""Find exact and near copies among the documents of all sources."""
