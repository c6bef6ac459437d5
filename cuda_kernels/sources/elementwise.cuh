// What generated formulas call where C++ differs from NumPy or has no function.
#pragma once
#include "walk.cuh"

template <typename T> DEVICE T sign(T x) { return x != x ? x : T((x > 0) - (x < 0)); }

template <typename T> DEVICE T magnitude(T x) {
    if constexpr (is_float<T>) return fabs(x);
    else return x < 0 ? -x : x;
}

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }
DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// A negative power of an integer is rounded toward zero.
template <typename T> DEVICE T power(T base, T exponent) {
    if constexpr (is_float<T>) return pow(base, exponent);
    if (exponent < 0 && base != 1 && base != -1) return 0;
    T result = 1;
    for (uint64 bits = exponent; bits; bits >>= 1, base *= base)
        if (bits & 1) result *= base;
    return result;
}

// Takes the sign of the dividend. An integer divided by zero gives zero, as in NumPy.
template <typename T> DEVICE T truncated_remainder(T a, T b) {
    if constexpr (is_float<T>) return fmod(a, b);
    else return b == 0 || b == -1 ? 0 : a % b;
}

template <typename T> DEVICE T floor_remainder(T a, T b) {
    const T rest = truncated_remainder(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <typename T> DEVICE T floor_quotient(T a, T b) {
    const T rest = truncated_remainder(a, b);
    const T overshoot = rest != 0 && (rest < 0) != (b < 0);
    if constexpr (is_float<T>) return b == 0 ? a / b : rint((a - rest) / b) - overshoot;
    else return b == 0 ? 0 : b == -1 ? -a : a / b - overshoot;
}
