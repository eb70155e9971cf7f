// The little of cuda.h that the tests use, so that they need no toolkit.
#pragma once
#include <stddef.h>
#include <stdint.h>

int cuInit(unsigned);
int cuCtxCreate_v2(void **, unsigned, int);
int cuModuleLoad(void **, const char *);
int cuModuleLoadData(void **, const void *);
int cuModuleGetFunction(void **, void *, const char *);
int cuMemAlloc_v2(uint64_t *, size_t);
int cuMemFree_v2(uint64_t);
int cuMemcpyHtoD_v2(uint64_t, const void *, size_t);
int cuMemcpyDtoH_v2(void *, uint64_t, size_t);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
int cuCtxSynchronize(void);
int cuGetErrorName(int, const char **);
int cuGetProcAddress_v2(const char *, void **, int, uint64_t, int *);
int cuGetExportTable(const void **, const void *);
int cuGraphCreate(void **, unsigned);
int cuLinkCreate_v2(unsigned, void *, void *, void **);
int cuLinkAddFile_v2(void *, int, const char *, unsigned, void *, void *);
int cuLinkComplete(void *, void **, size_t *);
