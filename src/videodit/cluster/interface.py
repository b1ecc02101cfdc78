"""The network interface on which gloo reaches the other nodes.

By itself gloo binds whatever the host's name resolves to, which is loopback on many machines.
"""

import ipaddress
import os
import socket
from typing import Any
from urllib.parse import urlsplit

import psutil

from videodit.cluster.placement import Placement

_LAST_ADDRESS = "videodit/last-address"


def interface_to_others(placement: Placement, store: Any) -> str | None:
    """Return the interface that routes to the meeting point. Every rank must call it.

    On the meeting point's own node that may be loopback, so there it is the one to the last rank.
    """
    host = urlsplit(placement.meeting_point or "").hostname or os.environ["MASTER_ADDR"]
    own = _own_address_towards(host)
    if placement.first_rank == placement.world_size - 1:
        store.set(_LAST_ADDRESS, own)
    if ipaddress.ip_address(own).is_loopback:
        own = _own_address_towards(store.get(_LAST_ADDRESS).decode())
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, has in interfaces if own in (a.address for a in has)), None)


def _own_address_towards(host: str) -> str:
    family, *_, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # it only looks up the route, and sends nothing
        return str(probe.getsockname()[0])
