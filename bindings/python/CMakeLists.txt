# The extension module of the wheel. pip runs this through scikit-build-core; see pyproject.toml.

cmake_minimum_required(VERSION 3.25)
project(vit_engine LANGUAGES CXX)

# A wheel may be copied to another machine, so by default it is not built for this one's CPU.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  set(portable_cpu all)
else()
  set(portable_cpu baseline)
endif()
set(VIT_CPU ${portable_cpu} CACHE STRING "The instruction sets of the CPU's ops")
option(VIT_CUDA "Build the CUDA back end" OFF)
set(VIT_MPI OFF)

cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../..")
add_subdirectory("${root}" vit EXCLUDE_FROM_ALL)
# The module does not train, so this file need not be compiled.
set_source_files_properties("${root}src/train.cpp" DIRECTORY "${root}" PROPERTIES HEADER_FILE_ONLY ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Not optimised for size: the library's inline loops over pixels are compiled here too.
nanobind_add_module(_core NOMINSIZE PROTECT_STACK NB_SUPPRESS_WARNINGS NB_DOMAIN vit_engine core.cpp)
target_link_libraries(_core PRIVATE vit::compiled vit::hub vit::text)
if(TARGET vit::cuda)
  target_link_libraries(_core PRIVATE vit::cuda)
elseif(VIT_CUDA)
  message(FATAL_ERROR "VIT_CUDA is on, but it needs Linux and a working nvcc, version 12 or later")
endif()

if(APPLE)
  target_link_options(_core PRIVATE "LINKER:-exported_symbol,_PyInit__core")
elseif(UNIX)
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__core; local: *; };\n")
  target_link_options(_core PRIVATE "LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map")
endif()

set_property(TARGET _core APPEND PROPERTY INSTALL_RPATH "$ORIGIN")
install(TARGETS _core LIBRARY DESTINATION vit_engine)
vit_install_text_libraries("\\.so" vit_engine)

set(licence_dir "${SKBUILD_METADATA_DIR}/licenses")
vit_install_licences("${licence_dir}")
file(GLOB licences "${NB_DIR}/../nanobind-*.dist-info/licenses/LICENSE")
install(FILES ${licences} DESTINATION "${licence_dir}/nanobind")
# nanobind bundles robin_map, whose licence is only in the first comment of its headers.
file(READ "${NB_DIR}/ext/robin_map/include/tsl/robin_map.h" header)
string(FIND "${header}" "#ifndef" end)
string(SUBSTRING "${header}" 0 ${end} licence)
file(WRITE "${PROJECT_BINARY_DIR}/robin_map/LICENSE" "${licence}")
install(DIRECTORY "${PROJECT_BINARY_DIR}/robin_map" DESTINATION "${licence_dir}")
