"""How the ranks find each other, before there is a process group."""

import ipaddress
import os
import socket
import time
import uuid
from contextlib import suppress

import psutil
import torch.distributed as dist

from .hardware import ranks_on_host


def meet() -> tuple[dist.Store, int, int]:
    """Return the store that the ranks share, this one's rank, and how many there are."""
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return dist.HashStore(), 0, 1
    store, rank, count = next(dist.rendezvous("env://"))
    store = _unused_corner(store, rank, count)
    if count > ranks_on_host() and (interface := _interface_to_others(store, rank, count)):
        # gloo would listen wherever the host's name points, which on Debian and Ubuntu is loopback.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return store, rank, count


def _unused_corner(store: dist.Store, rank: int, count: int) -> dist.Store:
    """A part of torchrun's store that no earlier attempt has written to.

    The store outlives restarts, and a dead attempt's addresses in it make the next one hang. The
    restart count cannot name the part, as each host keeps its own count. So the lead draws a name,
    and answers whatever each rank last asked until that rank turns up under it.
    """
    name = uuid.uuid4().hex
    if rank == 0:
        for other in range(1, count):
            while not store.check([f"{name}/joined/{other}"]):
                store.set(f"answer/{store.get(f'question/{other}').decode()}", name)
                time.sleep(0.01)
    else:
        store.set(f"question/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.set(f"{name}/joined/{rank}", "")
    return dist.PrefixStore(name, store)


def _interface_to_others(store: dist.Store, rank: int, count: int) -> str | None:
    """Name the network interface that leads to the other hosts, if there are any.

    The way to the store shows it, except on the store's own host, which asks the others.
    """
    mine = _own_address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", mine)
    everyones = (store.get(f"address/{each}").decode() for each in range(count))
    if _is_loopback(mine):
        other = next((address for address in everyones if not _is_loopback(address)), mine)
        mine = _own_address_towards(other)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, has in interfaces if mine in (a.address for a in has)), None)


def _own_address_towards(host: str) -> str:
    # Connecting a datagram socket picks a route and sends nothing. IPv4 sorts first.
    for family, kind, *_, address in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0]
    raise OSError(f"there is no route to {host}")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
