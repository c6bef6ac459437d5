#include "common.cuh"

// An element of a row, or with an index below 0 none.
template <typename Real> struct Entry {
    Real value;
    int64 index;

    // NaN comes first, then larger values, then lower indices.
    DEVICE bool precedes(const Entry other) const {
        if (index < 0 || other.index < 0) return other.index < 0;
        const bool nan = value != value, other_nan = other.value != other.value;
        if (nan != other_nan) return nan;
        return nan || value == other.value ? index < other.index : value > other.value;
    }
};

// A warp reads its row once for each of the k places, which suits the few choices of a router.
template <typename T> __global__ void top_k(T* values, int64* indices, const T* x, int64 rows, int64 width, int64 k) {
    using Real = Wide<T>;
    const int64 row = global_thread() / WARP;
    const int lane = threadIdx.x % WARP;
    if (row >= rows) return;
    Entry<Real> last = {0, -1};
    for (int64 place = 0; place < k; ++place) {
        Entry<Real> best = {0, -1};
        for (int64 column = lane; column < width; column += WARP) {
            const Entry<Real> entry = {convert<Real>(x[row * width + column]), column};
            if ((place == 0 || last.precedes(entry)) && entry.precedes(best)) best = entry;
        }
#pragma unroll
        for (int distance = WARP / 2; distance > 0; distance /= 2) {
            const Entry<Real> other = {__shfl_xor_sync(FULL_WARP, best.value, distance),
                                       __shfl_xor_sync(FULL_WARP, best.index, distance)};
            if (other.precedes(best)) best = other;
        }
        last = best;
        if (lane == 0) {
            values[row * k + place] = convert<T>(best.value);
            indices[row * k + place] = best.index;
        }
    }
}

template <typename T>
__global__ void top_k_backward(T* dx, const T* grad, const int64* indices, int64 count, int64 k, int64 width) {
    const int64 at = global_thread();
    if (at < count) dx[at / k * width + indices[at]] = grad[at];
}
