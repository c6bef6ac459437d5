// Updates an embedding table from a sparse gradient. One thread owns each element, so there are no atomics.
#include "common.cuh"

// A rule changes a weight and its two states.
template <typename T> struct Adam {
    T step_size, eps, beta1, rest1, beta2, rest2, nesterov;

    DEVICE void operator()(T& weight, T& first, T& second, T gradient) const {
        first = beta1 * first + rest1 * gradient;
        second = beta2 * second + rest2 * (gradient * gradient);
        weight -= step_size * ((nesterov ? beta1 * first + rest1 * gradient : first) / (sqrt(second) + eps));
    }
};

template <typename T> struct Ftrl {
    T lr, l1, l2, power;

    DEVICE T raised(T x) const { return power == T(0.5) ? sqrt(x) : pow(x, power); }

    DEVICE void operator()(T& weight, T& squares, T& total, T gradient) const {
        const T before = raised(squares);
        squares += gradient * gradient;
        const T after = raised(squares);
        total += gradient - (after - before) / lr * weight;
        weight = fabs(total) <= l1 ? T(0) : (copysign(l1, total) - total) / (after / lr + 2 * l2);
    }
};

DEVICE int64 first_not_below(const int64* sorted, int64 count, int64 wanted) {
    int64 low = 0;
    while (low < count) {
        const int64 middle = (low + count) / 2;
        if (sorted[middle] < wanted) low = middle + 1;
        else count = middle;
    }
    return low;
}

// Threads go over the gradient's tokens if LAZY, and else over the table's rows. A null squared_norm means no clipping.
template <typename T, typename Copy, template <typename> class Rule, int LANES, bool LAZY>
__global__ void update_rows(T* __restrict__ weights, T* __restrict__ firsts, T* __restrict__ seconds, Copy* copy,
                            const int64* found, const T* sums, int64 tokens, int64 rows, int64 width,
                            const Rule<T> rule, const double* squared_norm, double max_norm) {
    const int64 line = global_thread() * LANES / width, column = global_thread() * LANES - line * width;
    if (line >= (LAZY ? tokens : rows)) return;
    const int64 row = LAZY ? found[line] : line, token = LAZY ? line : first_not_below(found, tokens, row);
    if (LAZY && (row < 0 || row == rows || (token > 0 && found[token - 1] == row))) return;

    const int64 at = row * width + column;
    Vector<T, LANES> weight = load<LANES>(weights + at), first = load<LANES>(firsts + at);
    Vector<T, LANES> second = load<LANES>(seconds + at), gradient = {};
    if (LAZY || (token < tokens && found[token] == row)) gradient = load<LANES>(sums + token * width + column);
    const T scale = squared_norm ? minimum(1.0, max_norm / (sqrt(*squared_norm) + 1e-6)) : 1.0;
#pragma unroll
    for (int i = 0; i < LANES; ++i) rule(weight[i], first[i], second[i], scale * gradient[i]);
    store(weights + at, weight);
    store(firsts + at, first);
    store(seconds + at, second);
    if (copy) store(copy + at, weight);
}
