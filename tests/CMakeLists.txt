include(../third_party/catch2.cmake)

# Tests spend their time in vit::compiled, so their own code is built for speed of compilation.
if(NOT MSVC)
  add_compile_options(-O1)
endif()

add_executable(vit_tests
  support/support.cpp core_test.cpp data_test.cpp layers_test.cpp models_test.cpp ops_test.cpp
  optimizer_test.cpp trainer_test.cpp)
target_include_directories(vit_tests PRIVATE .)
target_compile_definitions(vit_tests PRIVATE VIT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(vit_tests PRIVATE vit::compiled Catch2::Catch2WithMain)
include(Catch)
catch_discover_tests(vit_tests PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED:" TIMEOUT 300)

# The header-only form. The sanitizers already see the same code in vit::compiled.
if(NOT VIT_SANITIZED)
  add_executable(header_only header_only/main.cpp header_only/other.cpp)
  target_link_libraries(header_only PRIVATE vit::vit)
  add_test(NAME "the header-only form works from two source files" COMMAND header_only header_only_run)
endif()

# Each C++ block in these pages is a program, which must build and succeed.
foreach(page README.md docs/api.md docs/architecture.md docs/training.md)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${page}")
  file(READ "${PROJECT_SOURCE_DIR}/${page}" rest)
  cmake_path(GET page STEM stem)
  set(number 0)
  while(rest MATCHES "```cpp\n([^`]*)```(.*)")
    set(rest "${CMAKE_MATCH_2}")
    math(EXPR number "${number} + 1")
    set(snippet "snippet_${stem}_${number}")
    file(CONFIGURE OUTPUT "${snippet}.cpp" CONTENT "@CMAKE_MATCH_1@" @ONLY)
    add_executable(${snippet} "${CMAKE_CURRENT_BINARY_DIR}/${snippet}.cpp")
    target_link_libraries(${snippet} PRIVATE vit::compiled)
    add_test(NAME "C++ example ${number} of ${page} runs"
      COMMAND "${CMAKE_COMMAND}" -D "PROGRAM=$<TARGET_FILE:${snippet}>" -D "SOURCE_DIR=${PROJECT_SOURCE_DIR}"
              -P "${CMAKE_CURRENT_SOURCE_DIR}/run_snippet.cmake")
  endwhile()
endforeach()

# The programs, as a user runs them.
if(VIT_BUILD_EXAMPLES)
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  foreach(module test_download test_mnist_train)
    set(file "${CMAKE_CURRENT_SOURCE_DIR}/programs/${module}.py")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
    file(STRINGS "${file}" definitions REGEX "def test_")
    list(TRANSFORM definitions REPLACE ".*def test_([a-z0-9_]+).*" "\\1" OUTPUT_VARIABLE names)
    foreach(name IN LISTS names)
      add_test(NAME ${name} COMMAND Python3::Interpreter -B "${file}" -v Tests.test_${name})
      set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "OK \\(skipped" TIMEOUT 600
        ENVIRONMENT "VIT_BUILD_DIR=${PROJECT_BINARY_DIR};VIT_SANITIZED=${VIT_SANITIZED}")
    endforeach()
  endforeach()
endif()
