# cmake -S examples/cpp -B build/example -Dtrt_plugins_DIR="$(trt-plugins path --cmake)"
cmake_minimum_required(VERSION 3.18)
project(load_engine CXX)

find_package(trt_plugins CONFIG REQUIRED)
add_executable(load_engine load_engine.cpp)
target_compile_features(load_engine PRIVATE cxx_std_17)
target_link_libraries(load_engine PRIVATE trt_plugins::trt_plugins)

find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h)
find_library(TENSORRT_LIBRARY NAMES nvinfer nvinfer_lean)
if(TENSORRT_INCLUDE_DIR AND TENSORRT_LIBRARY)
  find_package(CUDAToolkit REQUIRED)
  target_include_directories(load_engine SYSTEM PRIVATE ${TENSORRT_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(load_engine PRIVATE ${TENSORRT_LIBRARY})
  target_compile_definitions(load_engine PRIVATE WITH_TENSORRT)
endif()
