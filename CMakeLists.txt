cmake_minimum_required(VERSION 3.25)
project(vit VERSION 0.1.0 DESCRIPTION "Vision Transformers in C++20" LANGUAGES CXX)

option(VIT_BUILD_EXAMPLES "Build the example programs and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(VIT_BUILD_TESTS "Build the tests" OFF)
option(VIT_INSTALL "Make rules to install and to package" ${PROJECT_IS_TOP_LEVEL})
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/flags.cmake)
include(third_party/fetch.cmake)
include(third_party/eigen.cmake)
include(third_party/json.cmake)
include(third_party/stb.cmake)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)

# What both forms of the library share.
add_library(vit_headers INTERFACE)
target_include_directories(vit_headers INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_compile_features(vit_headers INTERFACE cxx_std_20)
target_link_libraries(vit_headers INTERFACE Threads::Threads)
set(hidden_dependencies ZLIB::ZLIB
  "$<BUILD_INTERFACE:Eigen3::Eigen;nlohmann_json::nlohmann_json;vit::stb>")

# vit::vit is header-only. A project that has chosen no build type gets it optimised.
add_library(vit INTERFACE)
add_library(vit::vit ALIAS vit)
target_link_libraries(vit INTERFACE vit_headers "${hidden_dependencies}")
target_compile_options(vit INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${VIT_CPU_FLAGS};$<$<CONFIG:>:${VIT_OPTIMIZE_FLAGS}>>")

# vit::compiled is the same code with its heavy part compiled once, and always optimised. Its copies
# of Eigen and the JSON library get other names, so the linker cannot mix them with a user's.
add_library(vit_compiled STATIC src/io.cpp src/models.cpp src/train.cpp src/dispatch.cpp
  src/pixels.cpp)
add_library(vit::compiled ALIAS vit_compiled)
target_link_libraries(vit_compiled PUBLIC vit_headers PRIVATE "${hidden_dependencies}")
target_compile_definitions(vit_compiled PUBLIC VIT_COMPILED PRIVATE Eigen=vit_eigen nlohmann=vit_nlohmann)
target_compile_options(vit_compiled PRIVATE ${VIT_OPTIMIZE_FLAGS})
set_target_properties(vit_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON)
set_source_files_properties(src/pixels.cpp PROPERTIES COMPILE_OPTIONS "${VIT_UNFUSED_FLAGS}")
if(VIT_CPU STREQUAL "all")
  include(cmake/cpu_variants.cmake)
else()
  target_sources(vit_compiled PRIVATE src/cpu.cpp)
  set_property(SOURCE src/cpu.cpp src/pixels.cpp APPEND PROPERTY COMPILE_OPTIONS ${VIT_CPU_FLAGS})
endif()

include(cmake/codecs.cmake)
include(cmake/cuda.cmake)
include(cmake/distributed.cmake)
include(cmake/hub.cmake)
include(cmake/text.cmake)
include(third_party/libcsv.cmake)
add_subdirectory(bindings/c)

if(VIT_BUILD_EXAMPLES)
  include(third_party/cli11.cmake)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
if(VIT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(VIT_INSTALL)
  include(cmake/install.cmake)
endif()
