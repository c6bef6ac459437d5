// For kernels that work on many arrays, or many pieces of one, in a single launch. The host's side is gpu/pieces.py.
#pragma once
#include "common.cuh"

constexpr int THREADS = 256;

// A row for each piece: the first block that works on it, then the kernel's own fields. It travels in the launch's
// parameters, so it needs no copy to the device and a CUDA graph keeps it.
template <int WORDS> struct Table {
    int64 rows, width, words[WORDS];
};

template <typename T> DEVICE T* global_pointer(int64 address) {
#ifndef EMULATED
    __builtin_assume(__isGlobal(reinterpret_cast<T*>(address)));  // or every access would check which memory it is
#endif
    return reinterpret_cast<T*>(address);
}

// The row that this block works on.
template <int WORDS> struct Piece {
    const Table<WORDS>& table;
    int start;

    DEVICE explicit Piece(const Table<WORDS>& table) : table(table) {
        const int width = table.width;
        int row = 0;
        for (int end = table.rows; end - row > 1;) {
            const int middle = (row + end) / 2;
            if (table.words[middle * width] <= blockIdx.x) row = middle;
            else end = middle;
        }
        start = row * width;
    }
    DEVICE int64 block() const { return blockIdx.x - table.words[start]; }  // counted within the piece
    DEVICE int64 operator[](int field) const { return table.words[start + 1 + field]; }
    template <typename T> DEVICE T* pointer(int field) const { return global_pointer<T>((*this)[field]); }
};

template <int N, typename T> DEVICE bool is_aligned(const T* at) { return uint64(at) % alignof(Vector<T, N>) == 0; }

// Elements first <= i < end of the N at an address of any alignment, and zeros for the others.
template <int N, typename T> DEVICE Vector<T, N> load_some(const T* from, int64 end, int first = 0) {
    if (first <= 0 && end >= N && is_aligned<N>(from)) return load<N>(from);
    const int stop = end < 0 ? 0 : end < N ? end : N;
    Vector<T, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = first <= i && i < stop ? from[i] : T{};
    return values;
}

template <typename T, typename From, int N> DEVICE void store_some(T* to, Vector<From, N> values, int64 end, int first = 0) {
    if (first <= 0 && end >= N && is_aligned<N>(to)) return store(to, values);
    const int stop = end < 0 ? 0 : end < N ? end : N;
#pragma unroll
    for (int i = 0; i < N; ++i)
        if (first <= i && i < stop) to[i] = convert<T>(values[i]);
}
