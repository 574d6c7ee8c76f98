// Runs `kernels.cu` on a CPU, for the tests. A block's threads are fibres, which take turns up to each barrier.

#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <vector>

struct Index {
    unsigned x, y, z;
};
static thread_local Index threadIdx, blockIdx, gridDim;
static thread_local ucontext_t scheduler, fibres[THREADS];

#define __global__
#define __device__
#define __shared__ static thread_local

static void __syncthreads() { swapcontext(&fibres[threadIdx.x], &scheduler); }
static float rsqrtf_on_cpu(float value) { return 1 / sqrtf(value); }
#define rsqrtf rsqrtf_on_cpu

template <class To, class From>
static To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
#define __uint_as_float same_bits<float, unsigned>
#define __float_as_uint same_bits<unsigned, float>

#include "kernels.cu"

static thread_local struct {
    void (*kernel)(Arguments);
    Arguments arguments;
    bool has_ended[THREADS];
} running;

static void run_thread() {
    running.kernel(running.arguments);
    running.has_ended[threadIdx.x] = true;
}

static void run_block() {
    const size_t stack_bytes = 1 << 16;
    static thread_local std::vector<char> stacks(THREADS * stack_bytes);
    for (unsigned thread = 0; thread < THREADS; thread++) {
        getcontext(&fibres[thread]);
        fibres[thread].uc_stack = {&stacks[thread * stack_bytes], 0, stack_bytes};
        fibres[thread].uc_link = &scheduler;
        makecontext(&fibres[thread], run_thread, 0);
        running.has_ended[thread] = false;
    }
    // The order changes at each barrier, so that a kernel that depends on it goes wrong.
    for (unsigned left = THREADS, order = 0; left > 0; order ^= THREADS - 1) {
        for (unsigned turn = 0; turn < THREADS; turn++) {
            threadIdx = {turn ^ order, 0, 0};
            if (running.has_ended[threadIdx.x]) continue;
            swapcontext(&scheduler, &fibres[threadIdx.x]);
            left -= running.has_ended[threadIdx.x];
        }
    }
}

extern "C" void emulate(void (*kernel)(Arguments), const unsigned* grid, const Arguments* arguments) {
    running.kernel = kernel;
    running.arguments = *arguments;
    gridDim = {grid[0], grid[1], grid[2]};
    for (unsigned block = 0; block < grid[0] * grid[1] * grid[2]; block++) {
        blockIdx = {block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1]};
        run_block();
    }
}
