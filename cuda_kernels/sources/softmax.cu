#include "rows.cuh"

// A team past the last row repeats that row up to the last barrier, and writes nothing.
template <typename T, int THREADS, int LANES, int HELD>
__global__ void __launch_bounds__(TEAM_BLOCK<THREADS>) softmax(T* y, const T* x, int64 rows, int64 width) {
    using Real = Wide<T>;
    const Columns<THREADS, LANES, HELD> columns = {width};
    const int64 row = team<THREADS>();
    const auto scores = columns.fetch(x, minimum(row, rows - 1));

    Real top = -infinity<Real>(), total = 0;
    columns.each([&](int slot, int64 column) {
        const auto values = scores.template at<Real>(slot, column);
#pragma unroll
        for (int i = 0; i < LANES; ++i) top = fmax(top, values[i]);
    });
    top = team_reduce<THREADS>(top, Max());
    columns.each([&](int slot, int64 column) {
        const auto values = scores.template at<Real>(slot, column);
#pragma unroll
        for (int i = 0; i < LANES; ++i) total += quick_exp(values[i] - top);
    });
    const Real scale = 1 / team_reduce<THREADS>(total, Sum());
    if (row >= rows) return;
    columns.each([&](int slot, int64 column) {
        auto values = scores.template at<Real>(slot, column);
#pragma unroll
        for (int i = 0; i < LANES; ++i) values[i] = quick_exp(values[i] - top) * scale;
        store(y + row * width + column, values);
    });
}

template <typename G, typename T, int THREADS, int LANES, int HELD>
__global__ void __launch_bounds__(TEAM_BLOCK<THREADS>)
softmax_backward(T* dx, const G* grad, const T* y, int64 rows, int64 width) {
    using Real = Wide<G, T>;
    const Columns<THREADS, LANES, HELD> columns = {width};
    const int64 row = team<THREADS>();
    const auto grads = columns.fetch(grad, minimum(row, rows - 1));
    const auto probabilities = columns.fetch(y, minimum(row, rows - 1));

    Real expected = 0;
    columns.each([&](int slot, int64 column) {
        const auto dy = grads.template at<Real>(slot, column), p = probabilities.template at<Real>(slot, column);
#pragma unroll
        for (int i = 0; i < LANES; ++i) expected += dy[i] * p[i];
    });
    expected = team_reduce<THREADS>(expected, Sum());
    if (row >= rows) return;
    columns.each([&](int slot, int64 column) {
        auto dy = grads.template at<Real>(slot, column), p = probabilities.template at<Real>(slot, column);
#pragma unroll
        for (int i = 0; i < LANES; ++i) dy[i] = (dy[i] - expected) * p[i];
        store(dx + row * width + column, dy);
    });
}
