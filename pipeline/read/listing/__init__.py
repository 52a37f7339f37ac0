"""Find the files that make up a corpus: in folders, in buckets, on the Hugging Face Hub and in archives.

Start with `list_corpus` in `files.py`. It turns the `corpus.*` settings into a sorted list of *shards*, the files that
will be read. A shard's *source* is its path below the corpus's folder. Every other file that is seen is *passed over*:
it is noted with a reason, such as "hidden" or "excluded", so that a run can say what it left out.

    files.py        The steps from the settings to the shards.
    names.py        What a name says: a file's format and compression, or that it is not data.
    walk.py         Enumerates the files under one path or URL.
    patterns.py     Expands wildcards.
    hub.py          Finds the files of a dataset on the Hub, and holds each repository to one commit.
    members.py      Reads the members of a tar or zip archive.
    archives.py     Chooses the members that are data. This happens when the archive is read, not when it is listed.
    unpacked.py     Recognizes an archive that also lies unpacked beside itself.

Two mistakes must not happen in silence: missing a file that holds documents, and reading a document twice. Where a name
leaves that in doubt, listing raises an error that says which setting decides.
"""
