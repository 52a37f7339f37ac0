"""The keys, in one dataclass for each section. To add a key, add a field made by `key()`, and run `make docs`."""
