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
extern "C" const char @name@_begin[], @name@_end[];
std::string_view gpulaunch::embedded::@name@() { return {@name@_begin, @name@_end}; }
]])
  target_sources(${target} PRIVATE "${stem}.cpp")
  set_source_files_properties("${stem}.cpp" PROPERTIES OBJECT_DEPENDS "${file}"
    SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()
