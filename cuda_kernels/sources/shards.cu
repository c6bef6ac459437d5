// Packing, unpacking and reducing shards.
#include "pieces.cuh"

// A piece is a grid of runs, each contiguous on both sides. Offsets, strides and lengths count Units.
enum CopyField { TO, FROM, RUN, CHUNKS_PER_RUN, CHUNKS, AXES, FIRST_AXIS };
enum AxisField { EXTENT, TO_STRIDE, FROM_STRIDE, AXIS_FIELDS };

// A thread moves UNROLL chunks of N units. Chunks are cut where the destination is aligned, so that all stores but a
// run's first and last are whole vectors, however the source lies.
template <typename Unit, int N, int UNROLL, int WORDS>
__global__ void __launch_bounds__(THREADS)
copy_pieces(const __grid_constant__ Table<WORDS> table, Unit* __restrict__ destination, const Unit* __restrict__ source) {
    const Piece<WORDS> piece(table);
    const int64 first_chunk = piece.block() * (THREADS * UNROLL) + threadIdx.x;
    const uint64 chunks_per_run = piece[CHUNKS_PER_RUN];
    uint64 run[UNROLL];
    int64 to[UNROLL], from[UNROLL], along[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
        const uint64 chunk = first_chunk + u * THREADS;
        run[u] = chunk / chunks_per_run;
        along[u] = (chunk - run[u] * chunks_per_run) * N;
        to[u] = piece[TO], from[u] = piece[FROM];
    }
    const int axes = piece[AXES];
#pragma unroll 1
    for (int axis = 0; axis < axes; ++axis) {  // innermost first
        const int fields = FIRST_AXIS + axis * AXIS_FIELDS;
        const uint64 extent = piece[fields + EXTENT];
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            const uint64 outer = axis + 1 < axes ? run[u] / extent : 0;
            const int64 index = run[u] - outer * extent;
            to[u] += index * piece[fields + TO_STRIDE], from[u] += index * piece[fields + FROM_STRIDE];
            run[u] = outer;
        }
    }
    Vector<Unit, N> values[UNROLL];
    int first[UNROLL], end[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
        along[u] -= uint64(destination + to[u]) / sizeof(Unit) % N;
        first[u] = along[u] < 0 ? -along[u] : 0;
        end[u] = first_chunk + u * THREADS < piece[CHUNKS] ? min(piece[RUN] - along[u], int64(N)) : 0;
        values[u] = load_some<N>(source + from[u] + along[u], end[u], first[u]);
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) store_some(destination + to[u] + along[u], values[u], end[u], first[u]);
}

// A thread reduces 16 bytes of every shard, loading GROUP shards before it uses any.
template <typename T, typename Total, typename Op, int GROUP, int CAPACITY>
__global__ void __launch_bounds__(THREADS)
combine(T* result, const __grid_constant__ Values<int64, CAPACITY> addresses, int64 shards, int64 count) {
    constexpr int N = 16 / sizeof(T);
    const int64 at = global_thread() * N;
    Vector<Total, N> total;
    for (int first = 0; first < shards; first += GROUP) {
        Vector<T, N> values[GROUP];
#pragma unroll
        for (int s = 0; s < GROUP; ++s)
            if (first + s < shards) values[s] = load_some<N>(global_pointer<const T>(addresses[first + s]) + at, count - at);
#pragma unroll
        for (int s = 0; s < GROUP; ++s) {
            if (first + s >= shards) break;
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const Total value = convert<Total>(values[s][i]);
                total[i] = first + s == 0 ? value : Op{}(total[i], value);
            }
        }
    }
    store_some(result + at, total, count - at);
}

// A thread adds to 16 bytes of the total, cut where the total is aligned.
template <typename T, typename X, typename Total>
__global__ void __launch_bounds__(THREADS) accumulate(T* total, const X* x, int64 count) {
    constexpr int N = 16 / sizeof(T);
    const int64 at = global_thread() * N - uint64(total) / sizeof(T) % N;
    const int first = at < 0 ? -at : 0;
    const Vector<T, N> before = load_some<N>(total + at, count - at, first);
    const Vector<X, N> addend = load_some<N>(x + at, count - at, first);
    Vector<Total, N> after;
#pragma unroll
    for (int i = 0; i < N; ++i) after[i] = convert<Total>(before[i]) + convert<Total>(addend[i]);
    store_some(total + at, after, count - at, first);
}
