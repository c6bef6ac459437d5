// Gradient norms and weight updates, over all of a rank's tensors in one launch.
#include "pieces.cuh"

enum FloatType { ABSENT, BFLOAT16, FLOAT16, FLOAT32, FLOAT64 };
enum NormField { VALUES, VALUE_COUNT, VALUE_TYPE };
enum UpdateField { COUNT, DECAY, COPY, COPY_TYPE, MASTER, GRADIENT, FIRST_STATE };

template <int BLOCK_ELEMENTS, typename T, int WORDS> DEVICE double thread_squares(const Piece<WORDS>& piece) {
    constexpr int N = 16 / sizeof(T), UNROLL = 4;
    const T* values = piece.template pointer<const T>(VALUES) + piece.block() * BLOCK_ELEMENTS;
    const int count = min(piece[VALUE_COUNT] - piece.block() * BLOCK_ELEMENTS, int64(BLOCK_ELEMENTS));
    double total = 0;
    for (int at = threadIdx.x * N; at < count; at += UNROLL * THREADS * N) {
        Vector<T, N> loaded[UNROLL];
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) loaded[u] = load_some<N>(values + at + u * THREADS * N, count - at - u * THREADS * N);
#pragma unroll
        for (int i = 0; i < UNROLL * N; ++i) {
            const double value = convert<double>(loaded[i / N][i % N]);
            total += value * value;
        }
    }
    return total;
}

// One sum for each block and no atomics, so the result does not depend on the order in which blocks run.
template <int BLOCK_ELEMENTS, int WORDS>
__global__ void __launch_bounds__(THREADS) block_squares(const __grid_constant__ Table<WORDS> table, double* sums) {
    const Piece<WORDS> piece(table);
    double total;
    switch (piece[VALUE_TYPE]) {
        case BFLOAT16: total = thread_squares<BLOCK_ELEMENTS, bfloat16>(piece); break;
        case FLOAT16: total = thread_squares<BLOCK_ELEMENTS, float16>(piece); break;
        case FLOAT32: total = thread_squares<BLOCK_ELEMENTS, float>(piece); break;
        default: total = thread_squares<BLOCK_ELEMENTS, double>(piece);
    }
    total = block_reduce(total, Sum{});
    if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

__global__ void __launch_bounds__(1024) add_up(double* result, const double* __restrict__ sums, int64 count) {
    double total = 0;
#pragma unroll 8
    for (int64 i = threadIdx.x; i < count; i += blockDim.x) total += sums[i];
    total = block_reduce(total, Sum{});
    if (threadIdx.x == 0) *result = total;
}

// A rule gives the new weight, and updates the element's STATES numbers.
template <typename T> struct AdamW {
    static constexpr int STATES = 2;
    T lr, step_size, eps, beta1, rest1, beta2, rest2;  // step_size and eps include the bias corrections

    DEVICE T operator()(T weight, T gradient, T decay, T* moments) const {
        moments[0] = beta1 * moments[0] + rest1 * gradient;
        moments[1] = beta2 * moments[1] + rest2 * (gradient * gradient);
        return weight * (1 - lr * decay) - step_size * (moments[0] / (sqrt(moments[1]) + eps));
    }
};

template <typename T> struct Momentum {
    static constexpr int STATES = 1;
    T lr, momentum;

    DEVICE T operator()(T weight, T gradient, T decay, T* velocity) const {
        *velocity = momentum * *velocity + (gradient + decay * weight);
        return weight - lr * *velocity;
    }
};

template <typename T> struct Descent {
    static constexpr int STATES = 0;
    T lr;

    DEVICE T operator()(T weight, T gradient, T decay, T*) const { return weight - lr * (gradient + decay * weight); }
};

// Clips, updates and narrows in one pass. A null squared_norm means no clipping.
template <typename T, typename Rule, int BLOCK_ELEMENTS, int WORDS>
__global__ void __launch_bounds__(THREADS)
update(const __grid_constant__ Table<WORDS> table, const Rule rule, const double* squared_norm, double max_norm) {
    constexpr int N = 16 / sizeof(T), SLOTS = Rule::STATES + 1;  // C++ has no arrays of length 0
    const Piece<WORDS> piece(table);
    const T scale = squared_norm ? minimum(1.0, max_norm / (sqrt(*squared_norm) + 1e-6)) : 1.0;
    const T decay = __longlong_as_double(piece[DECAY]);
    const int64 start = piece.block() * BLOCK_ELEMENTS, end = min(piece[COUNT], start + BLOCK_ELEMENTS);
#pragma unroll 1
    for (int64 at = start + threadIdx.x * N; at < end; at += THREADS * N) {
        const int64 left = end - at;
        Vector<T, N> weights = load_some<N>(piece.template pointer<T>(MASTER) + at, left), states[SLOTS];
        const Vector<T, N> gradients = load_some<N>(piece.template pointer<T>(GRADIENT) + at, left);
#pragma unroll
        for (int s = 0; s < Rule::STATES; ++s) states[s] = load_some<N>(piece.template pointer<T>(FIRST_STATE + s) + at, left);
#pragma unroll
        for (int i = 0; i < N; ++i) {
            T state[SLOTS];
            for (int s = 0; s < Rule::STATES; ++s) state[s] = states[s][i];
            weights[i] = rule(weights[i], scale * gradients[i], decay, state);
            for (int s = 0; s < Rule::STATES; ++s) states[s][i] = state[s];
        }
        store_some(piece.template pointer<T>(MASTER) + at, weights, left);
#pragma unroll
        for (int s = 0; s < Rule::STATES; ++s) store_some(piece.template pointer<T>(FIRST_STATE + s) + at, states[s], left);
        switch (piece[COPY_TYPE]) {
            case BFLOAT16: store_some(piece.template pointer<bfloat16>(COPY) + at, weights, left); break;
            case FLOAT16: store_some(piece.template pointer<float16>(COPY) + at, weights, left); break;
            case FLOAT32: store_some(piece.template pointer<float>(COPY) + at, weights, left); break;
            case FLOAT64: store_some(piece.template pointer<double>(COPY) + at, weights, left); break;
        }
    }
}
