// The card as the runtime and the driver describe it: an H100, whose streams finish their work at once.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <string.h>

#include "mock.h"

static __thread int current;

static struct cudaDeviceProp card(int index) {
  int architecture = setting("MOCK_GPU_ARCH", 90);
  return (struct cudaDeviceProp){
      .name = "NVIDIA H100 (mock)",
      .uuid = {{index + 1}},
      .pciBusID = index,
      .major = architecture / 10,
      .minor = architecture % 10,
      .totalGlobalMem = card_bytes(),
      .totalConstMem = 65536,
      .l2CacheSize = 50 * MIB,
      .memoryBusWidth = 5120,
      .multiProcessorCount = 132,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = 232448,
      .sharedMemPerMultiprocessor = 233472,
      .reservedSharedMemPerBlock = 1024,
      .unifiedAddressing = 1,
      .cooperativeLaunch = 1,
  };
}

static int attribute(enum cudaDeviceAttr which) {
  struct cudaDeviceProp p = card(0);
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return p.major;
    case cudaDevAttrComputeCapabilityMinor: return p.minor;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrTotalConstantMemory: return p.totalConstMem;
    case cudaDevAttrL2CacheSize: return p.l2CacheSize;
    case cudaDevAttrGlobalMemoryBusWidth: return p.memoryBusWidth;
    case cudaDevAttrMultiProcessorCount: return p.multiProcessorCount;
    case cudaDevAttrWarpSize: return p.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return p.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX ... cudaDevAttrMaxBlockDimZ: return p.maxThreadsDim[which - cudaDevAttrMaxBlockDimX];
    case cudaDevAttrMaxGridDimX ... cudaDevAttrMaxGridDimZ: return p.maxGridSize[which - cudaDevAttrMaxGridDimX];
    case cudaDevAttrMaxThreadsPerMultiProcessor: return p.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return p.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxRegistersPerBlock: return p.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return p.regsPerMultiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return p.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return p.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return p.sharedMemPerMultiprocessor;
    case cudaDevAttrReservedSharedMemoryPerBlock: return p.reservedSharedMemPerBlock;
    case cudaDevAttrUnifiedAddressing: return p.unifiedAddressing;
    case cudaDevAttrCooperativeLaunch: return p.cooperativeLaunch;
    default: return 0;
  }
}

// The runtime.

cudaError_t cudaDriverGetVersion(int *version) { return ANSWER(version, 13000); }
cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }
cudaError_t cudaGetDeviceCount(int *count) { return ANSWER(count, setting("MOCK_GPU_COUNT", 2)); }
cudaError_t cudaGetDevice(int *index) { return ANSWER(index, current); }
cudaError_t cudaSetDevice(int index) { return ANSWER(&current, index); }
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *out, int index) { return ANSWER(out, card(index)); }
cudaError_t cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr which, int index) {
  return ANSWER(out, attribute(which));
}
cudaError_t cudaDeviceCanAccessPeer(int *can, int index, int peer) { return ANSWER(can, false); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  return ANSWER(greatest, -5);
}
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) { return ANSWER(priority, 0); }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  return ANSWER(status, cudaStreamCaptureStatusNone);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return ANSWER(milliseconds, 1);
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
  function(argument);
  return cudaSuccess;
}

void **__cudaRegisterFatBinary(void *binary) { return new_handle(); }
cudaError_t __cudaGetKernel(const void **kernel, const void *function) { return ANSWER(kernel, function); }
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *function) {
  struct cudaDeviceProp p = card(0);
  *out = (struct cudaFuncAttributes){
      .ptxVersion = 10 * p.major + p.minor,
      .binaryVersion = 10 * p.major + p.minor,
      .maxThreadsPerBlock = p.maxThreadsPerBlock,
      .maxDynamicSharedSizeBytes = p.sharedMemPerBlock,
      .numRegs = 32,
  };
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function, int threads,
                                                          size_t shared) {
  return ANSWER(blocks, 4);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads,
                                                                   size_t shared, unsigned flags) {
  return ANSWER(blocks, 4);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **entry, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  *entry = dlsym(RTLD_DEFAULT, name);
  if (status) *status = *entry ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// The driver.

CUresult cuDriverGetVersion(int *version) { return (CUresult)cudaDriverGetVersion(version); }
CUresult cuDeviceGetCount(int *count) { return (CUresult)cudaGetDeviceCount(count); }
CUresult cuDeviceGet(CUdevice *device, int index) { return ANSWER(device, index); }
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute which, CUdevice device) {
  return ANSWER(out, attribute((enum cudaDeviceAttr)which));
}
CUresult cuCtxGetDevice(CUdevice *device) { return ANSWER(device, current); }
CUresult cuCtxGetCurrent(CUcontext *context) { return ANSWER(context, (CUcontext)&mock_launches); }  // any but null
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  *flags = 0;
  return ANSWER(is_active, device == current);
}
CUresult cuGetErrorString(CUresult error, const char **text) { return ANSWER(text, "an error of the mock GPU"); }
CUresult cuFuncGetAttribute(int *out, CUfunction_attribute which, CUfunction function) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return ANSWER(out, card(0).maxThreadsPerBlock);
  return ANSWER(out, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t shared) {
  return ANSWER(blocks, 4);
}

// A library with a runtime of its own linked in asks for these. It must find no driver, and not half of one.
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuGetProcAddress(const char *name, void **entry, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  *entry = NULL;
  return CUDA_ERROR_NOT_FOUND;
}
