"""The two runtimes as data: one set of signatures, each runtime's symbols and constants, and how a kernel fails."""

from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from typing import NamedTuple

from fmha_ref.problem.errors import Unavailable


class KernelFailure(Unavailable):
    """A kernel faulted or did not end. The device is closed."""

    def __init__(self, message: str, kind: str = "gpu_fault", address: int | None = None) -> None:
        super().__init__(message)
        self.kind = kind  # or gpu_hang
        self.address = address  # the faulting page, if the runtime names it


class ApiCall(NamedTuple):
    """A function's symbols and parameter types. Each returns a status, and 0 is success."""

    hip: str | None
    cuda: str | None
    parameters: tuple[type, ...]


_OUT_HANDLE, _OUT_INT = POINTER(c_void_p), POINTER(c_int)
_LAUNCH: tuple[type, ...] = (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p))

CALLS = {
    "init": ApiCall("hipInit", "cuInit", (c_uint,)),
    "error_name": ApiCall("hipDrvGetErrorName", "cuGetErrorName", (c_int, POINTER(c_char_p))),
    "device_count": ApiCall("hipGetDeviceCount", "cuDeviceGetCount", (_OUT_INT,)),
    "device": ApiCall("hipDeviceGet", "cuDeviceGet", (_OUT_INT, c_int)),
    "device_name": ApiCall("hipDeviceGetName", "cuDeviceGetName", (c_char_p, c_int, c_int)),
    "attribute": ApiCall("hipDeviceGetAttribute", "cuDeviceGetAttribute", (_OUT_INT, c_int, c_int)),
    "properties": ApiCall("hipGetDevicePropertiesR0600", None, (c_void_p, c_int)),
    "retain_context": ApiCall(None, "cuDevicePrimaryCtxRetain", (_OUT_HANDLE, c_int)),  # HIP's context is implicit
    "set_context": ApiCall(None, "cuCtxSetCurrent", (c_void_p,)),
    "allocate": ApiCall("hipMalloc", "cuMemAlloc_v2", (_OUT_HANDLE, c_size_t)),
    "free": ApiCall("hipFree", "cuMemFree_v2", (c_void_p,)),
    "write": ApiCall("hipMemcpyHtoD", "cuMemcpyHtoD_v2", (c_void_p, c_void_p, c_size_t)),
    "read": ApiCall("hipMemcpyDtoH", "cuMemcpyDtoH_v2", (c_void_p, c_void_p, c_size_t)),
    "load_module": ApiCall("hipModuleLoadData", "cuModuleLoadData", (_OUT_HANDLE, c_void_p)),
    "function": ApiCall("hipModuleGetFunction", "cuModuleGetFunction", (_OUT_HANDLE, c_void_p, c_char_p)),
    "launch": ApiCall("hipModuleLaunchKernel", "cuLaunchKernel", _LAUNCH),
    "synchronize": ApiCall("hipDeviceSynchronize", "cuCtxSynchronize", ()),
}

# Keys of a launch's `extra` list, and statuses. They are the same in both runtimes.
BUFFER_POINTER, BUFFER_SIZE = 1, 2
KERNEL_FAULTS = (700, 710, 714, 715, 716, 717, 718, 719)  # illegal address, assertion, CUDA's traps, launch failure
LAUNCH_FAILURE = 719  # From HIP's launch call itself, it means a block above the kernel's launch bounds.

# hipDeviceProp_tR0600, the layout of ROCm 6.0 and later. No attribute gives the architecture's name.
PROPERTIES_BYTES, ARCH_NAME_OFFSET = 1472, 1160


@dataclass(frozen=True)
class Api:
    """Where to find one runtime, and the constants in which it differs from the other."""

    name: str  # a field of ApiCall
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
    attributes={"compute_units": 63, "pci_domain": 69, "pci_bus": 67, "pci_slot": 68},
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
