foreach(program augment_bench device_bench)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE example_support $<TARGET_NAME_IF_EXISTS:vit_cuda>)
endforeach()
