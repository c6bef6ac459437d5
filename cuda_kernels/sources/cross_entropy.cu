#include "rows.cuh"

// Vocabularies are often odd, so each row is cut into aligned vectors and the few loose columns at its two ends.
// Rows lie `pitch` elements apart, in the logits and in their gradient.
template <int LANES> struct RowCut {
    int64 head, vectors, loose;

    DEVICE RowCut(int64 offset, int64 width)
        : head(minimum(-offset & (LANES - 1), width)), vectors((width - head) / LANES),
          loose(width - vectors * LANES) {}
    DEVICE int64 vector_column(int64 vector) const { return head + vector * LANES; }
    DEVICE int64 loose_column(int64 i) const { return i < head ? i : i + vectors * LANES; }
};

// The sum of exp(x - shift()) over the values seen so far.
template <typename Real> struct RunningSum {
    Real top, total;

    DEVICE Real shift() const { return fabs(top) == infinity<Real>() ? 0 : top; }
    DEVICE void raise(Real to) {
        const Real old = top;
        top = fmax(top, to);
        total *= quick_exp(old - shift());
    }
    template <typename T, int N> DEVICE void add(const Vector<T, N> stored) {
        const auto values = convert<Real>(stored);
        Real highest = values[0], part = 0;
#pragma unroll
        for (int i = 1; i < N; ++i) highest = fmax(highest, values[i]);
        raise(highest);
#pragma unroll
        for (int i = 0; i < N; ++i) part += quick_exp(values[i] - shift());
        total += part;
    }
};

// A team past the last row repeats that row, and writes nothing.
template <typename T, typename Label, int THREADS, int LANES, int UNROLL>
__global__ void __launch_bounds__(TEAM_BLOCK<THREADS>)
cross_entropy_statistics(double* logsumexp, Wide<T>* picked, const T* logits, const Label* labels, int64 rows,
                         int64 width, int64 pitch, int64 start) {
    using Real = Wide<T>;
    const int64 row = minimum(team<THREADS>(), rows - 1);
    const RowCut<LANES> cut(row * pitch, width);
    const int64 label = int64(labels[row]) - start;
    logits += row * pitch;

    RunningSum<Real> sum = {-infinity<Real>(), 0};
    for (int64 first = member<THREADS>(); first < cut.vectors; first += THREADS * UNROLL) {
        Vector<T, LANES> held[UNROLL];
#pragma unroll
        for (int turn = 0; turn < UNROLL; ++turn)
            held[turn] = load<LANES>(logits + cut.vector_column(minimum(first + turn * THREADS, cut.vectors - 1)));
#pragma unroll
        for (int turn = 0; turn < UNROLL; ++turn)
            if (first + turn * THREADS < cut.vectors) sum.add(held[turn]);
    }
#pragma unroll 1
    for (int i = member<THREADS>(); i < cut.loose; i += THREADS) sum.add(load<1>(logits + cut.loose_column(i)));
    const Real at_label = 0 <= label && label < width ? convert<Real>(logits[label]) : 0;

    sum.raise(team_reduce<THREADS>(sum.top, Max()));
    const Real total = team_reduce<THREADS>(sum.total, Sum());
    if (team<THREADS>() >= rows || member<THREADS>() > 0) return;
    logsumexp[row] = double(log(total)) + double(sum.shift()), picked[row] = at_label;
}

// A logsumexp as the nearest Real and the remainder, so that the probabilities of large logits still sum to 1.
template <typename Real> struct Shift {
    Real nearest, remainder;

    DEVICE Shift(double logsumexp) : nearest(Real(logsumexp)), remainder(Real(logsumexp - double(nearest))) {}
    DEVICE Real probability(Real logit) const { return quick_exp(logit - nearest - remainder); }
};

// `label` counts from the first of these logits, and may lie anywhere.
template <typename Real, typename T, int N>
DEVICE Vector<Real, N> logit_gradients(const Vector<T, N> logits, int64 label, Shift<Real> shift, Real grad) {
    auto values = convert<Real>(logits);
    const int hit = uint64(label) < N ? int(label) : -1;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = (shift.probability(values[i]) - (i == hit ? Real(1) : Real(0))) * grad;
    return values;
}

// Each team takes one of a row's `tiles`, of THREADS * UNROLL vectors.
template <typename T, typename Label, typename Real, int THREADS, int LANES, int UNROLL>
__global__ void __launch_bounds__(TEAM_BLOCK<THREADS>)
cross_entropy_backward(T* dlogits, const Real* grad, const T* logits, const Label* labels, const double* logsumexp,
                       int64 rows, int64 width, int64 pitch, int64 start, int64 tiles) {
    const int64 row = team<THREADS>() / tiles, tile = team<THREADS>() - row * tiles;
    if (row >= rows) return;
    const RowCut<LANES> cut(row * pitch, width);
    const int64 label = int64(labels[row]) - start, first = tile * THREADS * UNROLL + member<THREADS>();
    const Real scale = grad[row];
    const Shift<Real> shift(logsumexp[row]);
    logits += row * pitch, dlogits += row * pitch;

    Vector<T, LANES> held[UNROLL] = {};
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn) {
        const int64 vector = first + turn * THREADS;
        if (vector < cut.vectors) held[turn] = load<LANES>(logits + cut.vector_column(vector));
    }
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn) {
        const int64 vector = first + turn * THREADS, column = cut.vector_column(vector);
        if (vector < cut.vectors) store(dlogits + column, logit_gradients(held[turn], label - column, shift, scale));
    }
    if (tile > 0) return;
#pragma unroll 1
    for (int i = member<THREADS>(); i < cut.loose; i += THREADS) {
        const int64 column = cut.loose_column(i);
        store(dlogits + column, logit_gradients(load<1>(logits + column), label - column, shift, scale));
    }
}
