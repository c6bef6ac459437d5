// Unfolding, folding and pooling. A thread gathers one element of the result, so that results are repeatable.
#include "common.cuh"

// Tap t of window n reads the position n * stride - padding + t * dilation.
struct Axis {
    int length, count, window, stride, padding, dilation;

    DEVICE int64 position(int n, int tap) const { return int64(n) * stride - padding + int64(tap) * dilation; }
    DEVICE bool holds(int64 position) const { return 0 <= position && position < length; }

    // The window whose tap reads a position, or -1.
    DEVICE int reader(int position, int tap) const {
        const int64 start = int64(position) + padding - int64(tap) * dilation;
        if (start < 0) return -1;
        const uint32 n = uint32(start) / stride;
        return n * stride == start && n < uint32(count) ? n : -1;
    }

    // The elements of an undilated window in the image, or in the padded one.
    DEVICE int covered(int n, bool padded) const {
        const int start = position(n, 0), margin = padded ? padding : 0;
        return min(start + window, length + margin) - max(start, -margin);
    }
};

struct Windows { Axis down, across; };

// An element of planes with these lengths. The grid has one run of blocks for each plane.
struct Element {
    int64 plane, index;
    int row, column;
    bool exists;

    DEVICE Element(int rows, int columns) {
        const uint32 size = rows * columns, blocks = (size + blockDim.x - 1) / blockDim.x;
        const uint32 within = blockIdx.x % blocks * blockDim.x + threadIdx.x;
        plane = blockIdx.x / blocks, index = plane * size + within;
        row = within / columns, column = within % columns, exists = within < size;
    }
};

// Calls use(position in the plane) for each tap of a window that lies in the image.
template <typename Use> DEVICE void each_tap(const Windows& w, const Element& window, Use use) {
    for (int i = 0; i < w.down.window; ++i) {
        const int64 row = w.down.position(window.row, i);
        for (int j = 0; j < w.across.window && w.down.holds(row); ++j) {
            const int64 column = w.across.position(window.column, j);
            if (w.across.holds(column)) use(int(row * w.across.length + column));
        }
    }
}

// Calls use(tap, y, x) for each window that reads an element of the image.
template <typename Use> DEVICE void each_reader(const Windows& w, const Element& element, Use use) {
    for (int i = 0; i < w.down.window; ++i) {
        const int y = w.down.reader(element.row, i);
        for (int j = 0; j < w.across.window && y >= 0; ++j) {
            const int x = w.across.reader(element.column, j);
            if (x >= 0) use(i * w.across.window + j, y, x);
        }
    }
}

// x[sample, channel, row, column], whose rows follow each other, to columns[channel, tap, sample, y, x].
template <typename T>
__global__ void unfold(T* columns, const T* x, const Windows w, int64 samples, int64 sample_stride,
                       int64 channel_stride) {
    const Element at(w.down.count, w.across.count);
    if (!at.exists) return;
    const int64 channel = uint32(at.plane) / uint32(samples), sample = at.plane - channel * samples;
    const int64 windows = int64(w.down.count) * w.across.count, tap_stride = samples * windows;
    x += sample * sample_stride + channel * channel_stride;
    columns += channel * (w.down.window * w.across.window - 1) * tap_stride + at.index;
    for (int i = 0; i < w.down.window; ++i)
        for (int j = 0; j < w.across.window; ++j, columns += tap_stride) {
            const int64 row = w.down.position(at.row, i), column = w.across.position(at.column, j);
            *columns = w.down.holds(row) && w.across.holds(column) ? x[row * w.across.length + column] : T(0);
        }
}

template <typename T>
__global__ void fold(T* x, const Wide<T>* columns, const Windows w, int64 samples, int64 channels) {
    const Element at(w.down.length, w.across.length);
    if (!at.exists) return;
    const int64 sample = uint32(at.plane) / uint32(channels), channel = at.plane - sample * channels;
    const int64 windows = int64(w.down.count) * w.across.count, tap_stride = samples * windows;
    columns += channel * w.down.window * w.across.window * tap_stride + sample * windows;
    Wide<T> sum = 0;
    each_reader(w, at, [&](int tap, int y, int n) { sum += columns[tap * tap_stride + y * w.across.count + n]; });
    x[at.index] = convert<T>(sum);
}

template <typename T> __global__ void max_pool(T* y, int* found, const T* x, const Windows w) {
    const Element at(w.down.count, w.across.count);
    if (!at.exists) return;
    x += at.plane * w.down.length * w.across.length;
    Wide<T> largest = -infinity<Wide<T>>();
    int winner = -1;
    each_tap(w, at, [&](int position) {
        const Wide<T> value = convert<Wide<T>>(x[position]);
        if (value > largest || value != value || winner < 0) largest = value, winner = position;
    });
    y[at.index] = convert<T>(largest), found[at.index] = winner;
}

template <typename T> __global__ void max_pool_backward(T* dx, const T* grad, const int* found, const Windows w) {
    const Element at(w.down.length, w.across.length);
    if (!at.exists) return;
    Wide<T> sum = 0;
    each_reader(w, at, [&](int, int y, int x) {
        const int64 window = (at.plane * w.down.count + y) * w.across.count + x;
        if (found[window] == at.row * w.across.length + at.column) sum += convert<Wide<T>>(grad[window]);
    });
    dx[at.index] = convert<T>(sum);
}

DEVICE int divisor_of(const Windows& w, int y, int x, bool padded, int64 divisor) {
    return divisor ? divisor : w.down.covered(y, padded) * w.across.covered(x, padded);
}

template <typename T> __global__ void avg_pool(T* y, const T* x, const Windows w, bool padded, int64 divisor) {
    const Element at(w.down.count, w.across.count);
    if (!at.exists) return;
    x += at.plane * w.down.length * w.across.length;
    Wide<T> sum = 0;
    each_tap(w, at, [&](int position) { sum += convert<Wide<T>>(x[position]); });
    y[at.index] = convert<T>(sum / divisor_of(w, at.row, at.column, padded, divisor));
}

template <typename T>
__global__ void avg_pool_backward(T* dx, const T* grad, const Windows w, bool padded, int64 divisor) {
    const Element at(w.down.length, w.across.length);
    if (!at.exists) return;
    grad += at.plane * w.down.count * w.across.count;
    Wide<T> sum = 0;
    each_reader(w, at, [&](int, int y, int x) {
        sum += convert<Wide<T>>(grad[y * w.across.count + x]) / divisor_of(w, y, x, padded, divisor);
    });
    dx[at.index] = convert<T>(sum);
}
