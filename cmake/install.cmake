# `cmake --install` and CPack. The result may be moved: it names no folder of this machine.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/vit")
set(third_party_dir "${CMAKE_INSTALL_INCLUDEDIR}/vit/third_party")
set(onednn_dir "${CMAKE_INSTALL_LIBDIR}/vit")

install(DIRECTORY include/vit TYPE INCLUDE)
install(FILES LICENSE README.md CHANGELOG.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)
foreach(name IN ITEMS headers compiled kernels cuda mpi nccl_sums nccl)
  if(TARGET vit_${name})
    set_target_properties(vit_${name} PROPERTIES EXPORT_NAME ${name})
    install(TARGETS vit_${name} EXPORT vit INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  endif()
endforeach()
install(TARGETS vit EXPORT vit)
install(EXPORT vit NAMESPACE vit:: FILE vit-targets.cmake DESTINATION "${config_dir}")

# The header-only form needs these headers, so the package has those that it was built with.
function(vit_install_headers target path folder)
  get_target_property(folders ${target} INTERFACE_INCLUDE_DIRECTORIES)
  find_path(found "${path}" PATHS ${folders} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE REQUIRED)
  if(IS_DIRECTORY "${found}/${path}")
    install(DIRECTORY "${found}/${path}" DESTINATION "${third_party_dir}/${folder}")
  else()
    install(FILES "${found}/${path}" DESTINATION "${third_party_dir}/${folder}")
  endif()
endfunction()
vit_install_headers(Eigen3::Eigen Eigen eigen)
vit_install_headers(nlohmann_json::nlohmann_json nlohmann json)
vit_install_headers(vit::stb stb_image.h stb)
vit_install_headers(vit::stb stb_image_write.h stb)

set(onednn_is_bundled FALSE)
if(VIT_FETCHED_ONEDNN)
  set(onednn_is_bundled TRUE)
  foreach(library libdnnl.so.3 libstdc++.so.6)
    file(REAL_PATH "${VIT_FETCHED_ONEDNN}/lib/${library}" file)
    install(FILES "${file}" DESTINATION "${onednn_dir}" RENAME ${library})
  endforeach()
endif()

if(VIT_BUILD_EXAMPLES)
  set(programs attention_bench classify image_train mnist_train model_bench)
  file(RELATIVE_PATH to_onednn "/${CMAKE_INSTALL_BINDIR}" "/${onednn_dir}")
  set_target_properties(${programs} PROPERTIES INSTALL_RPATH "$ORIGIN/${to_onednn}")
  install(TARGETS ${programs})
  install(DIRECTORY data/mnist-sample DESTINATION share/vit)  # beside bin/, where mnist_train looks
endif()

configure_package_config_file(cmake/vit-config.cmake.in vit-config.cmake
  INSTALL_DESTINATION "${config_dir}" PATH_VARS third_party_dir onednn_dir)
write_basic_package_version_file(vit-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/vit-config.cmake" "${PROJECT_BINARY_DIR}/vit-config-version.cmake"
              third_party/nccl.cmake DESTINATION "${config_dir}")

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME "vit-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}-${VIT_CPU}")
set(CPACK_STRIP_FILES ON)
include(CPack)
