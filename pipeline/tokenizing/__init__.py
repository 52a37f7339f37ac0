"""The job that turns a corpus into an output."""
