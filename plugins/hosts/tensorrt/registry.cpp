// Registers this library with whichever TensorRT the process has loaded. IPluginRegistry's virtual
// slots differ between the majors, so its two methods are called by number.
#include <dlfcn.h>

#include <cstdio>
#include <memory>
#include <mutex>
#include <string>

#include "core/op.h"
#include "trt_plugins/tensorrt.h"

namespace trt_plugins::tensorrt {
namespace {

struct Major {
  int number, load_library_slot, get_creator_slot;
};
constexpr Major kMajors[] = {{10, 10, 14}, {11, 6, 10}};

template <class... Arguments>
void* call_slot(void* object, int slot, Arguments... arguments) {
  using Method = void* (*)(void*, Arguments...);
  return (*static_cast<Method**>(object))[slot](object, arguments...);
}

// RTLD_DEFAULT would miss a TensorRT that Python loaded privately, so each is asked for by name.
bool register_with(const std::string& library, const Major& major, const char* own_path) {
  const std::unique_ptr<void, int (*)(void*)> handle(
      dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD), dlclose);
  if (!handle) return false;
  const auto version = reinterpret_cast<int32_t (*)()>(dlsym(handle.get(), "getInferLibVersion"));
  const auto get_registry = reinterpret_cast<void* (*)()>(dlsym(handle.get(), "getPluginRegistry"));
  void* registry =
      version && get_registry && version() / 10000 == major.number ? get_registry() : nullptr;
  if (!registry) return false;
  return call_slot(registry, major.get_creator_slot, op_table()[0].name, kFirstVersion, kDomain) ||
         call_slot(registry, major.load_library_slot, own_path);
}

}  // namespace
}  // namespace trt_plugins::tensorrt

int trt_plugins_init_tensorrt() {
  using namespace trt_plugins::tensorrt;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  Dl_info self{};
  dladdr(&kMajors, &self);
  bool registered = false;
  for (const Major& major : kMajors)
    for (std::string name : {"libnvinfer.so.", "libnvinfer_lean.so."})
      registered |= register_with(name + std::to_string(major.number), major, self.dli_fname);
  if (!registered)
    std::fputs(
        "[trt_plugins] Nothing was registered: no TensorRT 10 or 11 in this process took the "
        "library. Load libnvinfer first, with LD_PRELOAD if need be.\n",
        stderr);
  return !registered;
}
