"""The devices of this machine, as the commands name them."""

import argparse
from dataclasses import dataclass

import dlops


@dataclass(frozen=True)
class Device:
    id: str  # as dlops.asarray takes it
    name: str
    target: str  # empty for a GPU that this build has no kernels for

    def __str__(self) -> str:
        return f"{self.id} ({self.name})"


def present_devices() -> list[Device]:
    """Every GPU, then the CPU."""
    info = dlops.info()
    gpus = [
        Device(f"{runtime['name']}:{gpu['index']}", gpu["name"], gpu["target"])
        for runtime in info["runtimes"]
        for gpu in runtime["devices"]
    ]
    return [*gpus, Device("cpu", f"{info['cpu']['isa']}, {info['cpu']['threads']} threads", "cpu")]


def add_device_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--device", help="cpu, cuda:N or rocm:N (default: the first GPU, else cpu)")


def choose_device(wanted: str | None) -> Device:
    """The named device, or else the first GPU, or else the CPU."""
    devices = present_devices()
    for device in devices:
        if wanted is None or device.id in (wanted, f"{wanted}:0"):
            return device
    present = ", ".join(device.id for device in devices)
    raise ValueError(f"--device {wanted} is not present; this machine has {present}")
