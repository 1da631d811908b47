# Enables CUDA with the machine's nvcc, or else with the one from PyPI's cuda-toolkit.

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(nvcc nvcc NO_CACHE NO_CMAKE_SYSTEM_PATH)
  if(NOT nvcc)
    find_package(Python COMPONENTS Interpreter REQUIRED)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
      OUTPUT_VARIABLE python_path)
    find_program(nvcc nvcc PATHS ${python_path} PATH_SUFFIXES nvidia/cu13/bin NO_CACHE NO_DEFAULT_PATH)
    if(NOT nvcc)
      message(FATAL_ERROR "No nvcc was found. Put it on the PATH or in CUDACXX, or "
        "`pip install 'cuda-toolkit[nvcc,cudart,cccl]==13.0.3'`, or ask for a CPU-only library "
        "with TRT_PLUGINS_CUDA=OFF.")
    endif()
    # This nvcc looks in lib64, which its wheel does not have.
    cmake_path(SET toolkit_libraries NORMALIZE "${nvcc}/../../lib")
    set(CMAKE_CUDA_FLAGS "$ENV{CUDAFLAGS} \"-L${toolkit_libraries}\"" CACHE STRING "")
  endif()
  set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "")
endif()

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
