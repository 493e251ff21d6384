# vit::c is libvit.so, the C interface.

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  return()
endif()
# A plain program, such as the tests' Python, must preload the sanitizer. That works with GCC's ASan.
if(VIT_SANITIZED AND NOT "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_FLAGS}" MATCHES "^GNU .*=address")
  return()
endif()
option(VIT_BUILD_C "Build libvit.so, the C interface" ${VIT_INSTALL})
if(NOT VIT_BUILD_C)
  return()
endif()

add_library(vit_c SHARED vit.cpp)
add_library(vit::c ALIAS vit_c)
target_include_directories(vit_c PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>")
target_compile_definitions(vit_c PRIVATE VIT_VERSION="${PROJECT_VERSION}")
target_compile_options(vit_c PRIVATE ${VIT_OPTIMIZE_FLAGS})
# vit::cuda opens CUDA's libraries on first use, so libvit.so also loads where they are missing.
target_link_libraries(vit_c PRIVATE vit::hub vit::text $<TARGET_NAME_IF_EXISTS:vit_cuda>)

# nodelete: the thread pool's workers would outlive a dlclose.
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_options(vit_c PRIVATE "LINKER:--version-script=${exports}" LINKER:--no-undefined LINKER:-z,nodelete)
# Before 1.0, a minor version may change the ABI.
set_target_properties(vit_c PROPERTIES OUTPUT_NAME vit LINK_DEPENDS "${exports}" CXX_VISIBILITY_PRESET default
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
