cmake_minimum_required(VERSION 3.22)
project(gpulaunch VERSION 0.2.0 LANGUAGES CXX)

option(BUILD_TESTING "Build the unit tests and the tests' stand-in libraries" ON)
option(GPULAUNCH_WERROR "Treat compiler warnings as errors" OFF)
set(GPULAUNCH_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")
option(CMAKE_UNITY_BUILD "Compile each folder as one file" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Embed.cmake)

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffunction-sections -fdata-sections)
# As on Arm, so that the tests on either processor speak for both.
add_compile_options(-funsigned-char)
# In a unity build GCC takes every source for a header, where a coroutine may not hold a lambda.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
if(GPULAUNCH_WERROR)
  add_compile_options(-Werror)
  set(nvcc_warnings -Werror all-warnings)
endif()
if(GPULAUNCH_SANITIZE)
  add_compile_options(-fsanitize=${GPULAUNCH_SANITIZE} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS -g1)
  # The sanitizers' tables need millions of relocations, which would slow the start of every probe.
  add_link_options(-fsanitize=${GPULAUNCH_SANITIZE} -no-pie)
endif()
if(GPULAUNCH_SANITIZE STREQUAL thread)
  # TSan does not model fences. Asio's queues have mutexes too.
  add_compile_definitions(BOOST_ASIO_DISABLE_FENCED_BLOCK)
  # The profiler's ring has one, against another process.
  add_compile_options(-Wno-tsan)
endif()

# Machine code for every major architecture that this nvcc knows, and PTX for later ones.
set(fatbin "${PROJECT_BINARY_DIR}/kernels.fatbin")
# It holds no code for the host, so a cross build can make it with this machine's compiler.
set(NVCC_HOST_COMPILER "${CMAKE_CXX_COMPILER}" CACHE FILEPATH "The compiler with which nvcc reads the kernels")
add_custom_command(OUTPUT "${fatbin}"
  COMMAND "${NVCC}" -fatbin -arch=all-major -std=c++17 -Wno-deprecated-gpu-targets ${nvcc_warnings}
          -ccbin "${NVCC_HOST_COMPILER}" -I "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/kernels/checks.cu" -o "${fatbin}"
  DEPENDS kernels/checks.cu kernels/pattern.hpp VERBATIM)

# For drivers and GPUs that are older than this nvcc allows.
set(portable_ptx "${PROJECT_BINARY_DIR}/kernels.ptx")
if(PORTABLE_NVRTC)
  add_custom_command(OUTPUT "${portable_ptx}"
    COMMAND python3 cmake/portable_ptx.py "${PORTABLE_NVRTC}" kernels/checks.cu . "${portable_ptx}"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" DEPENDS kernels/checks.cu kernels/pattern.hpp cmake/portable_ptx.py VERBATIM)
else()
  message(WARNING "Without CUDA 12.0's NVRTC (-DPORTABLE_NVRTC=FILE), the kernels need a driver as new as nvcc")
  set(portable_ptx "${PROJECT_BINARY_DIR}/none.ptx")
  file(TOUCH "${portable_ptx}")
endif()

# NCCL loads this into the workers, so it has neither the C++ library nor a sanitizer.
set(nccl_profiler "${PROJECT_BINARY_DIR}/libnccl-profiler-gpulaunch.so")
add_custom_command(OUTPUT "${nccl_profiler}"
  COMMAND "${CMAKE_CXX_COMPILER}" -std=c++20 -O2 -s -shared -fPIC -fno-exceptions -I . launcher/profiler/nccl_plugin.cpp
          -Wl,--as-needed,-z,nodelete,-z,now -pthread -ldl -o "${nccl_profiler}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  DEPENDS launcher/profiler/nccl_plugin.cpp launcher/profiler/nccl_interface.hpp launcher/profiler/ring.hpp VERBATIM)

include(cmake/Layers.cmake)
target_link_libraries(libs PUBLIC kernels)
if(GPULAUNCH_SANITIZE)
  # Unoptimised, the TCP test would measure the sanitizer and not the network.
  target_compile_options(libs PRIVATE -O2)
endif()
embed(kernels kernels fatbin "${fatbin}")
embed(kernels kernels portable_ptx "${portable_ptx}")
embed(profiler scripts nccl_profiler "${nccl_profiler}")
embed(cli configs default_toml "${PROJECT_SOURCE_DIR}/configs/default.toml")
foreach(name sitecustomize whereabouts collectives)
  embed(watch scripts ${name}_py "${PROJECT_SOURCE_DIR}/launcher/watch/${name}.py")
endforeach()
foreach(name preload preload_guard preload_imports preload_plan preload_server preload_state preload_steps preload_text
        preload_worker)
  embed(workers scripts ${name}_py "${PROJECT_SOURCE_DIR}/launcher/workers/${name}.py")
endforeach()
embed(backends scripts tls_exchange_py "${PROJECT_SOURCE_DIR}/launcher/backends/tls_exchange.py")
embed(other_launchers scripts ask_accelerate_py "${PROJECT_SOURCE_DIR}/launcher/other_launchers/ask_accelerate.py")
embed(cuda_compat scripts exercise_py "${PROJECT_SOURCE_DIR}/plugins/cuda_compat/exercise.py")
embed(second_opinion scripts all_reduce_py "${PROJECT_SOURCE_DIR}/plugins/second_opinion/all_reduce.py")
embed_configs(cuda_compat incompatibilities)
embed_configs(diagnosis errors)
embed_configs(network platforms)
# These two compile fmt's implementation, which must come before any other inclusion of it.
set_source_files_properties(launcher/base/format.cpp launcher/base/log.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(gpulaunch launcher/main.cpp)
target_link_libraries(gpulaunch PRIVATE commands)
add_dependencies(gpulaunch check_layers)
target_link_options(gpulaunch PRIVATE -static-libstdc++ -static-libgcc -Wl,--gc-sections -Wl,--as-needed)

add_custom_command(TARGET gpulaunch POST_BUILD COMMAND gpulaunch --print-completion bash > gpulaunch.bash)

# A wheel's files go where pip wants them.
if(SKBUILD)
  set(CMAKE_INSTALL_BINDIR "${SKBUILD_SCRIPTS_DIR}")
  set(CMAKE_INSTALL_DATADIR "${SKBUILD_DATA_DIR}/share")
endif()
install(TARGETS gpulaunch DESTINATION "${CMAKE_INSTALL_BINDIR}")
install(FILES "${PROJECT_BINARY_DIR}/gpulaunch.bash" RENAME gpulaunch
  DESTINATION "${CMAKE_INSTALL_DATADIR}/bash-completion/completions")
install(DIRECTORY configs examples DESTINATION "${CMAKE_INSTALL_DATADIR}/gpulaunch" USE_SOURCE_PERMISSIONS
  PATTERN __pycache__ EXCLUDE)

if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
  add_executable(swarm bench/swarm/simulated_node.cpp bench/swarm/swarm.cpp)
  target_link_libraries(swarm PRIVATE commands)
endif()
