"""A GPU's PCI device id, by which AITER tells an MI308 from other gfx942 parts."""

from pathlib import Path

DEVICES = Path("/sys/bus/pci/devices")


def device_id(domain: int, bus: int, slot: int) -> int | None:
    """The id of the device at this PCI address, or None if Linux does not list it. Partitions share function 0.

    HIP has an attribute for the id, but its number is 10019 in AITER's source and 10020 in ROCm 10.
    """
    try:
        return int((DEVICES / f"{domain:04x}:{bus:02x}:{slot:02x}.0" / "device").read_text(), 16)
    except (OSError, ValueError):
        return None
