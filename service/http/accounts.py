"""Which account of this host made a loopback connection, from Linux's tables of TCP sockets."""

import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

_TABLES = Path("/proc/net/tcp"), Path("/proc/net/tcp6")

Endpoint = tuple[IPv4Address | IPv6Address, int]


class Connection(NamedTuple):
    client: Endpoint
    server: Endpoint

    @classmethod
    def between(cls, client: tuple[str, int], server: tuple[str, int]) -> "Connection":
        return cls(_endpoint(*client), _endpoint(*server))


@dataclass
class Peer:
    """Lives as long as one connection, since reading the tables takes milliseconds and a port may change hands."""

    account: int | None = None


def accounts_of(connections: Collection[Connection]) -> dict[Connection, int | None]:
    """The user id of each one's client. None if that has closed its socket, or is not on this host."""
    ports = {f"{connection.client[1]:04X}" for connection in connections}
    accounts = {
        Connection(_parsed(local), _parsed(remote)): int(uid)
        for _, local, remote, _, _, _, _, uid, _, inode, *_ in _rows()
        if local[-4:] in ports and inode != "0"  # a closed socket has no inode, and is listed as root's
    }
    return {connection: accounts.get(connection) for connection in connections}


def _rows() -> Iterator[list[str]]:
    for table in _TABLES:
        with suppress(FileNotFoundError):  # as when IPv6 is off
            yield from map(str.split, table.read_text().splitlines()[1:])


def _parsed(text: str) -> Endpoint:
    """An address is printed as 32-bit words, each read in this machine's byte order."""
    address, port = text.split(":")
    words = struct.iter_unpack(">I", bytes.fromhex(address))
    return _endpoint(b"".join(struct.pack("=I", *word) for word in words), int(port, 16))


def _endpoint(host: str | bytes, port: int) -> Endpoint:
    """A client may reach an IPv4 server from an IPv6 socket."""
    address = ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address, port
