// Runs a grid on one host thread. Blocks run in turn; a block's threads are fibers that switch only at barriers.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

struct dim3 { unsigned x, y, z; };
dim3 threadIdx, blockIdx, blockDim, gridDim;

constexpr int MAX_THREADS = 1024, STACK_BYTES = 256 << 10, SHARED_BYTES = 227 << 10, GUARD_BYTES = 1024;

namespace emulator { alignas(16) char dynamic_shared[SHARED_BYTES + GUARD_BYTES]; }

namespace {
enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };

struct Fiber {
    jmp_buf context;
    bool made;
    State state;
    dim3 index;
    unsigned mask;
    unsigned long long value;
};

Fiber fibers[MAX_THREADS];
Fiber* current;
alignas(64) char stacks[MAX_THREADS][STACK_BYTES + 192];  // the odd size spreads them over the cache's sets
unsigned long long exchanged[MAX_THREADS];
jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;
char error[256];

void fail(const char* what) {
    if (!*error)
        snprintf(error, sizeof error, "%s (block %u %u %u, thread %u %u %u)", what, blockIdx.x, blockIdx.y, blockIdx.z,
                 threadIdx.x, threadIdx.y, threadIdx.z);
}

void suspend(State state) {
    current->state = state;
    if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

void serve() {
    for (;;) {
        kernel(arguments);
        suspend(DONE);
    }
}

// ucontext makes the stack; later switches use _longjmp, which needs no system call.
void resume(int thread) {
    current = &fibers[thread];
    threadIdx = current->index;
    if (_setjmp(scheduler)) return;
    if (current->made) _longjmp(current->context, 1);
    current->made = true;
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = stacks[current - fibers];
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, serve, 0);
    setcontext(&start);
}

// Lets go of the lanes whose whole mask has arrived or exited.
bool release_lanes(int first, int lanes) {
    Fiber* warp = fibers + first;
    bool released = false;
    for (int lane = 0; lane < lanes; ++lane) {
        if (warp[lane].state != AT_WARP_BARRIER) continue;
        const unsigned mask = warp[lane].mask;
        bool arrived = mask >> lane & 1;
        for (int other = 0; other < lanes && arrived; ++other)
            if (mask >> other & 1 && warp[other].state != DONE)
                arrived = warp[other].state == AT_WARP_BARRIER && warp[other].mask == mask;
        if (!arrived) continue;
        for (int other = 0; other < 32; ++other) {
            if (!(mask >> other & 1)) continue;
            const bool present = other < lanes && warp[other].state == AT_WARP_BARRIER;
            exchanged[first + other] = present ? warp[other].value : ~0ull;
            if (present) warp[other].state = READY;
        }
        released = true;
    }
    return released;
}

// Each warp runs as far as it can before the next starts, in either order, so that a missing barrier shows.
void run_block(int threads, bool backwards) {
    const int warps = (threads + 31) / 32;
    for (int thread = 0; thread < threads; ++thread) fibers[thread].state = READY;
    for (bool waiting = true; waiting && !*error;) {
        for (int turn = 0; turn < warps; ++turn) {
            const int first = 32 * (backwards ? warps - 1 - turn : turn);
            const int lanes = threads - first < 32 ? threads - first : 32;
            do {
                for (int step = 0; step < lanes && !*error; ++step) {
                    const int thread = first + (backwards ? lanes - 1 - step : step);
                    if (fibers[thread].state == READY) resume(thread);
                }
            } while (!*error && release_lanes(first, lanes));
        }
        waiting = false;
        for (int thread = 0; thread < threads; ++thread) {
            Fiber& fiber = fibers[thread];
            if (fiber.state == AT_WARP_BARRIER) fail("deadlock: some lanes of a mask never reach its warp operation");
            if (fiber.state == AT_BLOCK_BARRIER) fiber.state = READY, waiting = true;
        }
    }
}
}  // namespace

void __syncthreads() { suspend(AT_BLOCK_BARRIER); }

namespace emulator {
const unsigned long long* exchange(unsigned mask, unsigned long long value) {
    current->mask = mask;
    current->value = value;
    suspend(AT_WARP_BARRIER);
    return exchanged + (current - fibers) / 32 * 32;
}
}  // namespace emulator

// Kernels are built with -fsanitize=alignment,null, which calls this: a device faults on such an access.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void* pointer) {
    fail(pointer ? "misaligned address" : "null pointer");
    suspend(DONE);
}

// Returns what went wrong, or an empty string.
extern "C" const char* run_grid(void (*entry)(void**), void** values, const dim3* extents, int shared_bytes) {
    kernel = entry, arguments = values, gridDim = extents[0], blockDim = extents[1], *error = 0;
    const unsigned threads = blockDim.x * blockDim.y * blockDim.z;
    for (unsigned i = 0; i < threads; ++i)
        fibers[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    char* const guard = emulator::dynamic_shared + shared_bytes;
    memset(guard, 0xff, GUARD_BYTES);
    const unsigned long long blocks = 1ull * gridDim.x * gridDim.y * gridDim.z;
    for (unsigned long long i = 0; i < blocks && !*error; ++i) {
        blockIdx = {unsigned(i % gridDim.x), unsigned(i / gridDim.x % gridDim.y), unsigned(i / gridDim.x / gridDim.y)};
        memset(emulator::dynamic_shared, 0xff, shared_bytes);
        run_block(threads, i % 2);
    }
    for (int i = 0; i < GUARD_BYTES; ++i)
        if (guard[i] != char(0xff)) fail("write past the end of dynamic shared memory");
    if (*error)
        for (Fiber& fiber : fibers) fiber.made = false;  // they stopped halfway through the kernel
    return error;
}
