"""The version of the program, and that of the files which it writes."""

__version__ = "0.1.0"
FORMAT_VERSION = 1
