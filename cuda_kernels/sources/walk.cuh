// Finds an element of several strided arrays from its row-major position. gpu/walk.py fills it in.
#pragma once
#include "common.cuh"

template <int RANK, int ARRAYS> struct Walk {
    uint64 positions;
    uint64 sizes[RANK];
    int64 strides[ARRAYS][RANK];

    DEVICE Values<int64, ARRAYS> offsets(uint64 position) const {
        Values<int64, ARRAYS> found = {};
#pragma unroll
        for (int axis = RANK - 1; axis >= 0; --axis) {
            const uint64 outer = axis ? position / sizes[axis] : 0;
            const int64 coordinate = position - outer * sizes[axis];
#pragma unroll
            for (int array = 0; array < ARRAYS; ++array) found[array] += coordinate * strides[array][axis];
            position = outer;
        }
        return found;
    }
};

// A block takes UNROLL consecutive runs of positions, so that each thread has several loads in flight.
// Threads past the end repeat the last position and store the same value: a branch would hold back the later loads.
template <int UNROLL> DEVICE uint64 walk_position(int turn, uint64 positions) {
    return minimum((uint64(blockIdx.x) * UNROLL + turn) * blockDim.x + threadIdx.x, positions - 1);
}
