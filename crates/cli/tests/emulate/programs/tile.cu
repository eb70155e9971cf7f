// Loads a tile with TMA, through a tensor map in global memory, and rearranges it into core matrices.
// With an argument, it reads the tile without waiting for it.
#include <cuda.h>
#include <cudaTypedefs.h>
#include <stdint.h>

#include "check.h"

constexpr int ROWS = 128, COLUMNS = 64, BOX = 16;

__host__ __device__ int core_matrix_place(int r, int c) { return c / 8 * 1024 + r / 8 * 64 + r % 8 * 8 + c % 8; }

__global__ void rearrange(const CUtensorMap *map, uint16_t *dump, bool waits) {
    __shared__ alignas(128) uint16_t box[ROWS * BOX], tile[ROWS * COLUMNS];
    __shared__ uint64_t barrier;
    uint32_t box_at = __cvta_generic_to_shared(box), barrier_at = __cvta_generic_to_shared(&barrier);
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier_at));
        asm volatile("fence.proxy.async;" ::: "memory");
    }
    __syncthreads();
    for (int step = 0; step < COLUMNS / BOX; step++) {
        if (threadIdx.x == 0) {
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         " [%0], [%1, {%2, %3}], [%4];" ::"r"(box_at), "l"(map), "r"(step * BOX), "r"(0), "r"(barrier_at)
                         : "memory");
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier_at), "r"(ROWS * BOX * 2));
        }
        for (uint32_t done = !waits; !done;) {
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(done) : "r"(barrier_at), "r"(step % 2) : "memory");
        }
        for (int i = threadIdx.x; i < ROWS * BOX; i += blockDim.x) {
            tile[core_matrix_place(i / BOX, step * BOX + i % BOX)] = box[i];
        }
        __syncthreads();
    }
    for (int i = threadIdx.x; i < ROWS * COLUMNS; i += blockDim.x) dump[i] = tile[i];
}

int main(int count, char **) {
    static uint16_t q[ROWS * COLUMNS], dump[ROWS * COLUMNS];
    for (int i = 0; i < ROWS * COLUMNS; i++) q[i] = i;
    uint16_t *q_on_device, *dump_on_device;
    CUtensorMap map, *map_on_device;
    OK(cudaMalloc(&q_on_device, sizeof q) | cudaMalloc(&dump_on_device, sizeof dump) | cudaMalloc(&map_on_device, sizeof map));
    OK(cudaMemcpy(q_on_device, q, sizeof q, cudaMemcpyHostToDevice));

    PFN_cuTensorMapEncodeTiled_v12000 encode;
    OK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void **)&encode, 12000, cudaEnableDefault));
    CHECK(encode == cuTensorMapEncodeTiled);
    cuuint64_t sizes[] = {COLUMNS, ROWS}, strides[] = {COLUMNS * 2};
    cuuint32_t box[] = {BOX, ROWS}, steps[] = {1, 1};
    OK(encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, q_on_device, sizes, strides, box, steps,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    OK(cudaMemcpy(map_on_device, &map, sizeof map, cudaMemcpyHostToDevice));

    rearrange<<<1, 128>>>(map_on_device, dump_on_device, count == 1);
    OK(cudaDeviceSynchronize());
    OK(cudaMemcpy(dump, dump_on_device, sizeof dump, cudaMemcpyDeviceToHost));
    for (int i = 0; i < ROWS * COLUMNS; i++) CHECK(dump[core_matrix_place(i / COLUMNS, i % COLUMNS)] == q[i]);
    puts("right");
}
