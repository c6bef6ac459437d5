// Matrix products by one warp, between tiles in shared memory and matrices spread over its registers.
// 16-bit types use the tensor cores from sm_80 on. Everything else uses plain multiply-adds on the same layout.
#pragma once
#include "common.cuh"

#if !defined(WITHOUT_TENSOR_CORES) && (__CUDA_ARCH__ >= 800 || defined(EMULATED))
template <typename T> constexpr bool on_tensor_cores = is_half<T>;
#else
template <typename T> constexpr bool on_tensor_cores = false;
#endif

// The elements in 16 bytes. A tile's rows are padded by one such chunk, which puts eight rows in different banks.
template <typename T> constexpr int CHUNK = 16 / sizeof(T);
template <typename T, int WIDTH> using TileRow = T[WIDTH + CHUNK<T>];

DEVICE int lane() { return threadIdx.x % WARP; }

// The layout of the tensor cores' accumulators: at[r][c] of a lane is the element at (row_of(r), column_of(c)).
// So each row lies within a quad of neighbouring lanes.
constexpr int QUAD = 4;
DEVICE int row_of(int r, int in_lane = lane()) { return 8 * r + in_lane / QUAD; }
DEVICE int column_of(int c, int in_lane = lane()) { return c / 2 * 8 + in_lane % QUAD * 2 + c % 2; }

template <typename Real, int ROWS, int COLUMNS> struct WarpMatrix {
    Real at[ROWS / 8][COLUMNS / QUAD] = {};

    template <typename Visit> DEVICE void each(Visit visit) {
#pragma unroll
        for (int c = 0; c < COLUMNS / QUAD; ++c)
#pragma unroll
            for (int r = 0; r < ROWS / 8; ++r) visit(at[r][c], r, c);
    }
};

// Starts to copy 16 bytes to shared memory, or zeros without reading the source if it is not `present`.
DEVICE void start_copy(void* target, const void* source, bool present) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(uint32(__cvta_generic_to_shared(target))), "l"(source), "r"(present ? 16 : 0) : "memory");
#else
    *static_cast<uint4*>(target) = present ? *static_cast<const uint4*>(source) : uint4{};
#endif
}

// Waits for the copies of the whole block.
DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}

// Starts to fill a tile from rows `first` and on of a matrix of `count` rows. Rows past its end become zeros.
template <int THREADS, typename T, int ROWS, int PITCH>
DEVICE void start_tile(T (&tile)[ROWS][PITCH], const T* matrix, int64 stride, int first, int count) {
    constexpr uint32 PER_ROW = PITCH / CHUNK<T> - 1;
    constexpr uint32 LOWEST_BIT = PER_ROW & ~(PER_ROW - 1), ACROSS = LOWEST_BIT < WARP ? LOWEST_BIT : WARP;
    constexpr int DOWN = THREADS / ACROSS;  // the threads move over the tile as a patch of DOWN by ACROSS chunks
    const int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * CHUNK<T>, left = count - first - row;
    const T* source = matrix + (first + row) * stride + column;
#pragma unroll
    for (int down = 0; down < ROWS; down += DOWN, source += DOWN * stride)
#pragma unroll
        for (int across = 0; across < int(PER_ROW) * CHUNK<T>; across += ACROSS * CHUNK<T>)
            if (down + DOWN <= ROWS || row + down < ROWS)
                start_copy(&tile[row + down][column + across], source + across, down < left);
}

// Writes the first `count` rows. They pass through the warp's own `scratch` rows, to leave in whole chunks.
template <typename T, int PITCH, typename Real, int ROWS, int WIDTH>
DEVICE void store_rows(T* matrix, int64 stride, int count, const WarpMatrix<Real, ROWS, WIDTH>& x,
                       T (*scratch)[PITCH]) {
    __syncwarp();
#pragma unroll
    for (int r = 0; r < ROWS / 8; ++r)
#pragma unroll
        for (int c = 0; c < WIDTH / QUAD; c += 2)
            store(&scratch[row_of(r)][column_of(c)], Vector<Real, 2>{{x.at[r][c], x.at[r][c + 1]}});
    __syncwarp();
    constexpr uint32 PER_ROW = WIDTH / CHUNK<T>;
#pragma unroll 4
    for (uint32 chunk = lane(); chunk < ROWS * PER_ROW; chunk += WARP) {
        const int row = chunk / PER_ROW, column = chunk % PER_ROW * CHUNK<T>;
        if (row < count) store(matrix + row * stride + column, load<CHUNK<T>>(&scratch[row][column]));
    }
}

// Two 16-bit elements in one register.
template <typename T> DEVICE uint32 pack_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32 pair;
    if constexpr (is_same<T, bfloat16>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
#else
    return T(low).bits | uint32(T(high).bits) << 16;
#endif
}

// Loads four 8 by 8 blocks, each into one register. Lane i names row i % 8 of block i / 8.
template <bool TRANSPOSE, typename T> DEVICE void load_blocks(uint32 (&blocks)[4], const T* row) {
#ifdef EMULATED
    const auto rows = reinterpret_cast<const T* const*>(emulator::exchange(FULL_WARP, uint64(row)));
    for (int block = 0, i = row_of(0), j = column_of(0); block < 4; ++block) {
        const T* const* at = rows + 8 * block;
        blocks[block] = TRANSPOSE ? at[j][i].bits | at[j + 1][i].bits << 16 : at[i][j].bits | at[i][j + 1].bits << 16;
    }
#else
#define LOAD_BLOCKS(option)                                                                    \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];"  \
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])          \
                 : "r"(uint32(__cvta_generic_to_shared(row))))
    if constexpr (TRANSPOSE) LOAD_BLOCKS(".trans");
    else LOAD_BLOCKS("");
#endif
}

// Adds a (16 by 16) times b (16 by 8) to two columns each of an upper and a lower row of a WarpMatrix.
template <typename T> DEVICE void multiply_blocks(float* upper, float* lower, const uint32 (&a)[4], const uint32* b) {
#ifdef EMULATED
    const uint32 words[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
    float held[12];
    for (int i = 0; i < 12; ++i) held[i] = reinterpret_cast<const T*>(words)[i];
    const auto lanes = reinterpret_cast<const float* const*>(emulator::exchange(FULL_WARP, uint64(held)));
    for (int c = 0; c < 2; ++c)
        for (int k = 0, row = QUAD * row_of(0), column = QUAD * column_of(c); k < 16; ++k) {
            const float* left = lanes[row + k % 8 / 2] + k / 8 * 4 + k % 2;
            const float right = lanes[column + k % 8 / 2][8 + k / 8 * 2 + k % 2];
            upper[c] += left[0] * right, lower[c] += left[2] * right;
        }
    __syncwarp();
#else
#define MULTIPLY_BLOCKS(type)                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "         \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (is_same<T, bfloat16>) MULTIPLY_BLOCKS("bf16");
    else MULTIPLY_BLOCKS("f16");
#endif
}

// Adds the products of each 16 rows of a with 16 columns of b, which start at `column` of the sum.
template <typename T, int ROWS, int COLUMNS>
DEVICE void multiply_strip(WarpMatrix<float, ROWS, COLUMNS>& sum, int column, const uint32 (&a)[ROWS / 16][4],
                           const uint32 (&b)[4]) {
#pragma unroll
    for (int m = 0; m < ROWS / 16; ++m)
#pragma unroll
        for (int half = 0; half < 4; half += 2) {
            const int c = column / QUAD + half;
            multiply_blocks<T>(&sum.at[2 * m][c], &sum.at[2 * m + 1][c], a[m], b + half);
        }
}

// ROWS rows of a times the transpose of the tile b.
template <int ROWS, typename T, int COLUMNS, int PITCH>
DEVICE WarpMatrix<Wide<T>, ROWS, COLUMNS> times_transposed(const T (*a)[PITCH], const T (&b)[COLUMNS][PITCH]) {
    constexpr int WIDTH = PITCH - CHUNK<T>;
    WarpMatrix<Wide<T>, ROWS, COLUMNS> sum;
    if constexpr (on_tensor_cores<T>) {
#pragma unroll
        for (int k = 0; k < WIDTH; k += 16) {
            uint32 left[ROWS / 16][4], right[4];
#pragma unroll
            for (int m = 0; m < ROWS / 16; ++m)
                load_blocks<false>(left[m], &a[16 * m + lane() % 16][k + lane() / 16 * 8]);
#pragma unroll
            for (int n = 0; n < COLUMNS; n += 16) {
                load_blocks<false>(right, &b[n + lane() / 16 * 8 + lane() % 8][k + lane() / 8 % 2 * 8]);
                multiply_strip<T>(sum, n, left, right);
            }
        }
    } else {
#pragma unroll 2
        for (int k = 0; k < WIDTH; k += CHUNK<T>) {
            Vector<Wide<T>, CHUNK<T>> left[ROWS / 8];
#pragma unroll
            for (int r = 0; r < ROWS / 8; ++r) left[r] = convert<Wide<T>>(load<CHUNK<T>>(&a[row_of(r)][k]));
#pragma unroll
            for (int c = 0; c < COLUMNS / QUAD; ++c) {
                const auto right = convert<Wide<T>>(load<CHUNK<T>>(&b[column_of(c)][k]));
#pragma unroll
                for (int i = 0; i < CHUNK<T>; ++i)
#pragma unroll
                    for (int r = 0; r < ROWS / 8; ++r) sum.at[r][c] += left[r][i] * right[i];
            }
        }
    }
    return sum;
}

// Adds a times the tile b to the sum.
template <typename Real, int ROWS, int WIDTH, int INNER, typename T, int PITCH>
DEVICE void add_product(WarpMatrix<Real, ROWS, WIDTH>& sum, const WarpMatrix<Real, ROWS, INNER>& a,
                        const T (&b)[INNER][PITCH]) {
    if constexpr (on_tensor_cores<T>) {
#pragma unroll
        for (int k = 0; k < INNER; k += 16) {
            uint32 left[ROWS / 16][4], right[4];
#pragma unroll
            for (int r = 0; r < ROWS / 8; ++r)
#pragma unroll
                for (int half = 0; half < 4; half += 2)
                    left[r / 2][half + r % 2] = pack_pair<T>(a.at[r][k / QUAD + half], a.at[r][k / QUAD + half + 1]);
#pragma unroll
            for (int n = 0; n < WIDTH; n += 16) {
                load_blocks<true>(right, &b[k + lane() % 16][n + lane() / 16 * 8]);
                multiply_strip<T>(sum, n, left, right);
            }
        }
    } else {
#pragma unroll 1
        for (int holder = 0; holder < QUAD; ++holder)  // the lane of each quad whose columns of a are used
#pragma unroll
            for (int k = 0; k < INNER / QUAD; ++k) {
                Real left[ROWS / 8];
#pragma unroll
                for (int r = 0; r < ROWS / 8; ++r) left[r] = __shfl_sync(FULL_WARP, a.at[r][k], holder, QUAD);
#pragma unroll
                for (int c = 0; c < WIDTH / QUAD; c += 2) {
                    const auto right = convert<Real>(load<2>(&b[k / 2 * 8 + 2 * holder + k % 2][column_of(c)]));
#pragma unroll
                    for (int r = 0; r < ROWS / 8; ++r)
                        sum.at[r][c] += left[r] * right[0], sum.at[r][c + 1] += left[r] * right[1];
                }
            }
    }
}
