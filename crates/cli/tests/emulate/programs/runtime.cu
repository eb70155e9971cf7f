// A tour of the runtime API, in which every result is checked.
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <initializer_list>

#include "check.h"

__constant__ float factors[2];
__device__ int calls = 40;
__managed__ int total = 5;

struct Span {
    float *values;
    int length;
};

template <int Which> __global__ void scale(Span span, char offset, double unused) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < span.length) span.values[i] = span.values[i] * factors[Which] + offset;
    if (i == 0) calls++, total += span.length;
}

__global__ void greet(int number) {
    extern __shared__ char bytes[];
    bytes[100000] = 'a' + blockIdx.y;
    printf("block %c has %d and %.1f\n", bytes[100000], number, 0.5);
}

static void properties() {
    cudaDeviceProp device;
    OK(cudaGetDeviceProperties(&device, 0));
    CHECK(strstr(device.name, "sm_90a") && device.major == 9 && device.minor == 0 && device.warpSize == 32);
    CHECK(device.multiProcessorCount == 132 && device.maxThreadsPerMultiProcessor == 2048 && device.managedMemory);
    CHECK(device.sharedMemPerBlockOptin == 227 << 10 && device.reservedSharedMemPerBlock == 1024 && device.clusterLaunch);
    static_assert(sizeof device == (CUDART_VERSION < 13000 ? 1032 : 1008), "the stand-in fills this many bytes");
    CHECK(cudaSetDevice(1) == cudaErrorInvalidDevice && cudaPeekAtLastError() == cudaErrorInvalidDevice);
    CHECK(!strcmp(cudaGetErrorName(cudaGetLastError()), "cudaErrorInvalidDevice") && cudaGetLastError() == cudaSuccess);
}

static void memory() {
    const float two[] = {2, 3};
    OK(cudaMemcpyToSymbol(factors, two, sizeof two));
    float *managed, *pinned, *device;
    OK(cudaMallocManaged(&managed, 400) | cudaMallocHost(&pinned, 400) | cudaMalloc(&device, 400));
    for (int i = 0; i < 100; i++) managed[i] = i;
    scale<0><<<2, 64>>>({managed, 100}, -1, 0);
    OK(cudaDeviceSynchronize());
    CHECK(managed[99] == 197 && total == 105);

    cudaStream_t stream;
    cudaEvent_t start, end;
    OK(cudaStreamCreate(&stream) | cudaEventCreate(&start) | cudaEventCreate(&end));
    OK(cudaEventRecord(start, stream));
    OK(cudaMemcpyAsync(device, managed, 400, cudaMemcpyDefault, stream));
    OK(cudaMemsetAsync(device, 0, 4, stream));
    scale<1><<<1, 128, 0, stream>>>({device, 100}, 1, 0);
    OK(cudaMemcpy2DAsync(pinned, 8, device, 40, 8, 10, cudaMemcpyDeviceToHost, stream));
    OK(cudaLaunchHostFunc(stream, [](void *values) { static_cast<float *>(values)[99] = 7; }, pinned));
    OK(cudaEventRecord(end, stream));
    OK(cudaEventSynchronize(end));
    float milliseconds;
    int called;
    OK(cudaEventElapsedTime(&milliseconds, start, end) | cudaMemcpyFromSymbol(&called, calls, sizeof called));
    CHECK(pinned[0] == 1 && pinned[1] == 4 && pinned[2] == 58 && pinned[99] == 7 && milliseconds > 0 && called == 42);
    OK(cudaFree(managed) | cudaFreeHost(pinned) | cudaFree(device) | cudaStreamDestroy(stream));
}

static void cluster() {
    OK(cudaFuncSetAttribute(greet, cudaFuncAttributeMaxDynamicSharedMemorySize, 100001));
    cudaFuncAttributes attributes;
    OK(cudaFuncGetAttributes(&attributes, greet));
    CHECK(attributes.maxDynamicSharedSizeBytes == 100001 && attributes.maxThreadsPerBlock == 1024);
    cudaLaunchAttribute pair = {cudaLaunchAttributeClusterDimension};
    pair.val.clusterDim = {1, 2, 1};
    cudaLaunchConfig_t configuration = {dim3(1, 2), dim3(1), 100001, nullptr, &pair, 1};
    OK(cudaLaunchKernelEx(&configuration, greet, -3));
    OK(cudaDeviceSynchronize());
}

static void graph() {
    float *values, found = 0;
    cudaStream_t stream;
    cudaGraph_t captured;
    cudaGraphExec_t instance;
    OK(cudaMalloc(&values, 8) | cudaMemset(values, 0, 8) | cudaStreamCreate(&stream));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (char offset : {1, 2}) scale<0><<<1, 2, 0, stream>>>({values, 2}, offset, 0);
    OK(cudaMemcpyAsync(&found, values + 1, 4, cudaMemcpyDeviceToHost, stream));
    OK(cudaStreamEndCapture(stream, &captured));
    OK(cudaGraphInstantiate(&instance, captured, 0));
    OK(cudaGraphDestroy(captured));
    CHECK(found == 0);
    for (int round = 0; round < 2; round++) OK(cudaGraphLaunch(instance, stream));
    OK(cudaStreamSynchronize(stream));
    CHECK(found == 20);
}

int main() {
    // A child may use CUDA, as long as its parent has not.
    int status;
    if (fork() != 0) return wait(&status) < 0 || status != 0;
    properties();
    memory();
    cluster();
    graph();
    puts("right");
}
