"""A plain function for each command, which takes a `Config`."""
