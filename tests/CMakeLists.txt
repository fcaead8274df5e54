file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.cpp)
add_executable(unit_tests ${unit_sources})
target_link_libraries(unit_tests PRIVATE commands)
# As the program is, so that they run wherever it does.
target_link_options(unit_tests PRIVATE -static-libstdc++ -static-libgcc -Wl,--gc-sections)
# Optimising the tests themselves would only make them slower to build.
target_compile_options(unit_tests PRIVATE -O0)
set_target_properties(unit_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(unit/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(unit_tests PRIVATE GPULAUNCH_FUZZ_SEEDS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/seeds")
add_test(NAME unit_tests COMMAND unit_tests)

add_executable(simulation simulator/simulation.cpp)
target_link_libraries(simulation PRIVATE server)

if(GPULAUNCH_SANITIZE)
  add_library(sanitizer_options OBJECT standins/sanitizer_options.cpp)
  target_compile_definitions(sanitizer_options PRIVATE REPORTS="${PROJECT_BINARY_DIR}/reports")
  # Linked in, so that a test may preload a library or copy the program.
  target_link_libraries(gpulaunch PRIVATE sanitizer_options -static-libasan -static-libubsan -static-libtsan)
endif()

# Builds standins/SOURCE as standins/DIRECTORY/libNAME.so.VERSION. Further arguments are definitions.
function(standin directory name version source)
  set(target standin_${directory}_${name})
  add_library(${target} SHARED standins/${source})
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_link_libraries(${target} PRIVATE dependencies)
  target_compile_definitions(${target} PRIVATE ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SUFFIX .so.${version} UNITY_BUILD OFF
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/standins/${directory}")
endfunction()

standin(driver cuda 1 cuda.cpp)
standin(driver nvidia-ml 1 nvml.cpp)
standin(cold cuda 1 cuda.cpp)
standin(cold nvidia-ml 1 nvml.cpp)
target_sources(standin_cold_cuda PRIVATE standins/persistence.cpp)
target_sources(standin_cold_nvidia-ml PRIVATE standins/persistence.cpp)
standin(stale cuda 1 cuda.cpp INIT_RESULT=CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)
standin(stub cuda 1 cuda.cpp INIT_RESULT=CUDA_ERROR_STUB_LIBRARY)
standin(nccl nccl 2 nccl.cpp)
standin(corrupting nccl 2 corrupting_nccl.cpp)
standin(plugin nccl-net 1 net_plugin.cpp)
standin(verbs ibverbs 1 verbs.cpp)
standin(faults faults 1 faults.cpp)
standin(allocator allocator 1 allocator.cpp)
standin(tampering cuda 1 tampering_cuda.cpp)
# It needs a library of this name, so that every other symbol is found there.
add_library(real_cuda SHARED standins/tampering_cuda.cpp)
target_include_directories(real_cuda PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(real_cuda PRIVATE dependencies)
target_link_libraries(standin_tampering_cuda PRIVATE -Wl,--no-as-needed real_cuda)
set_target_properties(standin_tampering_cuda real_cuda PROPERTIES SKIP_BUILD_RPATH ON UNITY_BUILD OFF)
