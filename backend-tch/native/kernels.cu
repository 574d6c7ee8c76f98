// The fused kernels. `kernels.rs` defines IS_BF16 and THREADS, and gives each kernel's shapes.
// They use only shared memory and __syncthreads, so that `emulator.cpp` can run them on a CPU.

typedef long long i64;

struct Arguments {
    void* tensors[10];
    i64 sizes[6];
    float scalar;
};

#if IS_BF16
typedef unsigned short Real;
__device__ inline float load(Real value) { return __uint_as_float((unsigned)value << 16); }
__device__ inline Real store(float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float Real;
__device__ inline float load(Real value) { return value; }
__device__ inline Real store(float value) { return value; }
#endif

#define KERNEL(name) extern "C" __global__ void name(Arguments a)
#define TENSOR(Type, index) ((Type*)a.tensors[index])
#define EACH(index, count) for (i64 index = threadIdx.x; index < (count); index += THREADS)
#define MINUS_INFINITY __uint_as_float(0xff800000u)

// The sum, or the largest, of the block's values.
template <bool is_max>
__device__ float reduce(float value) {
    __shared__ float cells[THREADS];
    __syncthreads();
    cells[threadIdx.x] = value;
    __syncthreads();
    for (unsigned half = THREADS / 2; half > 0; half /= 2) {
        if (threadIdx.x < half) {
            float own = cells[threadIdx.x], other = cells[threadIdx.x + half];
            cells[threadIdx.x] = is_max ? fmaxf(own, other) : own + other;
        }
        __syncthreads();
    }
    return cells[0];
}

__device__ float inverse_rms(const Real* values, i64 count, float epsilon) {
    float squares = 0;
    EACH(i, count) squares += load(values[i]) * load(values[i]);
    return rsqrtf(reduce<false>(squares) / count + epsilon);
}

__device__ float largest(const Real* values, i64 count) {
    float most = MINUS_INFINITY;
    EACH(i, count) most = fmaxf(most, load(values[i]));
    return reduce<true>(most);
}

KERNEL(add_and_normalize) {
    i64 width = a.sizes[0], start = blockIdx.x * width;
    Real *hidden = TENSOR(Real, 0) + start, *change = TENSOR(Real, 1), *weight = TENSOR(Real, 2);
    if (change) EACH(i, width) hidden[i] = store(load(hidden[i]) + load(change[start + i]));
    float scale = inverse_rms(hidden, width, a.scalar);
    EACH(i, width) TENSOR(Real, 3)[start + i] = store(load(hidden[i]) * scale * load(weight[i]));
}

KERNEL(swiglu) {
    i64 width = a.sizes[0], i = (i64)blockIdx.y * THREADS + threadIdx.x;
    const Real* row = TENSOR(Real, 0) + 2 * width * blockIdx.x;
    if (i >= width) return;
    float gate = load(row[i]);
    TENSOR(Real, 1)[width * blockIdx.x + i] = store(gate / (1 + expf(-gate)) * load(row[width + i]));
}

// A block has one head. Queries stay where they are; keys and values go to the cache.
KERNEL(rotate_and_cache) {
    i64 heads = a.sizes[0], kv_heads = a.sizes[1], dim = a.sizes[2];
    i64 sequence = blockIdx.x, head = blockIdx.y, position = TENSOR(int, 1)[sequence], slot = TENSOR(int, 2)[sequence];
    Real* from = TENSOR(Real, 0) + (sequence * (heads + 2 * kv_heads) + head) * dim;
    bool is_query = head < heads, is_value = head >= heads + kv_heads;
    Real* to = is_query ? from : TENSOR(Real, is_value ? 4 : 3) + (slot * kv_heads + (head - heads) % kv_heads) * dim;
    if (is_value) {
        EACH(i, dim) to[i] = from[i];
        return;
    }
    const Real* norm = TENSOR(Real, is_query ? 6 : 7);
    float attention_factor = TENSOR(float, 5)[dim / 2];
    float scale = attention_factor * (norm ? inverse_rms(from, dim, a.scalar) : 1);
    EACH(i, dim / 2) {
        i64 j = i + dim / 2;
        float first = load(from[i]) * scale * (norm ? load(norm[i]) : 1);
        float second = load(from[j]) * scale * (norm ? load(norm[j]) : 1);
        float angle = position * TENSOR(float, 5)[i], cosine = cosf(angle), sine = sinf(angle);
        to[i] = store(first * cosine - second * sine);
        to[j] = store(second * cosine + first * sine);
    }
}

KERNEL(log_sum_exp) {
    i64 vocabulary = a.sizes[0];
    const Real* logits = TENSOR(Real, 0) + blockIdx.x * vocabulary;
    float peak = largest(logits, vocabulary), sum = 0;
    EACH(id, vocabulary) sum += expf((load(logits[id]) - peak) * a.scalar);
    sum = reduce<false>(sum);
    if (threadIdx.x == 0) TENSOR(float, 1)[blockIdx.x] = peak * a.scalar + logf(sum);
}

KERNEL(scaled_softmax) {
    i64 vocabulary = a.sizes[0], start = blockIdx.x * vocabulary;
    float normalizer = TENSOR(float, 1)[blockIdx.x], factor = TENSOR(float, 2)[blockIdx.x];
    EACH(id, vocabulary) {
        TENSOR(Real, 3)[start + id] = store(factor * expf(load(TENSOR(Real, 0)[start + id]) * a.scalar - normalizer));
    }
}
