"""Translating the environment of torchrun, accelerate, srun or mpirun into the variables of torch.distributed."""

import ipaddress
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

lazy import psutil

from stateplay_models.errors import UserError


class LauncherVariables(NamedTuple):
    """The names of one launcher's environment variables."""

    world_size: str
    rank: str
    local_rank: str


_LAUNCHERS = (
    LauncherVariables("WORLD_SIZE", "RANK", "LOCAL_RANK"),
    LauncherVariables("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    LauncherVariables("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
    LauncherVariables("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    # Not SLURM_NTASKS: that is also set in a batch script's shell, which is a single process.
    LauncherVariables("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
)
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)
_LAUNCH_ADVICE = "Launch with `accelerate launch --multi_gpu`, torchrun, or srun or mpirun with a task for each GPU."


def configure_distributed_environment() -> bool:
    """Set torch.distributed's variables, and return whether a launcher started this process as a rank."""
    environment = os.environ
    launcher = next((launcher for launcher in _LAUNCHERS if launcher.world_size in environment), None)
    if launcher is None or environment[launcher.world_size] == "1":
        return "LOCAL_RANK" in environment

    world_size = environment[launcher.world_size]
    rank = environment.get(launcher.rank)
    local_rank = _get_first_variable(variables.local_rank for variables in _LAUNCHERS)
    local_size = _get_first_variable(_LOCAL_SIZE_VARIABLES)
    if not local_size and environment.get("SLURM_STEP_NUM_NODES") == "1":
        local_size = world_size
    is_single_node = local_size == world_size
    if is_single_node:
        local_rank = local_rank or rank
        environment.setdefault("MASTER_ADDR", "127.0.0.1")

    if rank is None or local_rank is None:
        missing_variable = "RANK" if rank is None else "LOCAL_RANK"
        raise UserError(f"The world size is {world_size}, but {missing_variable} is not set. {_LAUNCH_ADVICE}")
    if "MASTER_ADDR" not in environment:
        raise UserError(f"The {world_size} ranks cannot connect. Export MASTER_ADDR, the first machine's address.")

    environment.update(WORLD_SIZE=world_size, RANK=rank, LOCAL_RANK=local_rank)
    environment.setdefault("LOCAL_WORLD_SIZE", local_size or "1")  # SLURM binds each task to separate cores
    environment.setdefault("MASTER_PORT", "29500")
    if not is_single_node and _needs_gloo_interface():
        environment["GLOO_SOCKET_IFNAME"] = _find_interface_to(environment["MASTER_ADDR"])
    return True


def _get_first_variable(names: Iterable[str]) -> str | None:
    return next((os.environ[name] for name in names if name in os.environ), None)


def _needs_gloo_interface() -> bool:
    """Gloo listens on the host name's address. Debian and Ubuntu make that 127.0.1.1, which no other host reaches."""
    master_address = os.environ["MASTER_ADDR"]
    if "GLOO_SOCKET_IFNAME" in os.environ or master_address.startswith(("localhost", "127.", "::1")):
        return False
    try:
        return _is_loopback(socket.gethostbyname(socket.gethostname()))
    except OSError:  # gloo then falls back to the loopback address
        return True


def _find_interface_to(master_address: str) -> str:
    """Return the name of the network interface that has the route to `master_address`, or else the only one."""
    interface_by_address = {
        address.address: interface
        for interface, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and not _is_loopback(address.address)
    }
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect((master_address, 1))  # selects a route, and sends nothing
        local_address = udp_socket.getsockname()[0]
        if local_address in interface_by_address:
            return interface_by_address[local_address]

    # On the master itself, MASTER_ADDR may be the host name, whose route is the loopback interface.
    interfaces = sorted(set(interface_by_address.values()))
    if len(interfaces) != 1:
        raise UserError(
            f"The host name {socket.gethostname()} resolves to a loopback address, which other machines cannot reach. "
            f"Export GLOO_SOCKET_IFNAME with the interface that they share ({', '.join(interfaces) or 'none is up'})."
        )
    return interfaces[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
