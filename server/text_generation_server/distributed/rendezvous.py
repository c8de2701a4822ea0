"""How the ranks under torchrun find each other in its store, and check that they belong together.

The store outlasts restarts, and each host restarts on its own and counts for itself. So a group is named
after its very processes: each leaves a card, and the group stands once all have seen the same cards.
A mismatch is transient: during an update, the other host is about to be replaced.
"""

import hashlib
import hmac
import ipaddress
import json
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store  # torch.distributed hides them from mypy
from torch.distributed import DistError

from text_generation_proto.launch import StartupError
from text_generation_proto.remote import disagreement

_PREFIX = "text-generation-server"
_POLL_SECONDS = 0.1
_WATCH_SECONDS = 1


@dataclass(frozen=True)
class Rendezvous:
    store: Store  # no earlier group has used it
    addresses: list[str]  # of the shards, by rank
    given_flags: list[str]  # that some rank was given


def join_group(
    store: Store,
    rank: int,
    size: int,
    address: str,
    shared_settings: Mapping[str, str],
    given_flags: list[str],
    secret: str,
    on_break: Callable[[str], object],
) -> Rendezvous:
    """Waits for all the ranks. Later, a thread calls `on_break` if one is replaced or the store is lost."""
    # A connection serves one thread at a time.
    board = PrefixStore(_PREFIX, store.clone())  # type: ignore[attr-defined]
    text = json.dumps(
        {
            "address": address,
            "settings": dict(shared_settings),
            "given": given_flags,
            "process": secrets.token_hex(16),
        }
    ).encode()
    board.set(f"card/{rank}", (_signature(text, secret) + text).decode())
    card_keys, seen_keys = ([f"{kind}/{each}" for each in range(size)] for kind in ("card", "seen"))
    while True:
        cards = board.multi_get(card_keys)
        name = hashlib.sha256(b"".join(cards)).hexdigest()
        board.set(seen_keys[rank], name)
        if board.check(seen_keys) and set(board.multi_get(seen_keys)) == {name.encode()}:
            break
        time.sleep(_POLL_SECONDS)

    members = [_read(card, each, secret) for each, card in enumerate(cards)]
    for other, member in enumerate(members):
        if reason := disagreement(shared_settings, member["settings"], f"shard {rank}", f"shard {other}"):
            raise StartupError(reason, transient=True)
    addresses = [member["address"] for member in members]
    if len(set(map(_is_loopback, addresses))) > 1:
        raise StartupError(
            f"only some of the shards are on a loopback address ({', '.join(addresses)}); "
            "give torchrun a --master-addr that means the same on every host",
            transient=True,
        )
    threading.Thread(target=lambda: on_break(_watch(board, card_keys, cards)), daemon=True).start()
    given = sorted({key for member in members for key in member["given"]})
    return Rendezvous(PrefixStore(f"{_PREFIX}/{name}", store), addresses, given)


def _watch(board: Store, keys: list[str], cards: list[bytes]) -> str:
    """Without a router, nothing else would tell a rank that its group is gone."""
    try:
        while board.multi_get(keys) == cards:
            time.sleep(_WATCH_SECONDS)
    except DistError:
        return "torchrun's store is gone"
    return "another shard has started anew"


def _signature(text: bytes, secret: str) -> bytes:
    """Anyone may write to the store, and the router takes the secret to the addresses on the cards."""
    return hmac.new(secret.encode(), text, "sha256").hexdigest().encode()


def _read(card: bytes, rank: int, secret: str) -> Any:
    signature, text = card[:64], card[64:]
    if not hmac.compare_digest(signature, _signature(text, secret)):
        raise StartupError(
            f"shard {rank} has another SHARD_SECRET; make it the same on every host", transient=True
        )
    return json.loads(text)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.rpartition(":")[0].strip("[]")).is_loopback
