# What the programs share. MPI is optional. MNIST is downloaded with vit::hub's internal client.
add_library(example_support STATIC common/mnist_download.cpp)
target_include_directories(example_support PUBLIC . PRIVATE ../src)
target_link_libraries(example_support PUBLIC vit::compiled vit::hub CLI11::CLI11 PRIVATE ZLIB::ZLIB)

if(TARGET vit_mpi)
  target_sources(example_support PRIVATE common/ranks.cpp)
  target_link_libraries(example_support PRIVATE vit::mpi)
else()
  target_sources(example_support PRIVATE common/no_ranks.cpp)
endif()

foreach(program classify image_search image_train mnist_train segmentation)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE example_support $<TARGET_NAME_IF_EXISTS:vit_cuda>)
endforeach()

foreach(program classify image_search)
  target_link_libraries(${program} PRIVATE vit::text)
endforeach()

target_sources(image_search PRIVATE search/model_identity.cpp)
target_link_libraries(image_search PRIVATE nlohmann_json::nlohmann_json)
target_link_libraries(image_train PRIVATE vit::csv)

foreach(program image_train mnist_train)
  target_link_libraries(${program} PRIVATE $<TARGET_NAME_IF_EXISTS:vit_nccl>)
endforeach()

add_executable(vit_from_scratch vit_from_scratch.cpp)
target_link_libraries(vit_from_scratch PRIVATE vit::compiled)
target_compile_definitions(vit_from_scratch PRIVATE VIT_MNIST_SAMPLE="${PROJECT_SOURCE_DIR}/data/mnist-sample")

# mnist_train finds its sample here as it does in an installation. The expression keeps a
# multi-config generator from adding a folder.
set_target_properties(mnist_train PROPERTIES RUNTIME_OUTPUT_DIRECTORY "$<1:${CMAKE_CURRENT_BINARY_DIR}>")
file(COPY ../data/mnist-sample DESTINATION ../share/vit)
