// A C interface to CK's own host code for one instance. The file that includes this one has included the instance,
// and has defined `Kernel`, `Args`, MAKE_KARGS_AND_GRID, and FIELDS(X), which applies X to each member of `Args`.
#pragma once

#include <setjmp.h>

#include <cstdlib>
#include <type_traits>
#include <variant>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace packer {

enum Status { gave_up = -1, too_large = -2, first_misfit = -3 };  // first_misfit - i: the value of member i

struct Value {
    int64_t given;
    uint64_t integer, second;  // `second` is the other half of a pair
    double real;
};

struct Device {
    char arch[32];
    int32_t compute_units, wave_size;
};

static Device device;
static union {
    jmp_buf point;
    char room[1024];  // the process's C library may save more than the headers of this build expect
} escape;

template <class T>
bool assign(T& member, const Value& value) {
    if constexpr (std::is_pointer_v<T>) {
        member = reinterpret_cast<T>(value.integer);
    } else if constexpr (std::is_floating_point_v<T>) {
        member = value.real;
    } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
        member = static_cast<T>(value.integer);
        return static_cast<uint64_t>(member) == value.integer;
    } else if constexpr (std::is_assignable_v<T&, std::pair<uint64_t, uint64_t>>) {
        member = std::pair<uint64_t, uint64_t>{value.integer, value.second};
    } else {
        return false;
    }
    return true;
}

template <class K, class Kargs>
bool supported(const Kargs& kargs) {
    if constexpr (requires { K::IsSupportedArgument(kargs); }) return K::IsSupportedArgument(kargs);
    return true;
}

// The metadata that a 2026 backward keeps in front of dq_acc. Returns its size, and the size of dq_acc in `rest`.
// `sizes` are batch, hdim_q, nhead_q, seqlen_q and seqlen_k.
template <class K>
int64_t prepare_workspace(void* out, int64_t room, const int32_t* sizes, const int32_t* starts_q,
                          const int32_t* starts_k, int64_t* rest) {
    if constexpr (requires { K::GetWorkspaceHostSize(1); }) {
        const int64_t bytes = K::GetWorkspaceHostSize(sizes[0]);
        if (bytes > room) return too_large;
        int32_t row = sizes[1];
        if constexpr (requires { K::DqAccHdim(row); }) row = K::DqAccHdim(row);
        if (bytes) *rest = K::PrepareWorkspaceHost(out, sizes[0], row, sizes[2], sizes[3], sizes[4], starts_q, starts_k);
        return bytes;
    }
    return 0;
}

}  // namespace packer

// CK's host code asks the runtime about the device. The kernel spec answers.
hipError_t hipGetDevice(int* ordinal) { return *ordinal = 0, hipSuccess; }
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
    *properties = {};
    __builtin_memcpy(properties->gcnArchName, packer::device.arch, sizeof packer::device.arch);
    properties->multiProcessorCount = packer::device.compute_units;
    properties->warpSize = packer::device.wave_size;
    properties->major = packer::device.wave_size == 64 ? 9 : 12;
    return hipSuccess;
}

// No C++ runtime is linked. What is missing for that reason, such as `throw`, is bound to fmha_give_up.
void* operator new(size_t bytes) { return malloc(bytes); }
void* operator new[](size_t bytes) { return malloc(bytes); }
void operator delete(void* block) noexcept { free(block); }
void operator delete[](void* block) noexcept { free(block); }
void operator delete(void* block, size_t) noexcept { free(block); }
void operator delete[](void* block, size_t) noexcept { free(block); }
EXPORT void fmha_give_up() { _longjmp(packer::escape.point, 1); }

EXPORT int64_t fmha_pack(const packer::Device* device, const packer::Value* values, void* out, int64_t room,
                         uint32_t* grid_out) {
    if (_setjmp(packer::escape.point)) return packer::gave_up;
    packer::device = *device;
    Args args{};
    int64_t index = 0;
#define ASSIGN(member)                                                                                         \
    if (values[index].given && !packer::assign(args.member, values[index])) return packer::first_misfit - index; \
    ++index;
    FIELDS(ASSIGN)
    auto [kargs, grid] = MAKE_KARGS_AND_GRID<Kernel>(args);
    if (!packer::supported<Kernel>(kargs)) return packer::gave_up;
    if (static_cast<int64_t>(sizeof kargs) > room) return packer::too_large;
    __builtin_memcpy(out, &kargs, sizeof kargs);
    grid_out[0] = grid.x, grid_out[1] = grid.y, grid_out[2] = grid.z;
    return sizeof kargs;
}

EXPORT int64_t fmha_prepare_workspace(const packer::Device* device, void* out, int64_t room, const int32_t* sizes,
                                      const int32_t* starts_q, const int32_t* starts_k, int64_t* rest) {
    if (_setjmp(packer::escape.point)) return packer::gave_up;
    packer::device = *device;
    return packer::prepare_workspace<Kernel>(out, room, sizes, starts_q, starts_k, rest);
}
