add_executable(device_bench device_bench.cpp)
target_include_directories(device_bench PRIVATE ../examples)
target_link_libraries(device_bench PRIVATE vit::compiled CLI11::CLI11 $<TARGET_NAME_IF_EXISTS:vit_cuda>)
