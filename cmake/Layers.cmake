# Makes a library of each folder in layers.txt, under the folder's last name. It links to the layers below it.

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cmake/layers.txt)
file(STRINGS cmake/layers.txt layers REGEX "^[^#]*/")

add_library(common INTERFACE)
target_include_directories(common INTERFACE "${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}/generated")
target_compile_definitions(common INTERFACE GPULAUNCH_VERSION="${PROJECT_VERSION}")
target_link_libraries(common INTERFACE dependencies "${SODIUM}")

set(below common)
foreach(layer IN LISTS layers)
  separate_arguments(layer)
  set(targets "")
  foreach(folder IN LISTS layer)
    get_filename_component(target ${folder} NAME)
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
    add_library(${target} STATIC ${sources})
    if(target STREQUAL libs)
      target_link_libraries(${target} PUBLIC sdk)
    elseif(folder MATCHES ^plugins/)
      target_link_libraries(${target} PUBLIC libs)
    else()
      target_link_libraries(${target} PUBLIC ${below})
    endif()
    # Most of the compiler's and the linter's time goes on Asio and JSON. In a unity build, a folder reads them once.
    set_target_properties(${target} PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
    list(APPEND targets ${target})
  endforeach()
  list(APPEND below ${targets})
endforeach()

# A compiler finds any header under the root, so this is what holds the includes to the same order.
add_custom_target(check_layers COMMAND python3 cmake/check_layers.py WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
