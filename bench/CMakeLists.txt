foreach(program attention_bench augment_bench bandwidth_bench model_bench)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE example_support $<TARGET_NAME_IF_EXISTS:vit_cuda>)
endforeach()
