"""Choose the `Storage` implementation for a path or URL that the user gave."""

from pipeline.errors import ConfigError
from pipeline.remote import is_url
from pipeline.storage.disk import DiskStorage
from pipeline.storage.storage import Storage


def open_storage(root: str, key: str = "output.dir") -> Storage:
    """Return the storage at `root`, which need not exist yet. `key` is the config key to name in an error."""
    if "::" in root:
        raise ConfigError(f"{key}={root} contains `::`, which `datasets` cannot open.", "Choose another name.")
    if root.startswith(("s3://", "s3a://")):
        from pipeline.storage.s3 import S3Storage

        return S3Storage(root)
    if is_url(root):
        raise ConfigError(
            f"{key}={root} is not supported: publishing needs a conditional write.",
            "Use a local or shared folder, or an s3:// URL.",
        )
    return DiskStorage(root)
