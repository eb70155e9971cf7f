// Cooperative groups wider than a warp, up to the whole grid, and memory from a kernel's own heap.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cstdio>
#include <cstdlib>

namespace cg = cooperative_groups;

constexpr int BLOCKS = 5, THREADS = 128;

__global__ void gather(int **parts, int *total, bool is_hasty) {
    auto tile = cg::tiled_partition<64>(cg::this_thread_block());
    int sum = cg::reduce(tile, int(threadIdx.x), cg::plus<int>());
    if (threadIdx.x == 64) parts[blockIdx.x] = new int(sum + blockIdx.x);
    if (!is_hasty) cg::this_grid().sync();
    if (blockIdx.x == BLOCKS - 1 && threadIdx.x < BLOCKS - 1) {
        atomicAdd(total, *parts[threadIdx.x]);
        delete parts[threadIdx.x];
    }
}

int main(int count, char **words) {
    int **parts, *total, blocks = count > 1 ? atoi(words[1]) : BLOCKS;
    bool is_hasty = count > 2;
    cudaMalloc(&parts, blocks * sizeof *parts);
    cudaMallocManaged(&total, sizeof *total);
    void *arguments[] = {&parts, &total, &is_hasty};
    *total = 0;
    cudaLaunchCooperativeKernel((void *)gather, blocks, THREADS, arguments);
    cudaDeviceSynchronize();
    printf("%d\n", *total);
}
