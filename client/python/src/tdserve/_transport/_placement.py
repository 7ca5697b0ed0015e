"""Which of several servers a name belongs on, by rendezvous hashing."""

import hashlib
from collections.abc import Sequence


def owner_of(name: str, addresses: Sequence[str]) -> str:
    if len(addresses) == 1:
        return addresses[0]
    tag, closed, _ = name.partition("{")[2].partition("}")
    text = tag if tag and closed else name
    return max(
        addresses, key=lambda address: hashlib.sha256(f"{address}\n{text}".encode()).digest()
    )
