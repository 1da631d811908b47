#include <cstdlib>
#include <mutex>

#include "core/error.h"
#include "ops/common/cuda.cuh"

namespace trt_plugins {
namespace {

constexpr size_t kSharedWithoutOptIn = 48 << 10;
constexpr int kMaxDevices = 64;

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail("CUDA could not ", action, ": ", cudaGetErrorString(status), " (", cudaGetErrorName(status),
       ")");
}

__global__ void probe() {}

DeviceLimits query(int device) {
  int multiprocessors = 0, shared = 0;
  cudaFuncAttributes code{};
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device),
        "query the device");
  check(cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "query the device");
  check(cudaFuncGetAttributes(&code, probe), "load this library's kernels");
  if (const char* limit = std::getenv("TRT_PLUGINS_MAX_SHARED_BYTES"))
    shared = clamp(std::atoi(limit), kSharedWithoutOptIn, shared);
  return {multiprocessors, static_cast<size_t>(shared), code.ptxVersion};
}

// Early blocks crowd onto the multiprocessors that are free first, which slows a small grid down.
bool may_start_early(const Grid& grid) {
  constexpr int kLeastBlocksPerMultiprocessor = 6;
  const DeviceLimits& limits = device_limits();
  return limits.architecture >= 90 &&
         (grid.fills_multiprocessors ||
          grid.blocks >= kLeastBlocksPerMultiprocessor * limits.multiprocessors);
}

}  // namespace

const DeviceLimits& device_limits() {
  static DeviceLimits limits[kMaxDevices];
  static std::once_flag queried[kMaxDevices];
  int device = 0;
  check(cudaGetDevice(&device), "find a device");
  require(device < kMaxDevices, "the device number is ", device, ", expected under ", kMaxDevices);
  std::call_once(queried[device], [&] { limits[device] = query(device); });
  return limits[device];
}

void launch_checked(const void* kernel, const Call& call, const Grid& grid, void** arguments) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT32_MAX, "the launch needs ", grid.blocks, " blocks, over CUDA's limit");
  if (grid.shared_bytes > kSharedWithoutOptIn) {
    // Always the same value, so that threads with different shapes cannot undo each other's.
    const size_t limit = device_limits().shared_bytes;
    require(grid.shared_bytes <= limit, "the launch needs ", grid.shared_bytes,
            " bytes of shared memory, but the device has ", limit);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
          "reserve shared memory");
  }
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const bool starts_early = grid.starts_early && may_start_early(grid);
  const cudaLaunchConfig_t configuration{unsigned(grid.blocks),
                                         grid.threads,
                                         grid.shared_bytes,
                                         static_cast<cudaStream_t>(call.launch.stream),
                                         &early,
                                         starts_early};
  check(cudaLaunchKernelExC(&configuration, kernel, arguments), "launch a kernel");
}

void clear(const Call& call, void* memory, size_t bytes) {
  check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(call.launch.stream)),
        "clear memory");
}

void clear_channels(const Call& call, int64_t first) {
  with_feature_type(
      call, [&]<class T>(T) { launch_elements(call, ClearChannels<T>(call.outputs[0], first)); });
}

}  // namespace trt_plugins
