# Your own data: set corpus.path or corpus.dataset.
path: null
