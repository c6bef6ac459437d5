// What CUDA C++ takes for granted, for g++. No standard header is included: each would double the time to compile.
#pragma once

#define EMULATED 1
#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // blocks run one after another

struct dim3 { unsigned x, y, z; };
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

void __syncthreads();

namespace emulator {
extern char dynamic_shared[];

// Waits for the lanes in `mask`, then gives the value that each lane of the warp brought.
const unsigned long long* exchange(unsigned mask, unsigned long long value);

inline int lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }

// What a lane outside the mask holds is undefined on a device, and NaN or -1 here.
template <typename T> T shuffle(unsigned mask, T value, int source) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8, "shuffle 32 or 64 bits");
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof(T));
    bits = exchange(mask, bits)[source];
    if (!(mask >> source & 1)) bits = ~0ull;
    __builtin_memcpy(&value, &bits, sizeof(T));
    return value;
}

// Parameters are described to Python as kind * 65536 + size, so that it can check each argument.
template <typename T> constexpr int kind = __is_class(T) ? 's' : 'i';
template <typename T> constexpr int kind<T*> = 'p';
template <> constexpr int kind<float> = 'f';
template <> constexpr int kind<double> = 'f';

template <typename... P> int describe(void (*)(P...), int* out) {
    ((*out++ = kind<P> * 65536 + sizeof(P)), ...);
    return sizeof...(P);
}

template <int... I> struct Indices {};
template <typename... P, int... I> void call(void (*kernel)(P...), void** arguments, Indices<I...>) {
    kernel(*static_cast<P*>(arguments[I])...);
}
template <typename... P> void call(void (*kernel)(P...), void** arguments) {
    call(kernel, arguments, Indices<__integer_pack(sizeof...(P))...>{});
}
}  // namespace emulator

inline void __syncwarp(unsigned mask = ~0u) { emulator::exchange(mask, 0); }
inline void __threadfence() {}

template <typename T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return emulator::shuffle(mask, value, emulator::lane() / width * width + (source & (width - 1)));
}
template <typename T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
    const int lane = emulator::lane();
    return emulator::shuffle(mask, value, (lane ^ bits) / width > lane / width ? lane : lane ^ bits);
}
template <typename T> T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32) {
    const int lane = emulator::lane();
    return emulator::shuffle(mask, value, lane % width + delta < width ? lane + delta : lane);
}
template <typename T> T __shfl_up_sync(unsigned mask, T value, int delta, int width = 32) {
    const int lane = emulator::lane();
    return emulator::shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
    const unsigned long long* votes = emulator::exchange(mask, vote != 0);
    unsigned ballot = 0;
    for (int lane = 0; lane < 32; ++lane) ballot |= unsigned(votes[lane] == 1) << lane;
    return ballot & mask;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// Threads switch only at barriers, so a plain update is atomic.
#define ATOMIC(name, update) \
    template <typename T, typename U> T name(T* at, U operand) { const T old = *at, x = operand; *at = update; return old; }
ATOMIC(atomicAdd, old + x)
ATOMIC(atomicMax, old > x ? old : x)
ATOMIC(atomicMin, old < x ? old : x)
ATOMIC(atomicOr, old | x)
ATOMIC(atomicExch, x)
#undef ATOMIC
template <typename T> T atomicCAS(T* at, T expected, T x) { const T old = *at; if (old == expected) *at = x; return old; }

#define VECTORS(name, T)                                         \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };           \
    struct alignas(16) name##4 { T x, y, z, w; };                \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }   \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(double, double) VECTORS(int, int) VECTORS(uint, unsigned)
#undef VECTORS

template <typename T> T __ldg(const T* at) { return *at; }
template <typename T> T __ldcs(const T* at) { return *at; }
template <typename T> void __stwb(T* at, T value) { *at = value; }
template <typename T> void __stcs(T* at, T value) { *at = value; }

// In a namespace, so that these do not take the place of the C library's functions that they call.
inline namespace device_math {
#define UNARY(name)                                              \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline float name(float x) { return __builtin_##name##f(x); }    \
    inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                          \
    inline float name##f(float x, float y) { return __builtin_##name##f(x, y); }  \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); }     \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(sqrt) UNARY(tanh) UNARY(sin) UNARY(cos)
UNARY(erf) UNARY(erfc) UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint)
BINARY(pow) BINARY(fmod) BINARY(fmax) BINARY(fmin) BINARY(copysign)
#undef UNARY
#undef BINARY
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float rsqrtf(float x) { return 1 / sqrt(x); }
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __expf(float x) { return exp(x); }
inline float __logf(float x) { return log(x); }
inline float __log2f(float x) { return log2(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
template <typename T> bool isnan(T x) { return __builtin_isnan(x); }
template <typename T> bool isinf(T x) { return __builtin_isinf(x); }
template <typename T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <typename T> T abs(T x) { return x <= 0 ? 0 - x : x; }
template <typename A, typename B> auto min(A a, B b) -> decltype(a + b) { return a < b || b != b ? a : b; }
template <typename A, typename B> auto max(A a, B b) -> decltype(a + b) { return a > b || b != b ? a : b; }
}  // namespace device_math

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
