// Registers the plugins, then loads an engine that uses them: load_engine [model.engine]
// Built without TensorRT's SDK, it only registers them with a TensorRT that LD_PRELOAD names.
#include <trt_plugins/tensorrt.h>

#include <iostream>

#ifdef WITH_TENSORRT
#include <NvInferRuntime.h>

#include <fstream>
#include <memory>
#include <string>

struct Logger : nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::cerr << message << '\n';
  }
};

bool load(const char* path) {
  std::ifstream file(path, std::ios::binary);
  const std::string bytes{std::istreambuf_iterator<char>(file), {}};
  Logger logger;
  const std::unique_ptr<nvinfer1::IRuntime> runtime(nvinfer1::createInferRuntime(logger));
  if (!runtime) return false;
  const std::unique_ptr<nvinfer1::ICudaEngine> engine(
      runtime->deserializeCudaEngine(bytes.data(), bytes.size()));
  for (int at = 0; engine && at < engine->getNbIOTensors(); ++at)
    std::cout << engine->getIOTensorName(at) << '\n';
  return engine != nullptr;
}
#else
bool load(const char*) {
  std::cerr << "Built without TensorRT's SDK, so no engine can be loaded.\n";
  return false;
}
#endif

int main(int count, char** arguments) {
  if (trt_plugins_init_tensorrt() != 0) return 1;
  std::cout << "Plugins registered.\n";
  return count > 1 && !load(arguments[1]);
}
