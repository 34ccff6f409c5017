// The few functions of libcuda whose answers Triton reads. mock_driver.py supplies the others.
#include <stdint.h>

#include "cuda.h"

int shared_bytes, processors;
void (*on_launch)(CUfunction, const unsigned* grid, void** parameters);

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = (CUcontext)&processors;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      *value = processors;
      break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      *value = 32;
      break;
    default:
      *value = shared_bytes;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

// Each load gives a new handle, as it does for each device.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  static uintptr_t loaded;
  *module = (CUmodule)++loaded;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  *(CUdeviceptr*)value = address;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  const unsigned grid[] = {config->gridDimX, config->gridDimY, config->gridDimZ};
  if (on_launch) on_launch(function, grid, parameters);
  return CUDA_SUCCESS;
}
