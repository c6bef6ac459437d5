// The counter hash behind dropout. cpu/random.py computes the same bits.
#pragma once

struct RandomKey {
    unsigned int low, high;
};

// The finaliser of SplitMix64 (Steele, Lea and Flood, 2014).
__device__ __forceinline__ unsigned long long scramble(unsigned long long x) {
    x += 0x9E3779B97F4A7C15ull;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
    return x ^ (x >> 31);
}

// `seed` holds (seed, step). Call it once per thread.
__device__ __forceinline__ RandomKey random_key(const long long* seed, unsigned long long salt) {
    const unsigned long long key = scramble(scramble(scramble(seed[0]) ^ seed[1]) ^ salt);
    return RandomKey{(unsigned int)key, (unsigned int)(key >> 32)};
}

// Half of the key enters after the first round, so that no stream is a reordering of another's counters.
__device__ __forceinline__ unsigned int random_bits(RandomKey key, unsigned long long index) {
    unsigned int x = ((unsigned int)index ^ key.low) * 0x9E3779B1u;
    x = ((x ^ (x >> 16)) + key.high + (unsigned int)(index >> 32) * 0x27D4EB2Fu) * 0x85EBCA6Bu;
    return (x ^ (x >> 15)) * 0xC2B2AE35u;
}

// `threshold` comes from drop_threshold in cpu/random.py.
__device__ __forceinline__ bool is_kept(RandomKey key, unsigned long long index, unsigned int threshold) {
    return random_bits(key, index) >= threshold;
}
