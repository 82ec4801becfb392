"""A GPU's PCI device id, which tells apart the products of one architecture, such as an MI308 and an MI300X."""

from pathlib import Path

DEVICES = Path("/sys/bus/pci/devices")


def device_id(domain: int, bus: int, slot: int) -> int | None:
    """The id of the device at this PCI address, or None if Linux does not list it. Partitions share function 0.

    HIP has an attribute for the id, but its number is not stable: 10020 in ROCm 10, and 10019 in code for earlier ones.
    """
    try:
        return int((DEVICES / f"{domain:04x}:{bus:02x}:{slot:02x}.0" / "device").read_text(), 16)
    except (OSError, ValueError):
        return None
