# Builds a file into a target. <DIRECTORY/NAME.hpp> then declares gpulaunch::embedded::NAME(), which returns its bytes.
function(embed target directory name file)
  set(stem "${PROJECT_BINARY_DIR}/generated/${directory}/${name}")
  file(CONFIGURE OUTPUT "${stem}.hpp" @ONLY CONTENT [[
#pragma once
#include <string_view>
namespace gpulaunch::embedded { std::string_view @name@(); }
]])
  file(CONFIGURE OUTPUT "${stem}.cpp" @ONLY CONTENT [[
#include "@directory@/@name@.hpp"
asm(".pushsection .rodata\n.balign 16\n@name@_begin:\n.incbin \"@file@\"\n@name@_end:\n.popsection");
// Hidden, or Arm code would go through the GOT, where the linker gives both labels their section's address.
extern "C" __attribute__((visibility("hidden"))) const char @name@_begin[], @name@_end[];
std::string_view gpulaunch::embedded::@name@() { return {@name@_begin, @name@_end}; }
]])
  target_sources(${target} PRIVATE "${stem}.cpp")
  set_source_files_properties("${stem}.cpp" PROPERTIES OBJECT_DEPENDS "${file}"
    SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# Builds a directory's TOML files into a target. <configs/NAME.hpp> then declares gpulaunch::embedded::NAME(), which
# returns each file's name and text.
function(embed_configs target name)
  file(GLOB files CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/configs/${name}/*.toml")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  set(entries "")
  foreach(file IN LISTS files)
    file(READ "${file}" content)
    get_filename_component(file_name "${file}" NAME)
    string(APPEND entries "{\"${file_name}\", R\"embedded(${content})embedded\"},\n")
  endforeach()
  file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/configs/${name}.hpp" @ONLY CONTENT [[
#pragma once
#include <string_view>
#include <utility>
#include <vector>
namespace gpulaunch::embedded { std::vector<std::pair<std::string_view, std::string_view>> @name@(); }
]])
  set(source "${PROJECT_BINARY_DIR}/generated/configs/${name}.cpp")
  file(CONFIGURE OUTPUT "${source}" @ONLY CONTENT [[
#include "configs/@name@.hpp"
std::vector<std::pair<std::string_view, std::string_view>> gpulaunch::embedded::@name@() { return {@entries@}; }
]])
  target_sources(${target} PRIVATE "${source}")
  set_source_files_properties("${source}" PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()
