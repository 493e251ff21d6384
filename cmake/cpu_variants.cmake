# VIT_CPU=all: src/cpu.cpp once for each instruction set, or src/cpu_linear.cpp where only int8
# differs. cpu/dispatch.hpp picks one at start-up.

block()
  set(flags_baseline "")
  set(flags_avx2 -mavx2 -mfma -mf16c)
  set(flags_avxvnni ${flags_avx2} -mavxvnni)
  set(flags_avx512vnni ${flags_avx2} -mbmi2 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
                       -mprefer-vector-width=512)
  set(flags_avx512bf16 ${flags_avx512vnni} -mavx512bf16)

  # A program has every variant, so size counts. The ops unroll their own loops, and are as fast.
  set(small_code "")
  if("-O3" IN_LIST VIT_OPTIMIZE_FLAGS)
    set(small_code -O2 -ftree-vectorize $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic>)
    set_property(SOURCE src/io.cpp src/models.cpp APPEND PROPERTY COMPILE_OPTIONS -O2)
  endif()
  # The linker drops what a program never calls, such as a classifier's data sets and writers.
  set_property(SOURCE src/io.cpp src/models.cpp src/pixels.cpp APPEND PROPERTY COMPILE_OPTIONS
               -ffunction-sections -fdata-sections)
  target_link_options(vit_compiled INTERFACE "$<HOST_LINK:LINKER:--gc-sections>")

  set(script "${CMAKE_CURRENT_LIST_DIR}/isolate_variant.cmake")
  foreach(name IN ITEMS baseline avx2 avxvnni avx512vnni avx512bf16)
    set(target vit_cpu_${name})
    if(name STREQUAL "avxvnni")
      add_library(${target} OBJECT src/cpu_linear.cpp)
      target_compile_definitions(${target} PRIVATE VIT_BASE_VARIANT=avx2_variant)
    else()
      add_library(${target} OBJECT src/cpu.cpp)
    endif()
    target_link_libraries(${target} PRIVATE vit_headers Eigen3::Eigen)
    target_compile_definitions(${target} PRIVATE VIT_COMPILED Eigen=vit_eigen VIT_VARIANT=${name}_variant)
    # -march overrides one in CMAKE_CXX_FLAGS, and objcopy cannot rename symbols in LTO's bytecode.
    target_compile_options(${target} PRIVATE ${VIT_OPTIMIZE_FLAGS} ${small_code} -march=x86-64 ${flags_${name}} -fno-lto)
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)

    set(object "${CMAKE_CURRENT_BINARY_DIR}/cpu_${name}.o")
    add_custom_command(OUTPUT "${object}"
      COMMAND "${CMAKE_COMMAND}" -D "NM=${CMAKE_NM}" -D "OBJCOPY=${CMAKE_OBJCOPY}" -D NAME=${name}
              -D "INPUT=$<TARGET_OBJECTS:${target}>" -D "OUTPUT=${object}" -P "${script}"
      DEPENDS ${target} "$<TARGET_OBJECTS:${target}>" "${script}" VERBATIM)
    target_sources(vit_compiled PRIVATE "${object}")
  endforeach()
  target_compile_definitions(vit_compiled PRIVATE VIT_CPU_ALL)
endblock()
