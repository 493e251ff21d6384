foreach(program attention_bench augment_bench bandwidth_bench decode_bench latency_bench model_bench ranks_bench)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE example_support $<TARGET_NAME_IF_EXISTS:vit_cuda>)
endforeach()
target_link_libraries(ranks_bench PRIVATE $<TARGET_NAME_IF_EXISTS:vit_nccl>)

if("${CMAKE_SYSTEM_NAME} ${CMAKE_SYSTEM_PROCESSOR}" STREQUAL "Linux x86_64")
  add_library(only_avx2 MODULE only_avx2.cpp)  # for peers/only_avx2.py
  target_compile_features(only_avx2 PRIVATE cxx_std_20)
endif()
