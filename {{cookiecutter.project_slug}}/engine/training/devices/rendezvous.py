"""How the ranks of a Slurm job find each other: rank 0 listens, and says where in a shared file.

torch's FileStore cannot serve several nodes, since it relies on flock, which GPFS keeps to one.
"""

import os
import socket
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from engine.errors import RunError
from engine.process import stop
from engine.storage import files


def store_across_nodes(address_file: Path, rank: int, size: int, timeout: timedelta) -> Any:
    """Return a TCP store that rank 0 serves, on a free port of one interface."""
    store: Any = dist.TCPStore  # type: ignore[attr-defined]
    if rank == 0:
        listener = socket.create_server((_own_address(), 0), backlog=size)
        host, port = listener.getsockname()
        files.write_text(address_file, f"{host} {port} {socket.gethostname()}")
        return store(host, port, size, True, timeout, master_listen_fd=listener.detach())
    deadline = time.monotonic() + timeout.total_seconds()
    while address_file.name not in os.listdir(address_file.parent):  # NFS would cache an exists()
        stop.check()
        if time.monotonic() > deadline:
            raise RunError(
                f"Rank 0 did not write {address_file} within hardware.rank_timeout_seconds. "
                "Every node must see that folder."
            )
        time.sleep(0.05)
    host, number, node = address_file.read_text().split()
    if host.startswith("127.") and node != socket.gethostname():
        raise RunError(
            f"Rank 0 listens on {host}, which only {node} itself can reach. Set GLOO_SOCKET_IFNAME "
            "and NCCL_SOCKET_IFNAME to the interface that joins the nodes."
        )
    return store(host, int(number), size, False, timeout)


def _own_address() -> str:
    """Return the address that gloo takes too: its interface's, or else this host's name's."""
    if not (interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]):
        return socket.gethostbyname(socket.gethostname())
    for each in psutil.net_if_addrs().get(interface, ()):
        if each.family == socket.AF_INET:
            return each.address
    raise RunError(f"GLOO_SOCKET_IFNAME names {interface}, which has no IPv4 address here.")
