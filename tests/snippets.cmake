# Each C++ block in the README and the docs is a program, which must build and succeed.

# Debian's libopencv-core-dev has no CMake package, and is built on libstdc++.
if(NOT VIT_CATCH2_HEADER_ONLY)
  find_path(VIT_OPENCV_INCLUDE_DIR opencv2/core.hpp PATH_SUFFIXES opencv4)
  find_library(VIT_OPENCV_LIBRARY opencv_core)
endif()

function(add_snippet target name source)
  if((source MATCHES "vit/mpi.hpp" AND NOT TARGET vit_mpi) OR (source MATCHES "opencv2" AND NOT VIT_OPENCV_LIBRARY))
    add_test(NAME "${name}" COMMAND "${CMAKE_COMMAND}" -E echo "SKIPPED: it needs a library that this build lacks")
    set_tests_properties("${name}" PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED:")
    return()
  endif()
  file(CONFIGURE OUTPUT "${target}.cpp" CONTENT "@source@" @ONLY)
  add_executable(${target} "${CMAKE_CURRENT_BINARY_DIR}/${target}.cpp")
  target_link_libraries(${target} PRIVATE vit::compiled)
  add_test(NAME "${name}"
    COMMAND "${CMAKE_COMMAND}" -D "PROGRAM=$<TARGET_FILE:${target}>" -D "SOURCE_DIR=${PROJECT_SOURCE_DIR}"
            -D "EMULATOR=${CMAKE_CROSSCOMPILING_EMULATOR}" -P "${CMAKE_CURRENT_SOURCE_DIR}/run_snippet.cmake")
  if(source MATCHES "vit/mpi.hpp")
    target_link_libraries(${target} PRIVATE vit::mpi)
    set_tests_properties("${name}" PROPERTIES
      ENVIRONMENT "ASAN_OPTIONS=detect_leaks=0;OMPI_MCA_ess_singleton_isolated=1;OMPI_MCA_btl=self")
  elseif(source MATCHES "opencv2")
    target_include_directories(${target} SYSTEM PRIVATE "${VIT_OPENCV_INCLUDE_DIR}")
    target_link_libraries(${target} PRIVATE "${VIT_OPENCV_LIBRARY}")
  endif()
endfunction()

file(GLOB pages CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/docs/*.md")
foreach(page README.md ${pages})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${page}")
  file(READ "${PROJECT_SOURCE_DIR}/${page}" rest)
  cmake_path(GET page STEM stem)
  set(number 0)
  while(rest MATCHES "```cpp\n([^`]*)```(.*)")
    set(rest "${CMAKE_MATCH_2}")
    math(EXPR number "${number} + 1")
    add_snippet(snippet_${stem}_${number} "C++ example ${number} of ${page} runs" "${CMAKE_MATCH_1}")
  endwhile()
endforeach()
