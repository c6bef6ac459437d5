// Copies a stack of matrices to another leading dimension. One side is not aligned, so elements move one at a time.
#include "common.cuh"

// A block moves one piece of one line.
template <typename T, int ITEMS>
__global__ void copy_lines(T* target, int64 target_batch_stride, int64 target_pitch, const T* source,
                           int64 source_batch_stride, int64 source_pitch, uint32 lines, uint32 pieces, int64 length) {
    const uint32 piece = blockIdx.x % pieces, line = blockIdx.x / pieces % lines, matrix = blockIdx.x / pieces / lines;
    const int64 first = int64(piece) * ITEMS * blockDim.x + threadIdx.x;
    target += matrix * target_batch_stride + line * target_pitch + first;
    source += matrix * source_batch_stride + line * source_pitch + first;
    T held[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
        if (i * blockDim.x < length - first) held[i] = source[i * blockDim.x];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
        if (i * blockDim.x < length - first) target[i * blockDim.x] = held[i];
}
