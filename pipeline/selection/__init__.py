"""Choose among the rows of outputs: filter, split and mix them, and put them in order."""
