"""Ray Train's set-up of a process group, with gloo on the address by which Ray knows each node."""

import os
from typing import Any

import psutil
from ray.train.torch import TorchConfig
from ray.util import get_node_ip_address


def _choose_interface() -> None:
    """Name this node's interface for gloo, unless the user has.

    By itself gloo listens on the address of the host's name, which on Debian and Ubuntu is often loopback.
    """
    here = get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == here for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


class _Backend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        worker_group.execute(_choose_interface)
        super().on_start(worker_group, backend_config)


class NodeTorchConfig(TorchConfig):
    """A TorchConfig whose workers choose their interface before they form the group."""

    @property
    def backend_cls(self) -> type:
        return _Backend
