"""The ranks find each other through a shared store, before there is a process group."""

import ipaddress
import logging
import os
import socket
import time
import uuid
from contextlib import suppress

import psutil
import torch.distributed as dist

from .hardware import ranks_on_host

log = logging.getLogger(__name__)


class Rendezvous:
    """A rendezvous finds the shared store, this process's rank and the world size."""

    def __init__(self, precedence: int = 0) -> None:
        self.store: dist.Store = dist.HashStore()
        self.rank, self.world_size = 0, 1
        if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
            store, self.rank, self.world_size = next(dist.rendezvous("env://"))
            self.store = _unused_corner(store, self.rank, self.world_size)
        if self.world_size > ranks_on_host():
            self._join_hosts(precedence)

    def _join_hosts(self, precedence: int) -> None:
        if interface := self._interface_to_others():
            # gloo would listen wherever the host's name points, which on Debian is loopback.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # torchrun gives rank 0 to the host whose name sorts first.
        claims = [*map(int, self.exchange("precedence", str(precedence)))]
        self.rank = (self.rank - claims.index(max(claims))) % self.world_size
        os.environ["RANK"] = str(self.rank)
        if self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            log.warning(
                "a host that joins later would stop this launch; to let it in, use `slotstack "
                "train --nnodes`, or give torchrun TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
            )

    def exchange(self, topic: str, mine: str) -> list[str]:
        """Return what each rank has to say on a topic."""
        self.store.set(f"{topic}/{self.rank}", mine)
        return [self.store.get(f"{topic}/{rank}").decode() for rank in range(self.world_size)]

    def _interface_to_others(self) -> str | None:
        """Name the network interface that leads to the other hosts.

        The way to the store shows it, except on the store's own host, which asks the others.
        """
        mine = _own_address_towards(os.environ["MASTER_ADDR"])
        outside = [each for each in self.exchange("address", mine) if not _is_loopback(each)]
        if outside and _is_loopback(mine):
            mine = _own_address_towards(outside[0])
        interfaces = psutil.net_if_addrs().items()
        return next((name for name, has in interfaces if mine in (a.address for a in has)), None)


def _unused_corner(store: dist.Store, rank: int, count: int) -> dist.Store:
    """Return a part of torchrun's store that no earlier attempt has written to.

    The store outlives restarts, and a dead attempt's addresses in it make the next one hang. The
    restart count cannot name the part, as each host keeps its own count. So rank 0 draws a name,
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


def _own_address_towards(host: str) -> str:
    # Connecting a datagram socket picks a route and sends nothing. IPv4 sorts first.
    for family, kind, *_, address in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0]
    raise OSError(f"there is no route to {host}")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
