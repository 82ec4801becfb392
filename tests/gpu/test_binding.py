"""The binding's signatures, constants and offsets, against AMD's own Python bindings (PyPI hip-python)."""

import ctypes
import re
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

import pytest

from fmha_ref.gpu.device import apis

hip = pytest.importorskip("rocm.bindings.hip", reason="AMD's bindings come with the test extra, on Linux")

FOLDER = Path(hip.__file__).parent
C_TYPES = {
    "int": c_int,
    "hipError_t": c_int,
    "hipDeviceAttribute_t": c_int,
    "unsigned int": c_uint,
    "size_t": c_size_t,
    "char *": c_char_p,
    "char **": POINTER(c_char_p),
    "int *": POINTER(c_int),
    **dict.fromkeys(["void *", "hipDeviceProp_t *", "hipModule_t", "hipFunction_t", "hipStream_t"], c_void_p),
    **dict.fromkeys(["void **", "hipModule_t *", "hipFunction_t *"], POINTER(c_void_p)),
}


@pytest.mark.parametrize("call", [call for call in apis.CALLS.values() if call.hip], ids=lambda call: call.hip)
def test_signature(call):
    loads = re.search(rf'&_(\w+)__funptr, ?"{call.hip}"', (FOLDER / "cyhip.pyx").read_text())
    assert loads, "AMD's bindings load no such symbol"
    declared = re.search(rf"^cdef hipError_t {loads[1]}\((.*?)\)", (FOLDER / "cyhip.pxd").read_text(), re.MULTILINE)
    types = [re.sub(r"const |\w+$", "", parameter).strip() for parameter in declared[1].split(",") if parameter]
    assert tuple(C_TYPES[name] for name in types) == call.parameters


def test_constants():
    assert hip.HIP_LAUNCH_PARAM_BUFFER_POINTER == apis.BUFFER_POINTER
    assert hip.HIP_LAUNCH_PARAM_BUFFER_SIZE == apis.BUFFER_SIZE
    assert apis.HIP.end_of_extra == hip.HIP_LAUNCH_PARAM_END
    assert {name: hip.hipDeviceAttribute_t(number).name for name, number in apis.HIP.attributes.items()} == {
        "compute_units": "hipDeviceAttributeMultiprocessorCount",
        "pci_domain": "hipDeviceAttributePciDomainId",
        "pci_bus": "hipDeviceAttributePciBusId",
        "pci_slot": "hipDeviceAttributePciDeviceId",
    }
    assert hip.hipError_t.hipErrorLaunchFailure == apis.LAUNCH_FAILURE
    assert hip.hipError_t.hipSuccess == 0
    faults = ["hipErrorIllegalAddress", "hipErrorAssert", "hipErrorLaunchFailure"]
    assert [error.name for error in hip.hipError_t if error in apis.KERNEL_FAULTS] == faults


def test_the_architecture_is_where_the_binding_reads_it():
    properties = hip.hipDeviceProp_t()
    assert properties.c_sizeof() == apis.PROPERTIES_BYTES
    ctypes.memmove(properties.as_c_void_p().value + apis.ARCH_NAME_OFFSET - 1, b"?gfx942:xnack-\0", 15)
    assert properties.gcnArchName in ("gfx942:xnack-", b"gfx942:xnack-")
