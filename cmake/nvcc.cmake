# Chooses the CUDA compiler: the one that the user named, or else the PATH's, or else PyPI's.

file(READ ${CMAKE_CURRENT_LIST_DIR}/nvcc.json nvcc_json)
string(JSON oldest_nvcc GET "${nvcc_json}" oldest)
string(JSON nvcc_from_pypi GET "${nvcc_json}" from_pypi)

# Sets `release`, as in 12.6. It is empty if the program fails or is not nvcc.
function(read_nvcc_release program)
  execute_process(COMMAND ${program} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" _ "${banner}")
  set(release "${CMAKE_MATCH_1}" PARENT_SCOPE)
endfunction()

if(CMAKE_CUDA_COMPILER)
  set(named_in CMAKE_CUDA_COMPILER)
  set(named_nvcc ${CMAKE_CUDA_COMPILER})
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  set(named_in CUDACXX)
  # The variable may hold options after the program.
  get_filename_component(named_nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS _)
endif()

if(named_in)
  read_nvcc_release("${named_nvcc}")
  if(release AND release VERSION_LESS oldest_nvcc)
    message(FATAL_ERROR "${named_in} names nvcc ${release}, but trt_plugins needs ${oldest_nvcc} or "
      "newer. Name a newer one than ${named_nvcc}, or name none and pip fetches one.")
  endif()
  return()
endif()

find_program(nvcc_on_path nvcc PATHS ENV PATH NO_CACHE NO_DEFAULT_PATH)
if(nvcc_on_path)
  read_nvcc_release("${nvcc_on_path}")
  if(release VERSION_GREATER_EQUAL oldest_nvcc)
    set(CMAKE_CUDA_COMPILER ${nvcc_on_path} CACHE FILEPATH "")
    return()
  elseif(release)
    message(WARNING "Passing over nvcc ${release}, since trt_plugins needs ${oldest_nvcc} or newer: "
      "${nvcc_on_path}")
  else()
    message(WARNING "Passing over an nvcc that reports no version: ${nvcc_on_path}")
  endif()
endif()

find_package(Python COMPONENTS Interpreter REQUIRED)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
  OUTPUT_VARIABLE python_path)
find_program(nvcc_in_python nvcc PATHS ${python_path} PATH_SUFFIXES nvidia/cu13/bin NO_CACHE NO_DEFAULT_PATH)
if(NOT nvcc_in_python)
  message(FATAL_ERROR "No nvcc was found that is ${oldest_nvcc} or newer. Put one on the PATH or in "
    "CUDACXX, or `pip install '${nvcc_from_pypi}'`, or ask for a CPU-only library with "
    "TRT_PLUGINS_CUDA=OFF.")
endif()
set(CMAKE_CUDA_COMPILER ${nvcc_in_python} CACHE FILEPATH "")
# This nvcc looks in lib64, which its wheel does not have.
cmake_path(SET toolkit_libraries NORMALIZE "${nvcc_in_python}/../../lib")
set(CMAKE_CUDA_FLAGS "$ENV{CUDAFLAGS} \"-L${toolkit_libraries}\"" CACHE STRING "")
