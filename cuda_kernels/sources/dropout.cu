#include "random.cuh"
#include "walk.cuh"

// The walk's offsets are global indices, counted from `origin`. They are consecutive within a vector.
template <typename T, int RANK, int LANES, int UNROLL>
__global__ void dropout(T* y, const T* x, const int64* seed, uint64 salt, uint32 threshold, Wide<T> scale, int64 origin,
                        const Walk<RANK, 1> walk) {
    Vector<T, LANES> held[UNROLL];
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn)
        held[turn] = load<LANES>(x + walk_position<UNROLL>(turn, walk.positions) * LANES);
    const RandomKey key = random_key(seed, salt);
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn) {
        const uint64 position = walk_position<UNROLL>(turn, walk.positions);
        const uint64 index = origin + walk.offsets(position)[0];
        auto values = convert<Wide<T>>(held[turn]);
#pragma unroll
        for (int i = 0; i < LANES; ++i) values[i] *= is_kept(key, index + i, threshold) ? scale : 0;
        store(y + position * LANES, values);
    }
}
