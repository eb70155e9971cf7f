// C = (Q Kᵀ) V on Blackwell, all 128 × 128 in bf16, with P = Q Kᵀ passed to the second product in tensor memory.
// With the argument `unpacked` P is stored there one element to a column, and with `f32` it is not converted at all.
// With `ones` each column gets a constant bf16 one.
#include <cuda_bf16.h>
#include <stdint.h>
#include <string.h>

#include "check.h"

constexpr int N = 128, TILE = N * N, SUMS_COLUMN = 0, P_COLUMN = 128;
// f32 sums of bf16, M = N = 128.
constexpr uint32_t PRODUCT = 1 << 4 | 1 << 7 | 1 << 10 | N / 8 << 17 | N / 16 << 24, TRANSPOSE_B = 1 << 16;
enum Way { PACKED, UNPACKED, F32, ONES };

__device__ void stage(uint16_t *tile, const uint16_t *matrix) {
    for (int i = 8 * threadIdx.x; i < TILE; i += 8 * blockDim.x) {
        int r = i / N, c = i % N;
        *(uint4 *)&tile[c / 8 * 1024 + r * 8] = *(const uint4 *)&matrix[i];
    }
}

__device__ uint64_t descriptor(const uint16_t *start, uint64_t leading, uint64_t stride) {
    return __cvta_generic_to_shared(start) >> 4 & 0x3fff | leading >> 4 << 16 | stride >> 4 << 32 | 1ull << 46;
}

__device__ void synchronise() {
    asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
    __syncthreads();
    asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

__device__ void await_products(uint32_t barrier, int parity) {
    if (threadIdx.x == 0) asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier));
    for (uint32_t done = 0; !done;) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
    }
    asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

__device__ float load_cell(uint32_t cell) {
    float value;
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1]; tcgen05.wait::ld.sync.aligned;" : "=f"(value) : "r"(cell));
    return value;
}

__global__ void two_products(const uint16_t *q, const uint16_t *k, const uint16_t *v, float *c, Way way) {
    extern __shared__ __align__(128) uint16_t tiles[];
    __shared__ uint64_t barrier;
    __shared__ uint32_t columns;
    uint16_t *q_tile = tiles, *k_tile = tiles + TILE, *v_tile = tiles + 2 * TILE;
    uint32_t barrier_at = __cvta_generic_to_shared(&barrier), columns_at = __cvta_generic_to_shared(&columns);
    if (threadIdx.x < 32) asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 256;" ::"r"(columns_at) : "memory");
    if (threadIdx.x == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier_at));
    stage(q_tile, q), stage(k_tile, k), stage(v_tile, v);
    asm volatile("fence.proxy.async;" ::: "memory");
    synchronise();
    uint32_t sums = columns + SUMS_COLUMN, p = columns + P_COLUMN, own_lanes = threadIdx.x / 32 * 32 << 16;

    for (int step = 0; step < N / 16 && threadIdx.x == 0; step++) {
        uint64_t a = descriptor(q_tile + step * 2048, 2048, 128), b = descriptor(k_tile + step * 2048, 2048, 128);
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, p; }"
                     ::"r"(sums), "l"(a), "l"(b), "r"(PRODUCT), "r"(step));
    }
    await_products(barrier_at, 0);

    for (int column = 0; column < (way == PACKED ? N / 2 : N); column++) {
        uint32_t word;
        if (way == PACKED) {
            float even = load_cell(sums + own_lanes + 2 * column), odd = load_cell(sums + own_lanes + 2 * column + 1);
            asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(odd), "f"(even));
        } else if (way == ONES) {
            word = 0x3f80;
        } else {
            float score = load_cell(sums + own_lanes + column);
            word = way == F32 ? __float_as_uint(score) : __bfloat16_as_ushort(__float2bfloat16(score));
        }
        asm volatile("tcgen05.st.sync.aligned.32x32b.x1.b32 [%0], {%1};" ::"r"(p + own_lanes + column), "r"(word));
    }
    asm volatile("tcgen05.wait::st.sync.aligned;");
    synchronise();

    for (int step = 0; step < N / 16 && threadIdx.x == 0; step++) {
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, p; }"
                     ::"r"(sums), "r"(p + step * 8), "l"(descriptor(v_tile + step * 128, 128, 2048)), "r"(PRODUCT | TRANSPOSE_B), "r"(step));
    }
    await_products(barrier_at, 1);

    for (int column = 0; column < N; column++) c[threadIdx.x * N + column] = load_cell(sums + own_lanes + column);
    synchronise();
    if (threadIdx.x < 32) asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 256;" ::"r"(columns));
}

int main(int count, char **arguments) {
    Way way = count == 1 ? PACKED : !strcmp(arguments[1], "f32") ? F32 : !strcmp(arguments[1], "ones") ? ONES : UNPACKED;
    // With elements of -1, 0 and 1, every sum is exact.
    static float inputs[3][N][N], p[N][N], c[N][N];
    uint16_t *on_device[3];
    for (int input = 0; input < 3; input++) {
        static __nv_bfloat16 halves[TILE];
        for (int i = 0; i < TILE; i++) halves[i] = inputs[input][i / N][i % N] = rand() % 3 - 1;
        OK(cudaMalloc(&on_device[input], sizeof halves));
        OK(cudaMemcpy(on_device[input], halves, sizeof halves, cudaMemcpyHostToDevice));
    }
    float *c_on_device;
    OK(cudaMalloc(&c_on_device, sizeof c));
    OK(cudaFuncSetAttribute(two_products, cudaFuncAttributeMaxDynamicSharedMemorySize, 6 * TILE));
    two_products<<<1, N, 6 * TILE>>>(on_device[0], on_device[1], on_device[2], c_on_device, way);
    OK(cudaMemcpy(c, c_on_device, sizeof c, cudaMemcpyDeviceToHost));

    int wrong = 0;
    for (int row = 0; row < N; row++) {
        for (int i = 0; i < TILE; i++) p[row][i / N] += inputs[0][row][i % N] * inputs[1][i / N][i % N];
        for (int column = 0; column < N; column++) {
            float exact = 0;
            for (int key = 0; key < N; key++) exact += p[row][key] * inputs[2][key][column];
            wrong += c[row][column] != exact;
        }
    }
    puts(wrong ? "wrong" : "right");
}
