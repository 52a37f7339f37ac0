"""How a kept field stores a value that holds personal data, so that a selection can still use the field.

A text needs only a harmless replacement. But a selection compares kept fields: if every author became
`email@example.com`, all would be one group of a split, and no condition could name one. So two more rules apply:

    The record has                       The output stores
    Ann <ann@mail.org>                   Ann <email@example.com>#masked-id:HASH
    http://93.184.216.34/?ann@mail.org   http://93.184.216.34/?email@example.com#masked-id:HASH

1. The hash of the whole original value is appended. Different values then stay different, and a condition finds a
   value by hashing it too. It is the same hash that stands in for an id (`identity.masked_id`).
2. The host of a URL stays as it is, since a list of blocked domains must still match it.
"""

import re
from collections.abc import Callable

from pipeline.read.identity import MASKED_PREFIX, masked_id

# A URL in five parts, as in `https://` `ann@` `mail.org` `:80` `/path`. `(?(scheme) A | B)` means A if the group
# `scheme` has matched, and otherwise B.
_URL = re.compile(
    r"""
    (?P<scheme> \s* (?:[A-Za-z][A-Za-z0-9+.-]*:)? // )?
    (?(scheme) (?P<user> [^/?\#\s]*@ )? )
    (?P<host> \[[0-9A-Fa-f:.]+\] | \d{1,3}(?:\.\d{1,3}){3} | (?:[\w-]+\.)+ [^\W\d][\w-]* ) (?P<port> \.? (?::\d+)? )
    # Without a scheme, only a path tells a URL from a bare address. The /24 of a network is not a path.
    (?(scheme) (?= [/?\#\s] | \Z ) | (?= / (?!\d{1,3}\Z) ) )
    (?P<rest> .* )
    """,
    re.VERBOSE | re.DOTALL,
)
_HASH_AT_END = re.compile(rf"(?:\A|#)({MASKED_PREFIX}[0-9a-f]{{32}})\Z")


def mask_kept(value: str, mask: Callable[[str], str]) -> str:
    """Return what a kept field stores for a value. `mask` replaces the personal data in a text."""
    url = _URL.fullmatch(value)
    masked = _mask_url(url, mask) if url else mask(value)
    return value if masked == value else f"{masked}#{masked_id(value)}"


def _mask_url(url: re.Match[str], mask: Callable[[str], str]) -> str:
    scheme, user, host, port, rest = url.groups(default="")
    # In `ftp://ann@mail.org/`, the user and the host make an e-mail address. The host must stay, so the user goes.
    user_is_personal = user and not mask(user + host).startswith(user)
    if user_is_personal:
        user = ""
    return scheme + user + host + port + mask(rest)


def hash_in(stored: str) -> str | None:
    """Return the `masked_id` of the value that a masked id or kept field stands for, or None if it is not masked."""
    match = _HASH_AT_END.search(stored) if MASKED_PREFIX in stored else None
    return match[1] if match else None
