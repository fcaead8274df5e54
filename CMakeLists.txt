cmake_minimum_required(VERSION 3.22)
project(gpulaunch VERSION 0.1.0 LANGUAGES CXX)

option(BUILD_TESTING "Build the unit tests and the tests' stand-in libraries" ON)
option(GPULAUNCH_WERROR "Treat compiler warnings as errors" OFF)
option(GPULAUNCH_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(CMAKE_UNITY_BUILD "Compile each part as one file" ON)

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
if(GPULAUNCH_WERROR)
  add_compile_options(-Werror)
endif()
if(GPULAUNCH_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

# Machine code for every major architecture that this nvcc knows, and PTX for later ones.
set(fatbin "${PROJECT_BINARY_DIR}/kernels.fatbin")
add_custom_command(OUTPUT "${fatbin}"
  COMMAND "${NVCC}" -fatbin -arch=all-major -std=c++17 -Wno-deprecated-gpu-targets -ccbin "${CMAKE_CXX_COMPILER}"
          -I "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/kernels/checks.cu" -o "${fatbin}"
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

add_library(core STATIC)
target_include_directories(core PUBLIC "${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}/generated")
target_compile_definitions(core PUBLIC GPULAUNCH_VERSION="${PROJECT_VERSION}")
target_link_libraries(core PUBLIC dependencies "${SODIUM}")
embed(core kernels fatbin "${fatbin}")
embed(core kernels portable_ptx "${portable_ptx}")
embed(core configs default_toml "${PROJECT_SOURCE_DIR}/configs/default.toml")
embed(core scripts exercise_py "${PROJECT_SOURCE_DIR}/plugins/cuda_compat/exercise.py")
embed(core scripts sitecustomize_py "${PROJECT_SOURCE_DIR}/launcher/watch/sitecustomize.py")
embed(core scripts preload_py "${PROJECT_SOURCE_DIR}/launcher/agent/preload.py")
embed_configs(core incompatibilities)
embed_configs(core platforms)

# Most of the compiler's and the linter's time goes on Asio and JSON. In a unity build, a part reads them once.
set_target_properties(core PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(part launcher/agent launcher/base launcher/cli launcher/inventory launcher/placement launcher/plugin
        launcher/process launcher/rendezvous launcher/report launcher/starter launcher/store launcher/tools launcher/watch kernels
        plugins plugins/cuda_compat plugins/health plugins/network)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${part}/*.cpp)
  string(MAKE_C_IDENTIFIER ${part} group)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
  list(APPEND core_sources ${sources})
endforeach()
list(REMOVE_DUPLICATES core_sources)
target_sources(core PRIVATE ${core_sources})
# These two compile fmt's implementation, which must come before any other inclusion of it.
set_source_files_properties(launcher/base/format.cpp launcher/report/log.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)

add_executable(gpulaunch launcher/main.cpp)
target_link_libraries(gpulaunch PRIVATE core)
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
  target_link_libraries(swarm PRIVATE core)
endif()
