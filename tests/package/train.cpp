// Trains on the digits in a folder, saves the model, and prints the CPU's ops and the accuracy.

#include <iostream>

#include <vit/vit.hpp>

#if !defined(VIT_COMPILED) && !defined(__OPTIMIZE__)
#error "the header-only form would be slow"
#endif

int main(int /*argc*/, char** argv) try {
  const vit::Mnist data = vit::load_mnist(argv[1]);
  vit::VisionTransformer model({.image_size = 28,
                                .patch_size = 7,
                                .num_classes = 10,
                                .embed_dim = 32,
                                .depth = 1,
                                .num_heads = 2,
                                .dropout = 0,
                                .in_channels = 1});
  vit::init_like_pytorch(model);
  vit::Trainer(model, {.epochs = 25, .lr = 0.005}).fit(data.train, {.quiet = true});
  model.save("model");
  std::cout << vit::Device::cpu().description() << '\n'
            << vit::evaluate(model, data.test).accuracy << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
