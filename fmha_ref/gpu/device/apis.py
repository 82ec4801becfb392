"""The two runtimes as data: one set of signatures, and each runtime's symbols and constants."""

from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple


class Call(NamedTuple):
    """Every call returns a status, and 0 is success. Device addresses have 64 bits in both runtimes."""

    hip: str | None
    cuda: str | None
    parameters: tuple[Any, ...]


_OUT_HANDLE, _OUT_INT = POINTER(c_void_p), POINTER(c_int)
_LAUNCH = (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p))

CALLS = {
    "init": Call("hipInit", "cuInit", (c_uint,)),
    "error_name": Call("hipDrvGetErrorName", "cuGetErrorName", (c_int, POINTER(c_char_p))),
    "device_count": Call("hipGetDeviceCount", "cuDeviceGetCount", (_OUT_INT,)),
    "device": Call("hipDeviceGet", "cuDeviceGet", (_OUT_INT, c_int)),
    "device_name": Call("hipDeviceGetName", "cuDeviceGetName", (c_char_p, c_int, c_int)),
    "attribute": Call("hipDeviceGetAttribute", "cuDeviceGetAttribute", (_OUT_INT, c_int, c_int)),
    "properties": Call("hipGetDevicePropertiesR0600", None, (c_void_p, c_int)),
    "retain_context": Call(None, "cuDevicePrimaryCtxRetain", (_OUT_HANDLE, c_int)),  # HIP's context is implicit
    "set_context": Call(None, "cuCtxSetCurrent", (c_void_p,)),
    "allocate": Call("hipMalloc", "cuMemAlloc_v2", (_OUT_HANDLE, c_size_t)),
    "free": Call("hipFree", "cuMemFree_v2", (c_void_p,)),
    "write": Call("hipMemcpyHtoD", "cuMemcpyHtoD_v2", (c_void_p, c_void_p, c_size_t)),
    "read": Call("hipMemcpyDtoH", "cuMemcpyDtoH_v2", (c_void_p, c_void_p, c_size_t)),
    "load_module": Call("hipModuleLoadData", "cuModuleLoadData", (_OUT_HANDLE, c_void_p)),
    "function": Call("hipModuleGetFunction", "cuModuleGetFunction", (_OUT_HANDLE, c_void_p, c_char_p)),
    "launch": Call("hipModuleLaunchKernel", "cuLaunchKernel", _LAUNCH),
    "synchronize": Call("hipDeviceSynchronize", "cuCtxSynchronize", ()),
}

# Keys of a launch's `extra` list, and statuses. They are the same in both runtimes.
BUFFER_POINTER, BUFFER_SIZE = 1, 2
NO_DEVICE = 100
KERNEL_FAULTS = (700, 710, 714, 715, 716, 717, 718, 719)  # illegal address, assertion, CUDA's traps, launch failure

# hipDeviceProp_tR0600, the layout of ROCm 6.0 and later. No attribute gives the architecture's name.
PROPERTIES_BYTES, ARCH_NAME_OFFSET = 1472, 1160


@dataclass(frozen=True)
class Api:
    name: str  # a field of Call
    title: str
    libraries: tuple[str, ...]
    library_variable: str  # names a library to load instead
    end_of_extra: int
    attributes: Mapping[str, int]


HIP = Api(
    name="hip",
    title="HIP runtime",
    libraries=("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"),
    library_variable="FMHA_REF_HIP_LIBRARY",
    end_of_extra=3,
    attributes={"compute_units": 63},
)
CUDA = Api(
    name="cuda",
    title="CUDA driver",
    libraries=("libcuda.so.1",),
    library_variable="FMHA_REF_CUDA_LIBRARY",
    end_of_extra=0,
    attributes={"compute_units": 16, "major": 75, "minor": 76},
)
APIS = {api.name: api for api in (HIP, CUDA)}
