#include "walk.cuh"

// Copies rows as `breadth` words of any type.
template <typename W, typename Id, int UNROLL>
__global__ void embedding(W* out, const W* table, const Id* ids, int64 tokens, int64 breadth, int64 start, int64 rows) {
    W held[UNROLL] = {};
    int64 found[UNROLL], columns[UNROLL];
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn) {
        const int64 position = walk_position<UNROLL>(turn, tokens * breadth), token = position / breadth;
        columns[turn] = position - token * breadth;
        found[turn] = int64(ids[token]) - start;
    }
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn)
        if (0 <= found[turn] && found[turn] < rows) held[turn] = table[found[turn] * breadth + columns[turn]];
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn) out[walk_position<UNROLL>(turn, tokens * breadth)] = held[turn];
}

// The gradient sorts the tokens by row and sums each row's in that order. Atomic adds would be simpler, but their order
// varies, and then the replicas of a table drift apart.
// A key holds the row above the token's position, which takes `bits` bits. Ids of earlier shards get the row -1
// and those of later ones `rows`, so that a token's place, and with it the rounding, is the same under every split.
template <typename Id>
__global__ void make_keys(int64* keys, const Id* ids, int64 tokens, int64 start, int64 rows, int bits) {
    const int64 token = global_thread();
    if (token >= tokens) return;
    const int64 row = minimum(maximum(int64(ids[token]), start - 1), start + rows) - start;
    keys[token] = row * (int64(1) << bits) + token;
}

// Merges every WAYS sorted runs of `run` distinct keys, a power of two: a key's place is the count of smaller ones.
template <int WAYS> __global__ void merge_runs(int64* merged, const int64* keys, int64 count, int64 run) {
    const int64 at = global_thread();
    if (at >= count) return;
    const int64 key = keys[at], first = at & ~(run * WAYS - 1);
    int64 smaller[WAYS] = {}, place = first;
    for (int64 step = run; step > 0; step /= 2) {
#pragma unroll
        for (int way = 0; way < WAYS; ++way) {
            const int64 probe = first + way * run + smaller[way] + step - 1;
            const bool less = keys[minimum(probe, count - 1)] < key;
            smaller[way] += (less & (smaller[way] + step <= run) & (probe < count)) * step;
        }
    }
#pragma unroll
    for (int way = 0; way < WAYS; ++way) place += smaller[way];
    merged[place] = key;
}

// Adds the vectors at source(first), ..., source(last - 1) in that order, with several loads in flight.
template <typename Real, int LANES, typename Source>
DEVICE void add_in_order(Vector<Real, LANES>& totals, int64 first, int64 last, Source source) {
#pragma unroll 8
    for (int64 at = first; at < last; ++at) {
        const auto values = convert<Real>(load<LANES>(source(at)));
#pragma unroll
        for (int i = 0; i < LANES; ++i) totals[i] += values[i];
    }
}

// Sums each chunk of CHUNK sorted tokens that all share a row, so that a frequent id is not left to a few threads.
template <typename G, typename Real, int LANES, int CHUNK>
__global__ void sum_chunks(Real* chunk_sums, const G* grad, const int64* keys, int64 tokens, int64 width, int64 rows,
                           int bits) {
    const int64 chunk = global_thread() * LANES / width, column = global_thread() * LANES - chunk * width;
    const int64 first = chunk * CHUNK, last = first + CHUNK, token_mask = (int64(1) << bits) - 1;
    if (last > tokens || keys[first] >> bits != keys[last - 1] >> bits || uint64(keys[first] >> bits) >= rows) return;
    Vector<Real, LANES> totals = {};
    add_in_order(totals, first, last, [&](int64 at) { return grad + (keys[at] & token_mask) * width + column; });
    store(chunk_sums + chunk * width + column, totals);
}

// The threads of a row's first token add its sum to that row. Rows without a token are left as they are.
// With `found`, the output is sparse: it has a line for each sorted token, and `found` gets that token's row.
template <typename Out, typename G, typename Real, int LANES, int CHUNK>
__global__ void sum_rows(Out* out, int64* found, const Real* chunk_sums, const G* grad, const int64* keys, int64 tokens,
                         int64 width, int64 rows, int bits) {
    const int64 first = global_thread() * LANES / width, column = global_thread() * LANES - first * width;
    if (first >= tokens) return;
    const int64 row = keys[first] >> bits, token_mask = (int64(1) << bits) - 1;
    Vector<Real, LANES> totals = {};
    if (found && column == 0) found[first] = row;
    if (uint64(row) >= rows || (first > 0 && keys[first - 1] >> bits == row)) {
        if (found) store(out + first * width + column, totals);
        return;
    }

    if (!found) totals = convert<Real>(load<LANES>(out + row * width + column));
    int64 last = first + 1, step = 1;
    const auto in_row = [&](int64 at) { return at < tokens && keys[at] >> bits == row; };
    for (; in_row(last + step - 1); step *= 2) last += step;
    while (step /= 2)
        if (in_row(last + step - 1)) last += step;

    const int64 first_chunk = (first + CHUNK - 1) / CHUNK, last_chunk = maximum(last / CHUNK, first_chunk);
    const auto of_token = [&](int64 at) { return grad + (keys[at] & token_mask) * width + column; };
    add_in_order(totals, first, minimum(first_chunk * CHUNK, last), of_token);
    add_in_order(totals, first_chunk, last_chunk, [&](int64 chunk) { return chunk_sums + chunk * width + column; });
    add_in_order(totals, last_chunk * CHUNK, last, of_token);
    store(out + (found ? first : row) * width + column, totals);
}
