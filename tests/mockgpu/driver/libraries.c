// cuBLAS and cuDNN. Torch allocates cuBLAS's workspaces itself, so those are real. cuDNN here never asks for one.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cudnn.h>

#include "mock.h"

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode) {
  return ANSWER(mode, CUBLAS_DEFAULT_MATH);
}

cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t *mode) {
  return ANSWER(mode, CUBLAS_POINTER_MODE_HOST);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t product,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t algorithms[], int *found) {
  return ANSWER(found, 1);
}

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return 13000; }
void cudnnGetLastErrorString(char *text, size_t room) { *text = '\0'; }
cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) { return ANSWER(stream, NULL); }

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int *number) {
  return ANSWER(number, part == MAJOR_VERSION ? CUDNN_MAJOR : part == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL);
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind, cudnnBackendDescriptor_t *descriptor) {
  return ANSWER(descriptor, new_handle());
}

// Every graph has one engine. Any other number is 0, and any other list is empty.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t *count, void *out) {
  bool is_engine = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE ||
                   name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG;
  if (count) *count = is_engine || (type == CUDNN_TYPE_INT64 && room == 1);
  if (out && name == CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED) *(int32_t *)out = 0;
  if (out && room && type == CUDNN_TYPE_INT64) *(int64_t *)out = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  return CUDNN_STATUS_SUCCESS;
}

typedef const cudnnTensorDescriptor_t Tensor;
typedef const cudnnActivationDescriptor_t Activation;

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(cudnnHandle_t handle, cudnnBatchNormMode_t mode,
                                                                       cudnnBatchNormOps_t ops, Tensor x, Tensor z,
                                                                       Tensor y, Tensor scale, Activation activation,
                                                                       size_t *bytes) {
  return ANSWER(bytes, 0);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(cudnnHandle_t handle, cudnnBatchNormMode_t mode,
                                                                cudnnBatchNormOps_t ops, Tensor x, Tensor y, Tensor dy,
                                                                Tensor dz, Tensor dx, Tensor scale,
                                                                Activation activation, size_t *bytes) {
  return ANSWER(bytes, 0);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(cudnnHandle_t handle, cudnnBatchNormMode_t mode,
                                                                   cudnnBatchNormOps_t ops, Activation activation,
                                                                   Tensor x, size_t *bytes) {
  return ANSWER(bytes, 0);
}
