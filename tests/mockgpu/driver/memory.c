// The card's memory: host pages, counted against the card's size. Each process has a card of its own.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <string.h>
#include <sys/mman.h>

#include "mock.h"

enum { PAGE = 4096 };

static _Atomic long used;
static __thread cudaError_t last_error;

static bool take(size_t bytes) {
  if ((used += bytes) <= card_bytes()) return true;
  used -= bytes;
  return false;
}

static char *untouched_pages(size_t bytes) {
  char *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return pages == MAP_FAILED ? NULL : pages;
}

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) {
  *total = card_bytes();
  return ANSWER(free_bytes, *total - used);
}

// An allocation's size is kept in the page before it.
cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  if (!take(bytes)) return last_error = cudaErrorMemoryAllocation;
  char *pages = untouched_pages(PAGE + bytes);
  if (!pages) abort();
  *(size_t *)pages = bytes;
  return ANSWER(pointer, pages + PAGE);
}

cudaError_t cudaFree(void *pointer) {
  if (!pointer) return cudaSuccess;
  char *pages = (char *)pointer - PAGE;
  size_t bytes = *(size_t *)pages;
  used -= bytes;
  munmap(pages, PAGE + bytes);
  return cudaSuccess;
}

// Expandable segments reserve addresses first, and then back them piece by piece. A piece's handle is its size.

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *kind,
                                       CUmemAllocationGranularity_flags option) {
  return ANSWER(bytes, 2 * MIB);
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  *start = (CUdeviceptr)untouched_pages(bytes);
  return *start ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
  munmap((void *)start, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *piece, size_t bytes, const CUmemAllocationProp *kind,
                     unsigned long long flags) {
  return take(bytes) ? ANSWER(piece, bytes) : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle piece) {
  used -= piece;
  return CUDA_SUCCESS;
}

// Pinned memory, and questions about pointers.

cudaError_t cudaMallocHost(void **pointer, size_t bytes) {
  return posix_memalign(pointer, PAGE, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) { return cudaMallocHost(pointer, bytes); }

cudaError_t cudaFreeHost(void *pointer) {
  free(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *pointer) {
  return ANSWER(out, (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered});
}

// Triton asks only for a pointer's address on the device.
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute which, CUdeviceptr pointer) {
  return ANSWER((CUdeviceptr *)out, pointer);
}

// Copies.

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t rows,
                              enum cudaMemcpyKind kind, cudaStream_t stream) {
  mock_launches++;
  if (is_moved(width * rows))
    for (size_t row = 0; row < rows; row++) memmove(to + row * to_pitch, from + row * from_pitch, width);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  mock_syncs++;
  return cudaMemcpyAsync(to, from, bytes, kind, NULL);
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream) {
  mock_launches++;
  if (is_moved(bytes)) memset(to, byte, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemset(void *to, int byte, size_t bytes) { return cudaMemsetAsync(to, byte, bytes, NULL); }
