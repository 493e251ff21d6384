# Plays a project that has an Eigen of its own before it adds vit: the oldest that vit supports.
include("${CMAKE_CURRENT_LIST_DIR}/../third_party/fetch.cmake")
vit_fetch(folder NAME eigen VERSION 3.4.0 ON_CONDA_FORGE
  URL https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.gz
  SHA256 8586084f71f9bde545ee7fa6d00288b264a2b7ac3607b974e54d13e7162c1c72)
vit_import_headers(Eigen3::Eigen "${folder}" Eigen/Core)
