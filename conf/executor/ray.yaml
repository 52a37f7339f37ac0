# The tasks of a running Ray cluster. Needs the `ray` extra.
name: ray
