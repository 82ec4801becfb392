// Atomics, fences, votes and shuffles. Part of fmha_hip_library.h.
#pragma once

#define FMHA_ATOMIC(name, builtin)                                                                      \
    template <class T, class U>                                                                         \
    FMHA_INTRINSIC T name(T* address, U value) {                                                        \
        return __hip_atomic_##builtin(address, T(value), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);   \
    }
FMHA_ATOMIC(atomicSub, fetch_sub)
FMHA_ATOMIC(atomicAnd, fetch_and)
FMHA_ATOMIC(atomicOr, fetch_or)
FMHA_ATOMIC(atomicXor, fetch_xor)
FMHA_ATOMIC(atomicMin, fetch_min)
FMHA_ATOMIC(atomicMax, fetch_max)
FMHA_ATOMIC(atomicExch, exchange)

template <class T, class U, class V>
FMHA_INTRINSIC T atomicCAS(T* address, U compare, V value) {
    T found = compare;
    __hip_atomic_compare_exchange_strong(address, &found, T(value), __ATOMIC_RELAXED, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
    return found;
}

// fmha_hip.h declares these two forms, which overload resolution prefers.
template <class T> FMHA_INTRINSIC T atomicMax(T* address, T value) { return atomicMax<T, T>(address, value); }
template <class T> FMHA_INTRINSIC T atomicCAS(T* address, T compare, T value) { return atomicCAS<T, T, T>(address, compare, value); }

FMHA_INTRINSIC uint atomicInc(uint* address, uint limit) { return __builtin_amdgcn_atomic_inc32(address, limit, __ATOMIC_RELAXED, "agent"); }
FMHA_INTRINSIC uint atomicDec(uint* address, uint limit) { return __builtin_amdgcn_atomic_dec32(address, limit, __ATOMIC_RELAXED, "agent"); }

template <class Native, class U>
FMHA_INTRINSIC fmha_hip::Narrow<Native> atomicAdd(fmha_hip::Narrow<Native>* address, U value) {
    return atomicAdd(&address->data, fmha_hip::Narrow<Native>(value).data);
}

template <class Native>
FMHA_INTRINSIC fmha_hip::NarrowPair<Native> atomicAdd(fmha_hip::NarrowPair<Native>* address, fmha_hip::NarrowPair<Native> value) {
    using Pair = fmha_hip::NarrowPair<Native>;
    uint* word = reinterpret_cast<uint*>(address);
    uint old = __hip_atomic_load(word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT), expected;
    do {
        expected = old;
        old = atomicCAS(word, expected, __builtin_bit_cast(uint, __builtin_bit_cast(Pair, expected) + value));
    } while (old != expected);
    return __builtin_bit_cast(Pair, old);
}

template <class T, class U>
FMHA_INTRINSIC T unsafeAtomicAdd(T* address, U value) {
    if constexpr (std::is_arithmetic_v<T>) {
        [[clang::atomic(no_fine_grained_memory, no_remote_memory, ignore_denormal_mode)]] {
            return __hip_atomic_fetch_add(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
        }
    } else {
        return atomicAdd(address, value);
    }
}

FMHA_INTRINSIC void __threadfence_block() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup"); }
FMHA_INTRINSIC void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
FMHA_INTRINSIC void __threadfence_system() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }
FMHA_INTRINSIC void __syncwarp(unsigned long long = 0) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
FMHA_INTRINSIC long long clock64() { return __builtin_readcyclecounter(); }

// Votes and shuffles. The mask of a _sync form names the active lanes, so it adds nothing.

FMHA_INTRINSIC unsigned long long __ballot(int predicate) { return __builtin_amdgcn_ballot_w64(predicate); }
FMHA_INTRINSIC unsigned long long __activemask() { return __ballot(1); }
FMHA_INTRINSIC int __any(int predicate) { return __ballot(predicate) != 0; }
FMHA_INTRINSIC int __all(int predicate) { return __ballot(!predicate) == 0; }
FMHA_INTRINSIC unsigned long long __ballot_sync(unsigned long long mask, int predicate) { return __ballot(predicate) & mask; }
FMHA_INTRINSIC int __any_sync(unsigned long long mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
FMHA_INTRINSIC int __all_sync(unsigned long long mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }

namespace fmha_hip {

template <class T>
FMHA_INTRINSIC T from_lane(T value, int lane) {
    int words[(sizeof(T) + 3) / 4] = {};
    __builtin_memcpy(words, &value, sizeof(T));
    for (int& word : words) word = __builtin_amdgcn_ds_bpermute(4 * lane, word);
    __builtin_memcpy(&value, words, sizeof(T));
    return value;
}

}  // namespace fmha_hip

// `other` is a lane of this lane's group of `width`, in which this one is `place`. Outside the group, it keeps its own.
#define FMHA_SHUFFLE(name, Step, other)                                                               \
    template <class T>                                                                                \
    FMHA_INTRINSIC T name(T value, Step step, int width) {                                            \
        width = min(width, warpSize);                                                                 \
        const int lane = __lane_id(), place = lane & (width - 1), source = other;                     \
        return fmha_hip::from_lane(value, source < 0 || source >= width ? lane : lane - place + source); \
    }                                                                                                 \
    template <class T>                                                                                \
    FMHA_INTRINSIC T name##_sync(unsigned long long, T value, Step step, int width = warpSize) {      \
        return name(value, step, width);                                                              \
    }
FMHA_SHUFFLE(__shfl, int, step & (width - 1))
FMHA_SHUFFLE(__shfl_up, unsigned, place - int(step))
FMHA_SHUFFLE(__shfl_down, unsigned, place + int(step))
FMHA_SHUFFLE(__shfl_xor, int, place ^ step)

FMHA_INTRINSIC int __syncthreads_count(int predicate) {
    __shared__ int count;
    __syncthreads();
    if (threadIdx.x + threadIdx.y + threadIdx.z == 0) count = 0;
    __syncthreads();
    if (predicate) atomicAdd(&count, 1);
    __syncthreads();
    return count;
}
FMHA_INTRINSIC int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) != 0; }
FMHA_INTRINSIC int __syncthreads_and(int predicate) { return __syncthreads_count(!predicate) == 0; }
