# Without libFuzzer's main it is only compiled, which also shows it to the linter.
if(VIT_FUZZ)
  add_executable(fuzz fuzz/fuzz.cpp)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
else()
  add_library(fuzz OBJECT EXCLUDE_FROM_ALL fuzz/fuzz.cpp)
endif()
target_compile_definitions(fuzz PRIVATE VIT_SOURCE_DIR="${PROJECT_SOURCE_DIR}" nlohmann=vit_nlohmann)
target_link_libraries(fuzz PRIVATE vit::compiled vit::csv vit::text nlohmann_json::nlohmann_json ZLIB::ZLIB)
if(VIT_FUZZ)
  return()
endif()

include(../third_party/catch2.cmake)

# Tests spend their time in vit::compiled, so their own code is built for speed of compilation.
if(NOT MSVC)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)
endif()

file(GLOB cases CONFIGURE_DEPENDS *_test.cpp)
list(FILTER cases EXCLUDE REGEX "/dispatch_test.cpp$")
add_library(test_cases OBJECT support/support.cpp ${cases})
# The test files instantiate much of the same code, so the checking presets compile several as one.
set_target_properties(test_cases PROPERTIES UNITY_BUILD "${VIT_UNITY_TESTS}" UNITY_BUILD_BATCH_SIZE 9)
target_include_directories(test_cases PUBLIC .)
target_compile_definitions(test_cases PRIVATE VIT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(test_cases PUBLIC vit::compiled vit::csv vit::text Catch2::Catch2WithMain)
if(VIT_WITHOUT_TOKENIZERS)
  target_compile_definitions(test_cases PRIVATE VIT_WITHOUT_TOKENIZERS)
endif()
if(VIT_JPEG AND VIT_JPEG_WORKS)
  target_compile_definitions(test_cases PRIVATE VIT_WITH_JPEG)
endif()

add_executable(vit_tests)
target_link_libraries(vit_tests PRIVATE test_cases $<TARGET_NAME_IF_EXISTS:vit_cuda>)
include(Catch)
# A skip must not hide a failure. Catch2's exit status cannot tell them apart, as 4 is also four
# failed assertions; so this matches a summary that has no column for failures.
set(only_skips "test cases:[^a-z]*(passed[^a-z]*)?skipped.assertions:")
if(VIT_CATCH2_HEADER_ONLY)
  set(only_skips "SKIPPED:")
endif()
catch_discover_tests(vit_tests TEST_SPEC "~[accelerator]"
                     PROPERTIES SKIP_REGULAR_EXPRESSION "${only_skips}" TIMEOUT 300)

add_test(NAME "attention on the CPU in bf16" COMMAND vit_tests "attention matches*,attention takes*,attention survives*,attention adds*,causal attention*,rope *")
set_tests_properties("attention on the CPU in bf16" PROPERTIES SKIP_REGULAR_EXPRESSION "${only_skips}"
  ENVIRONMENT VIT_TEST_PRECISION=bf16)

if(VIT_CPU STREQUAL "all")
  target_sources(vit_tests PRIVATE dispatch_test.cpp)
  set(files dispatch ops encoder_ops low_precision_ops token_merging_ops precision stored_precision)
  list(TRANSFORM files REPLACE ".+" "[#\\0_test]")
  list(JOIN files "," files)
  foreach(cap IN ITEMS baseline avx2 avxvnni avx512vnni avx512bf16)
    add_test(NAME "the ops with VIT_CPU=${cap}" COMMAND vit_tests --filenames-as-tags "${files}")
    set_tests_properties("the ops with VIT_CPU=${cap}" PROPERTIES ENVIRONMENT VIT_CPU=${cap} LABELS dispatch)
  endforeach()
endif()

if(TARGET vit_cuda)
  add_test(NAME "a real GPU: fp32" COMMAND vit_tests "[device],[device-fp32],[gpu]")
  add_test(NAME "a real GPU: bf16" COMMAND vit_tests "[device],[bf16],[gpu]")
  foreach(precision fp32 bf16)
    set_tests_properties("a real GPU: ${precision}" PROPERTIES SKIP_REGULAR_EXPRESSION "${only_skips}"
      ENVIRONMENT "VIT_TEST_DEVICE=cuda;VIT_TEST_PRECISION=${precision}")
  endforeach()
  option(VIT_TEST_EMULATOR "Also test the kernels on the emulator" ON)
  if(VIT_TEST_EMULATOR)
    add_subdirectory(emulator)
  endif()
endif()

# The header-only form. The sanitizers already see the same code in vit::compiled.
if(NOT VIT_SANITIZED)
  add_executable(header_only header_only/main.cpp header_only/other.cpp)
  target_link_libraries(header_only PRIVATE vit::vit)
  add_test(NAME "the header-only form works from two source files" COMMAND header_only header_only_run)
  # It is compiled for one instruction set, and so would refuse a lower cap.
  set_tests_properties("the header-only form works from two source files" PROPERTIES ENVIRONMENT VIT_CPU=)
endif()

if(TARGET vit_mpi)
  add_executable(ranks_program ranks/ranks_program.cpp)
  target_link_libraries(ranks_program PRIVATE vit::compiled vit::mpi $<TARGET_NAME_IF_EXISTS:vit_nccl>)
endif()

add_executable(tokenize_program EXCLUDE_FROM_ALL tokenize/tokenize_program.cpp)  # for make test-peers
target_link_libraries(tokenize_program PRIVATE vit::text)

# Another project's files. They are here for the linter, and built by test_package.py.
add_library(package_sources OBJECT EXCLUDE_FROM_ALL package/classify.cpp package/train.cpp)
target_link_libraries(package_sources PRIVATE vit::compiled)

include(snippets.cmake)

# The programs, as a user runs them.
if(NOT VIT_BUILD_EXAMPLES)
  return()
endif()
find_package(Python3 REQUIRED COMPONENTS Interpreter)
set(environment "VIT_BUILD_DIR=${PROJECT_BINARY_DIR}" "VIT_EMULATOR=${CMAKE_CROSSCOMPILING_EMULATOR}"
  "VIT_SANITIZED=${VIT_SANITIZED}" "VIT_WITHOUT_HTTP=${VIT_WITHOUT_HTTP}"
  "VIT_WITHOUT_TOKENIZERS=${VIT_WITHOUT_TOKENIZERS}" "VIT_WITHOUT_CSV=${VIT_WITHOUT_CSV}"
  "VIT_WITH_NCCL=$<TARGET_NAME_IF_EXISTS:vit_nccl>")
file(GLOB modules CONFIGURE_DEPENDS programs/test_*.py)
foreach(file IN LISTS modules)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
  file(READ "${file}" source)
  string(REGEX REPLACE "class SlowTests.*" "" source "${source}")
  string(REGEX MATCHALL "def test_[a-z0-9_]+" definitions "${source}")
  list(TRANSFORM definitions REPLACE "def test_" "" OUTPUT_VARIABLE names)
  if(WIN32)  # most need POSIX's signals, limits or messages
    list(FILTER names INCLUDE REGEX "any_script|introduces_itself|learns_from_scratch|a_json_line")
  endif()
  foreach(name IN LISTS names)
    add_test(NAME ${name} COMMAND Python3::Interpreter -B "${file}" -v Tests.test_${name})
    set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "OK \\(skipped" TIMEOUT 600
      ENVIRONMENT "${environment}")
    if(VIT_SANITIZED AND TARGET vit_c AND source MATCHES "from libvit import")  # Python itself leaks
      execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=libasan.so
                      OUTPUT_VARIABLE asan OUTPUT_STRIP_TRAILING_WHITESPACE)
      set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT
        "LD_PRELOAD=${asan} libstdc++.so.6" ASAN_OPTIONS=detect_leaks=0)
    endif()
  endforeach()
endforeach()
