# `cmake --install` and CPack. The result may be moved: it names no folder of this machine.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/vit")
set(third_party_dir "${CMAKE_INSTALL_INCLUDEDIR}/vit/third_party")

install(DIRECTORY include/vit TYPE INCLUDE)
install(FILES LICENSE README.md CHANGELOG.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)
foreach(name IN ITEMS headers compiled csv hub text kernels cuda mpi nccl_sums nccl)
  if(TARGET vit_${name})
    set(has_${name} TRUE)
    set_target_properties(vit_${name} PROPERTIES EXPORT_NAME ${name})
    install(TARGETS vit_${name} EXPORT vit INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  endif()
endforeach()
install(TARGETS vit EXPORT vit)
vit_install_text_libraries(. "${CMAKE_INSTALL_LIBDIR}/vit")

# The C interface, which `--component c` installs alone.
if(TARGET vit_c)
  set(has_c TRUE)
  set_target_properties(vit_c PROPERTIES EXPORT_NAME c)
  set_property(TARGET vit_c APPEND PROPERTY INSTALL_RPATH "$ORIGIN/vit")
  vit_install_text_libraries("\\.so" "${CMAKE_INSTALL_LIBDIR}/vit" COMPONENT c)
  install(TARGETS vit_c EXPORT vit LIBRARY COMPONENT c INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  install(FILES bindings/c/vit.h TYPE INCLUDE COMPONENT c)
  file(RELATIVE_PATH lib_to_include "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
  configure_file(bindings/c/vit.pc.in vit.pc @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/vit.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig" COMPONENT c)
endif()

install(EXPORT vit NAMESPACE vit:: FILE vit-targets.cmake DESTINATION "${config_dir}")

function(vit_install_path path destination)
  if(IS_DIRECTORY "${path}")
    install(DIRECTORY "${path}" DESTINATION "${destination}")
  else()
    install(FILES "${path}" DESTINATION "${destination}")
  endif()
endfunction()

# The header-only form needs these headers, so the package has those that it was built with.
function(vit_install_headers target path folder)
  get_target_property(folders ${target} INTERFACE_INCLUDE_DIRECTORIES)
  find_path(found "${path}" PATHS ${folders} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE REQUIRED)
  vit_install_path("${found}/${path}" "${third_party_dir}/${folder}")
endfunction()
vit_install_headers(Eigen3::Eigen Eigen eigen)
vit_install_headers(nlohmann_json::nlohmann_json nlohmann json)
vit_install_headers(vit::stb stb_image.h stb)
vit_install_headers(vit::stb stb_image_write.h stb)

vit_install_licences("${CMAKE_INSTALL_DOCDIR}/licences" cli11:libcli11-dev libcsv:libcsv-dev)

if(VIT_BUILD_EXAMPLES)
  set(programs attention_bench classify image_search image_train mnist_train model_bench segmentation)
  file(RELATIVE_PATH bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  set_property(TARGET ${programs} APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${bin_to_lib}/vit")
  install(TARGETS ${programs})
  install(DIRECTORY data/mnist-sample DESTINATION share/vit)  # beside bin/, where mnist_train looks
endif()

configure_package_config_file(cmake/vit-config.cmake.in vit-config.cmake
  INSTALL_DESTINATION "${config_dir}" PATH_VARS third_party_dir)
write_basic_package_version_file(vit-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/vit-config.cmake" "${PROJECT_BINARY_DIR}/vit-config-version.cmake"
              third_party/nccl.cmake DESTINATION "${config_dir}")

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "vit-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}-${VIT_CPU}")
  set(CPACK_STRIP_FILES ON)
  include(CPack)
endif()
