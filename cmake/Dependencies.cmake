# Finds everything first, so that one message names all the packages that are missing.

set(missing "")

# Every library here is used through its headers alone or linked statically, which keeps the program's only dependency glibc.
function(require_header header package)
  string(MAKE_C_IDENTIFIER "INCLUDE_${header}" variable)
  find_path(${variable} ${header} HINTS ${ARGN})
  if(${variable})
    target_include_directories(dependencies SYSTEM INTERFACE ${${variable}})
  else()
    set(missing "${missing}\n  ${header}: ${package}" PARENT_SCOPE)
  endif()
endfunction()

add_library(dependencies INTERFACE)
require_header(boost/asio/experimental/parallel_group.hpp "Boost 1.81 or later: apt install libboost1.81-dev")
require_header(fmt/core.h "apt install libfmt-dev")
require_header(nlohmann/json.hpp "apt install nlohmann-json3-dev")
require_header(spdlog/logger.h "apt install libspdlog-dev")
require_header(toml++/toml.h "apt install libtomlplusplus-dev")
require_header(sodium.h "apt install libsodium-dev")
find_library(SODIUM libsodium.a)
if(NOT SODIUM)
  string(APPEND missing "\n  libsodium.a: apt install libsodium-dev")
endif()
require_header(infiniband/verbs.h "apt install libibverbs-dev")
require_header(ucp/api/ucp.h "apt install libucx-dev")
if(BUILD_TESTING)
  require_header(doctest/doctest.h "apt install doctest-dev, or configure with -DBUILD_TESTING=OFF")
endif()

# NVIDIA's wheels stand in for a toolkit, or for the parts that one lacks.
set(environments "$ENV{VIRTUAL_ENV}" "${PROJECT_SOURCE_DIR}/.venv")
list(TRANSFORM environments APPEND "/lib/python3*/site-packages/nvidia/*")
list(TRANSFORM CMAKE_PREFIX_PATH APPEND "/nvidia/*" OUTPUT_VARIABLE build_requirements)
file(GLOB wheels ${environments} ${build_requirements})
list(TRANSFORM wheels APPEND /lib OUTPUT_VARIABLE wheel_libraries)
list(TRANSFORM wheels APPEND /bin OUTPUT_VARIABLE wheel_programs)
list(TRANSFORM wheels APPEND /include OUTPUT_VARIABLE wheel_headers)

find_program(NVCC nvcc HINTS $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin ${wheel_programs})
if(NVCC)
  file(REAL_PATH "${NVCC}" nvcc_file)
  get_filename_component(toolkit_headers "${nvcc_file}/../../include" ABSOLUTE)
else()
  string(APPEND missing "\n  nvcc: the CUDA toolkit, or pip install nvidia-cuda-nvcc")
endif()
require_header(cuda.h "the CUDA toolkit, or pip install nvidia-cuda-runtime" ${toolkit_headers} ${wheel_headers})
require_header(nvml.h "pip install nvidia-nvml-dev" ${toolkit_headers} ${wheel_headers})
require_header(nccl.h "apt install libnccl-dev, or pip install nvidia-nccl-cu13" ${toolkit_headers} ${wheel_headers})

require_header(cublas_api.h "the CUDA toolkit, or pip install nvidia-cublas" ${toolkit_headers} ${wheel_headers})
find_file(PORTABLE_NVRTC libnvrtc.so.12 PATHS "${PROJECT_SOURCE_DIR}/.venv/cuda-12.0/nvidia/cuda_nvrtc/lib"
  ${wheel_libraries} NO_DEFAULT_PATH)

if(missing)
  message(FATAL_ERROR "These are missing (./dev build installs them):${missing}")
endif()

find_package(Threads REQUIRED)
target_link_libraries(dependencies INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(dependencies INTERFACE SPDLOG_FMT_EXTERNAL)
