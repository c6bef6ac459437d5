#include "rows.cuh"

// `bias` may be null. A team past the last row repeats that row up to the last barrier, and writes nothing.
template <typename T, typename W, typename Real, bool CENTER, int THREADS, int LANES, int HELD>
__global__ void __launch_bounds__(TEAM_BLOCK<THREADS>)
norm_forward(T* __restrict__ y, Real* __restrict__ means, Real* __restrict__ rstds, const T* __restrict__ x,
             const W* __restrict__ weight, const W* __restrict__ bias, int64 rows, int64 width, Real per_column,
             Real eps) {
    const Columns<THREADS, LANES, HELD> columns = {width};
    const int64 row = team<THREADS>();
    const auto inputs = columns.fetch(x, minimum(row, rows - 1));

    Real mean = 0, squares = 0;
    if constexpr (CENTER) {
        columns.each([&](int slot, int64 column) {
            const auto values = inputs.template at<Real>(slot, column);
#pragma unroll
            for (int i = 0; i < LANES; ++i) mean += values[i];
        });
        mean = team_reduce<THREADS>(mean, Sum()) * per_column;
    }
    columns.each([&](int slot, int64 column) {
        const auto values = inputs.template at<Real>(slot, column);
#pragma unroll
        for (int i = 0; i < LANES; ++i) squares += (values[i] - mean) * (values[i] - mean);
    });
    const Real rstd = rsqrt(team_reduce<THREADS>(squares, Sum()) * per_column + eps);
    if (row >= rows) return;
    if (member<THREADS>() == 0) means[row] = mean, rstds[row] = rstd;
    columns.each([&](int slot, int64 column) {
        auto values = inputs.template at<Real>(slot, column);
        const auto scales = convert<Real>(load<LANES>(weight + column));
        const auto shifts = convert<Real>(bias ? load<LANES>(bias + column) : Vector<W, LANES>{});
#pragma unroll
        for (int i = 0; i < LANES; ++i) values[i] = (values[i] - mean) * rstd * scales[i] + shifts[i];
        store(y + row * width + column, values);
    });
}

// Reads grad and x once, ROWS rows at a time. Each team also sums the gradients of the weight and, when SUMS is 2, of
// the bias over its own rows, into partials[SUMS][teams][width]. The grid is one wave, of RESIDENT blocks on each
// multiprocessor.
template <typename D, typename G, typename T, typename W, typename Real, bool CENTER, int SUMS, int ROWS,
          int RESIDENT, int THREADS, int LANES, int HELD>
__global__ void __launch_bounds__(TEAM_BLOCK<THREADS>, RESIDENT)
norm_backward(D* __restrict__ dx, Real* __restrict__ partials, const G* __restrict__ grad, const T* __restrict__ x,
              const W* __restrict__ weight, const Real* __restrict__ means, const Real* __restrict__ rstds,
              int64 rows, int64 width, Real per_column) {
    using Layout = Columns<THREADS, LANES, HELD>;
    constexpr int BLOCK_TEAMS = TEAM_BLOCK<THREADS> / THREADS;
    const Layout columns = {width};
    const int64 teams = int64(gridDim.x) * BLOCK_TEAMS;
    const auto partial = [&](int sum, int64 column) {
        return partials + (sum * teams + team<THREADS>()) * width + column;
    };
    const auto weights = columns.fetch(weight, 0);

    Vector<Real, LANES> held_sums[HELD][SUMS] = {};
    columns.each([&](int slot, int64 column) {
        if (slot == HELD)
            for (int sum = 0; sum < SUMS; ++sum) store(partial(sum, column), Vector<Real, LANES>{});
    });

    for (int64 block_first = int64(blockIdx.x) * BLOCK_TEAMS * ROWS; block_first < rows; block_first += teams * ROWS) {
        const int64 first = block_first + threadIdx.x / THREADS * ROWS;
        typename Layout::template Row<G> grads[ROWS];
        typename Layout::template Row<T> inputs[ROWS];
        Real mean[ROWS], rstd[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const int64 row = minimum(first + r, rows - 1);
            grads[r] = columns.fetch(grad, row), inputs[r] = columns.fetch(x, row);
            mean[r] = CENTER ? means[row] : 0, rstd[r] = rstds[row];
            if (const int64 next = row + teams * ROWS; next < rows)
                columns.prefetch(grad, next), columns.prefetch(x, next);
        }

        // For each row, the normalised gradient's product with the normalised row and, when centred, with ones.
        Real products[ROWS * (1 + CENTER)] = {};
        columns.each([&](int slot, int64 column) {
            const auto scales = weights.template at<Real>(slot, column);
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const auto dy = grads[r].template at<Real>(slot, column);
                const auto values = inputs[r].template at<Real>(slot, column);
#pragma unroll
                for (int i = 0; i < LANES; ++i) {
                    products[r] += dy[i] * scales[i] * ((values[i] - mean[r]) * rstd[r]);
                    if constexpr (CENTER) products[ROWS + r] += dy[i] * scales[i];
                }
            }
        });
        team_reduce_all<THREADS>(products, Sum());

        columns.each([&](int slot, int64 column) {
            const auto scales = weights.template at<Real>(slot, column);
            Vector<Real, LANES> sums[SUMS];
#pragma unroll
            for (int sum = 0; sum < SUMS; ++sum)
                sums[sum] = slot < HELD ? held_sums[slot][sum] : load<LANES>(partial(sum, column));
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                if (first + r >= rows) continue;
                auto dy = grads[r].template at<Real>(slot, column);
                const auto values = inputs[r].template at<Real>(slot, column);
                const Real slope = products[r] * per_column;
                const Real level = CENTER ? products[CENTER * ROWS + r] * per_column : 0;
#pragma unroll
                for (int i = 0; i < LANES; ++i) {
                    const Real normal = (values[i] - mean[r]) * rstd[r];
                    sums[0][i] += dy[i] * normal;
                    if constexpr (SUMS == 2) sums[1][i] += dy[i];
                    dy[i] = (dy[i] * scales[i] - level - normal * slope) * rstd[r];
                }
                store(dx + (first + r) * width + column, dy);
            }
#pragma unroll
            for (int sum = 0; sum < SUMS; ++sum) {
                if (slot < HELD) held_sums[slot][sum] = sums[sum];
                else store(partial(sum, column), sums[sum]);
            }
        });
    }

    columns.each_held([&](int slot, int64 column) {
#pragma unroll
        for (int sum = 0; sum < SUMS; ++sum) store(partial(sum, column), held_sums[slot][sum]);
    });
}
