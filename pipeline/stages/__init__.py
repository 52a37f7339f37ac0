"""One module for each command. Each has a plain function that takes a `Config`."""
