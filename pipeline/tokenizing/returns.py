"""Keep blocked documents from coming back unless the user asks for that."""

from pipeline.config import CorpusConfig
from pipeline.corpus.blocklist import Blocklist
from pipeline.errors import RefusedError, plural
from pipeline.store.purged import Purged
from pipeline.store.receipts import PARTS, owner_of, split_blocklist
from pipeline.store.snapshot import Snapshot
from pipeline.store.storage import Storage

_RESTORE = "To let purged documents come back, add corpus.restore_purged=true."


def refuse_returns(storage: Storage, previous: Snapshot | None, blocklist: Blocklist, corpus: CorpusConfig) -> None:
    purged = Purged.read(storage)
    if corpus.blocklist is None and (purged.removed or _had_a_list(storage, previous)):
        raise RefusedError(
            f"{storage.root} was made with a blocklist, and without it the blocked documents would come back.",
            "Give the list as corpus.blocklist=FILE, also if it is empty now.",
        )
    if corpus.restore_purged or not purged.removed:
        return
    if lacking := set(purged.removed) - blocklist.hashes:
        raise RefusedError(
            f"corpus.blocklist lacks {plural(len(lacking), 'id')} that `purge` removed from {storage.root}.",
            f"Keep the earlier ids in the list. {_RESTORE}",
        )
    if purged.id_field != corpus.id_field:
        raise RefusedError(
            f"The documents that `purge` removed from {storage.root} are known by their field {purged.id_field!r}.",
            f"Keep that as corpus.id_field. {_RESTORE}",
        )


def _had_a_list(storage: Storage, previous: Snapshot | None) -> bool:
    """Where no manifest can be read, the names of the units tell."""
    if previous:
        return previous.manifest.blocklist is not None
    return any(split_blocklist(owner_of(f"{PARTS}/{name}") or "")[1] for name in storage.children(PARTS))


def forget_restored(storage: Storage, blocklist: Blocklist, corpus: CorpusConfig) -> None:
    if corpus.restore_purged:
        purged = Purged.read(storage)
        purged.only(blocklist.hashes if purged.id_field == corpus.id_field else frozenset()).save(storage)
