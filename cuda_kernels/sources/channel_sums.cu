#include "common.cuh"

// The sums of a and a * b over the rows and the length of [rows, channels, length] arrays, whose length counts vectors.
// A block adds up one of a channel's `splits` parts, into sums[split, 2, channel].
template <typename A, typename B, int LANES>
__global__ void channel_sums(double* sums, const A* a, const B* b, int64 rows, int64 channels, int64 length,
                             int64 splits) {
    const int64 channel = blockIdx.x % channels, split = blockIdx.x / channels;
    const int64 first = split * blockDim.x + threadIdx.x, step = splits * blockDim.x;
    const int64 down = step / length, across = step % length;
    double total = 0, products = 0;
    for (int64 row = first / length, column = first % length; row < rows; row += down) {
        const int64 at = ((row * channels + channel) * length + column) * LANES;
        const auto left = convert<double>(load<LANES>(a + at)), right = convert<double>(load<LANES>(b + at));
#pragma unroll
        for (int i = 0; i < LANES; ++i) total += left[i], products += left[i] * right[i];
        if ((column += across) >= length) column -= length, ++row;
    }
    total = block_reduce(total, Sum{}), products = block_reduce(products, Sum{});
    sums += 2 * split * channels + channel;
    if (threadIdx.x == 0) sums[0] = total, sums[channels] = products;
}
