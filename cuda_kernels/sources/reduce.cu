#include "common.cuh"

constexpr int REDUCE_THREADS = 256;

// Reduces x[outer][depth][breadth] vectors to out[outer][splits][breadth] vectors, in a fixed order. With `fold` the
// lanes of each result are reduced as well, to one element. A team of `across` x `down` threads, both powers of two,
// takes `across` neighbouring columns of one split.
template <typename Out, typename T, typename Total, typename Op, int LANES, int UNROLL>
__global__ void __launch_bounds__(REDUCE_THREADS)
reduce(Out* out, const T* x, int64 outer, int64 depth, int64 breadth, int64 splits, int across, int down, bool fold,
       Total identity) {
    __shared__ Vector<Total, LANES> of_thread[REDUCE_THREADS];
    const int64 team = global_thread() / (across * down), tiles = (breadth + across - 1) / across;
    const int64 column = team % tiles * across + threadIdx.x % across, part = team / tiles;
    const int level = threadIdx.x / across % down;
    const bool active = column < breadth && part < outer * splits;

    Vector<Total, LANES> totals;
    const auto include = [&](const Vector<Total, LANES> values) {
#pragma unroll
        for (int i = 0; i < LANES; ++i) totals[i] = Op()(totals[i], values[i]);
    };
#pragma unroll
    for (int i = 0; i < LANES; ++i) totals[i] = identity;

    const int64 origin = part / splits * depth * breadth + column, step = splits * down;
    for (int64 first = part % splits * down + level; active && first < depth; first += step * UNROLL) {
        Vector<T, LANES> held[UNROLL];
#pragma unroll
        for (int turn = 0; turn < UNROLL; ++turn)
            held[turn] = load<LANES>(x + (origin + minimum(first + turn * step, depth - 1) * breadth) * LANES);
#pragma unroll
        for (int turn = 0; turn < UNROLL; ++turn)
            if (first + turn * step < depth) include(convert<Total>(held[turn]));
    }

    for (int half = down / 2; half > 0; half /= 2) {
        if (half <= level && level < 2 * half) of_thread[threadIdx.x] = totals;
        __syncthreads();
        if (level < half) include(of_thread[threadIdx.x + half * across]);
    }
    if (!active || level > 0) return;
    if (!fold) return store(out + (part * breadth + column) * LANES, totals);
#pragma unroll
    for (int i = 1; i < LANES; ++i) totals[0] = Op()(totals[0], totals[i]);
    out[part] = convert<Out>(totals[0]);
}
