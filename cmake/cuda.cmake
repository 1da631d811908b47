# Enables CUDA, and sets the GPU architectures to compile for.

include(${CMAKE_CURRENT_LIST_DIR}/nvcc.cmake)

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  if(EXISTS /etc/nv_tegra_release)
    # A Jetson runs no other GPU's machine code. This is Orin's, with PTX for its successors.
    set(CMAKE_CUDA_ARCHITECTURES 87 CACHE STRING "")
  else()
    # Machine code for Turing, Ampere and Ada (80) and Hopper. Blackwell and later compile the 80
    # PTX on first use: each further architecture would add minutes to every install.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80 90-real CACHE STRING "")
  endif()
endif()

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

# Hopper's fastest matrix instructions exist only in machine code for 90a, which runs wherever 90's does.
if(CMAKE_CUDA_ARCHITECTURES STREQUAL "native" AND CMAKE_CUDA_ARCHITECTURES_NATIVE STREQUAL "90-real")
  set(CMAKE_CUDA_ARCHITECTURES 90-real)
endif()
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90$" "90-real;90-virtual")
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90-real$" "90a-real")

add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
