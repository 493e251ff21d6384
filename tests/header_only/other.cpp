#ifdef _WIN32
#include <windows.h>
#endif

#include <vit/vit.hpp>

// After vit, on purpose.
#include <Eigen/Core>
#include <stb_image.h>

float users_eigen_product() {
  Eigen::MatrixXf matrix(2, 2);
  matrix << 2, 0, 0, 4;
  return (matrix * matrix).diagonal().sum();
}

bool users_stb_reads(const std::string& bytes) {
  return stbi_info_from_memory(reinterpret_cast<const stbi_uc*>(bytes.data()),
                               static_cast<int>(bytes.size()), nullptr, nullptr, nullptr) != 0;
}

vit::Tensor draw_in_other_file() { return vit::Tensor::randn({4}); }

vit::Tensor train_save_load_and_run(vit::VisionTransformer& model, const vit::Tensor& images,
                                    const vit::Path& folder) {
  std::filesystem::remove_all(folder);
  const vit::TensorDataset data(images, {1, 0});
  vit::Trainer(model, {.epochs = 20, .lr = 0.01}).fit(data, data, {.out = folder, .quiet = true});
  return vit::VisionTransformer::load(folder).forward(images);
}
