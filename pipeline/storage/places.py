"""From a path or a URL to its storage."""

from pipeline.errors import ConfigError
from pipeline.remote import is_url
from pipeline.storage.disk import DiskStorage
from pipeline.storage.storage import Storage


def open_storage(root: str, key: str = "output.dir") -> Storage:
    if "::" in root:
        raise ConfigError(f"{key}={root} holds `::`, which `datasets` cannot open.", "Choose another name.")
    if root.startswith(("s3://", "s3a://")):
        from pipeline.storage.s3 import S3Storage

        return S3Storage(root)
    if is_url(root):
        raise ConfigError(
            f"{key}={root} is not supported: publishing needs a conditional write.",
            "Use a local or shared folder, or an s3:// URL.",
        )
    return DiskStorage(root)
