"""Damage to a pool's objects. It starts a Mooncake client, so call it through a rig."""

from functools import cache

from kv_transfer.pool.mooncake import connect
from tests.support.store import names_in


@cache
def _client(address):
    return connect(address, "127.0.0.1", "tcp", "")


def tamper(rig, kind, name, other_name):
    store = _client(rig.config.pool.address)
    value = store.get(name)
    assert value
    replacement = {
        "corrupt": value[:9] + bytes([value[9] ^ 1]) + value[10:],
        "short": value[: len(value) // 2],
        "long": value + bytes(8),
        "foreign": store.get(other_name),
        "vanished": None,
    }[kind]
    assert store.remove(name, True) == 0
    assert replacement is None or store.put(name, replacement) == 0


def count_pooled_bytes(rig):
    address = rig.config.pool.address
    return sum(map(_client(address).get_size, names_in(address)))
