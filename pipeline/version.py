"""The version of the program, and that of the files which it writes."""

__version__ = "0.1.0"
FORMAT_VERSION = 1
# Of a folder that a release which knows only format 1 would misread.
NEWEST_FORMAT = 2
