#include "common.cuh"

// A warp walks along its row, 32 elements at a time.
template <typename T, typename Total> __global__ void cumsum(T* y, const T* x, int64 rows, int64 width, bool reverse) {
    const int64 row = global_thread() / WARP;
    const int lane = threadIdx.x % WARP;
    if (row >= rows) return;
    Total carried = 0;
    for (int64 column = lane; column - lane < width; column += WARP) {
        const int64 at = row * width + (reverse ? width - 1 - column : column);
        Total total = column < width ? convert<Total>(x[at]) : Total(0);
#pragma unroll
        for (int distance = 1; distance < WARP; distance *= 2) {
            const Total earlier = __shfl_up_sync(FULL_WARP, total, distance);
            if (lane >= distance) total += earlier;
        }
        total += carried;
        if (column < width) y[at] = convert<T>(total);
        carried = __shfl_sync(FULL_WARP, total, WARP - 1);
    }
}
