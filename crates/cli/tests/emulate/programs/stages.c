// Launches four kernels one by one, and checks the result. An argument plants a fault, or takes another route.
#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "driver.h"

static const char *mode;
static void *module;

static int is(const char *name) { return strstr(mode, name) != NULL; }

static int launch(const char *name, unsigned blocks, unsigned x, unsigned y, void **arguments, void **extra) {
    void *function = NULL;
    cuModuleGetFunction(&function, module, name);
    int status = cuLaunchKernel(function, blocks, 1, 1, x, y, 1, is("greedy") ? 1 << 16 : 0, NULL, arguments, extra);
    const char *words;
    OK(cuGetErrorName(status ? status : cuCtxSynchronize(), &words));
    printf("%s: %s\n", name, words);
    fflush(stdout);
    return status;
}

static void load(void) {
    void *link, *image;
    if (is("linked")) {
        OK(cuLinkCreate_v2(0, NULL, NULL, &link));
        OK(cuLinkAddFile_v2(link, 1, "stages.ptx", 0, NULL, NULL));
        OK(cuLinkComplete(link, &image, NULL));
        OK(cuModuleLoadData(&module, image));
    } else if (is("cubin")) {
        cuModuleLoadData(&module, "\177ELF\2\1\1");
    } else {
        OK(cuModuleLoad(&module, "stages.ptx"));
    }
}

int main(int count, char **words) {
    mode = count > 1 ? words[1] : "";
    OK(cuInit(0));
    if (is("fork") && fork() != 0) wait(NULL);
    void *context;
    OK(cuCtxCreate_v2(&context, 0, 0));
    load();

    int (*allocate)(uint64_t *, size_t), verdict;
    OK(cuGetProcAddress_v2("cuMemAlloc", (void **)&allocate, 12000, 0, &verdict));
    CHECK(allocate == cuMemAlloc_v2 && verdict == 0);
    float input[64], result[16];
    for (int i = 0; i < 64; i++) input[i] = 0.1f * i;
    uint64_t q, transposed, scores;
    OK(allocate(&q, sizeof input) | allocate(&transposed, sizeof input) | allocate(&scores, sizeof result));
    OK(cuMemcpyHtoD_v2(q, input, sizeof input));

    // A page that is followed by a hole.
    long page = sysconf(_SC_PAGESIZE);
    char *edge = (char *)mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
    OK(mprotect(edge, page, PROT_NONE));
    if (is("misuse")) {
        CHECK(cuMemcpyHtoD_v2(q, edge - 8, sizeof input) && cuMemcpyDtoH_v2(edge - 8, q, sizeof input));
        CHECK(cuMemcpyHtoD_v2(scores, input, sizeof input) && cuMemFree_v2(q + 4));
    }
    if (is("graph")) CHECK(cuGraphCreate(&context, 0));
    if (is("table")) CHECK(cuGetExportTable((const void **)&context, input));

    unsigned rows = 4, columns = 16, reach = is("wide") ? 16 : 2;
    void *arguments[] = {&q, &transposed, &rows, &columns, is("short") ? (void *)16 : &rows};
    launch("transpose", 1, 16, 4, is("edge") ? memcpy(edge - 32, arguments, 32) : arguments, NULL);
    launch("gemm", 1, 4, 4, (void *[]){&q, &transposed, &scores, &columns}, NULL);
    struct { uint64_t values; float factor; } packed = {scores, 0.5f};
    size_t size = sizeof packed;
    launch("scale", 1, 16, 1, NULL, (void *[]){(void *)1, &packed, (void *)2, &size, NULL});
    launch("softmax", 4, 4, 1, (void *[]){&scores, &reach}, NULL);
    if (is("crash")) abort();

    OK(cuMemcpyDtoH_v2(result, scores, sizeof result));
    for (int row = 0; row < 4; row++) {
        double weights[4], sum = 0;
        for (int key = 0; key < 4; key++) {
            double score = 0;
            for (int i = 0; i < 16; i++) score += (double)input[16 * row + i] * input[16 * key + i];
            sum += weights[key] = exp2(score / 8);
        }
        for (int key = 0; key < 4; key++) CHECK(fabs(result[4 * row + key] * sum / weights[key] - 1) < 1e-4);
    }
    puts("right");
}
