// A Vision Transformer, put together from its pieces and trained on handwritten digits.
// One layer is written out here, forward and backward, to show that there is no magic in the rest.
//
//     vit_from_scratch [folder with MNIST]
//
// Change something, then run `make from-scratch`.

#include <cstdio>
#include <iostream>

#include <vit/vit.hpp>

using vit::Index;
using vit::Tape;
using vit::Tensor;

namespace {

constexpr Index kImageSize = 28;
constexpr Index kPatchSize = 7;
constexpr Index kPatches = (kImageSize / kPatchSize) * (kImageSize / kPatchSize);
constexpr Index kWidth = 16;  // the numbers that describe one token
constexpr Index kHeads = 1;
constexpr Index kHidden = 16;
constexpr Index kClasses = 10;
constexpr int kEpochs = 5;

/// Turns patches [batch, patches, width] into tokens [batch, 1 + patches, width].
///
/// Attention treats its tokens as a set, so each gets a learned vector added that says where it is.
/// In front goes one more token, the same for every image, in which attention gathers the answer.
class ClassTokenAndPositions : public vit::Layer {
 protected:
  Tensor on_forward(const Tensor& patches, Tape& /*tape*/) const override {
    // Backward needs nothing from here. A layer that does would call tape.save(patches) now,
    // and tape.restore() there.
    const Index batch = patches.dim(0);
    Tensor tokens = Tensor::empty({batch, 1 + kPatches, kWidth});
    const float* class_token = class_token_.value().data();
    const float* positions = positions_.value().data();
    const float* x = patches.data();
    float* y = tokens.data();

    for (Index image = 0; image < batch; ++image) {
      for (Index i = 0; i < kWidth; ++i) *y++ = class_token[i] + positions[i];
      for (Index i = kWidth; i < kTableSize; ++i) *y++ = *x++ + positions[i];
    }
    return tokens;
  }

  /// Given how the loss changes with each output, says how it changes with each input and
  /// parameter. A sum passes its gradient to both of its terms, and a parameter that every image
  /// used collects a gradient from every image.
  Tensor on_backward(const Tensor& d_tokens, Tape& /*tape*/) override {
    const Index batch = d_tokens.dim(0);
    Tensor d_patches = Tensor::empty({batch, kPatches, kWidth});
    float* d_class_token = class_token_.grad().data();
    float* d_positions = positions_.grad().data();
    const float* dy = d_tokens.data();
    float* dx = d_patches.data();

    for (Index image = 0; image < batch; ++image, dy += kTableSize) {
      for (Index i = 0; i < kTableSize; ++i) d_positions[i] += dy[i];
      for (Index i = 0; i < kWidth; ++i) d_class_token[i] += dy[i];
      for (Index i = kWidth; i < kTableSize; ++i) *dx++ = dy[i];
    }
    return d_patches;
  }

  /// This is how the optimizer finds the parameters.
  void list_members(const vit::Members& members) override {
    members.add("cls_token", class_token_);
    members.add("pos_embed", positions_);
  }

 private:
  static constexpr Index kTableSize = (1 + kPatches) * kWidth;

  vit::Parameter class_token_{Tensor::randn({kWidth})};
  vit::Parameter positions_{Tensor::randn({1 + kPatches, kWidth})};
};

vit::Sequential make_model() {
  vit::Sequential model;
  // [batch, 1, 28, 28] to [batch, 16, width]: each 7x7 square goes through one linear map.
  model.add(vit::PatchEmbedding(kImageSize, kPatchSize, 1, kWidth));
  model.add(ClassTokenAndPositions());

  // A transformer block has two halves, and each adds to what came in. In the first, tokens look at
  // each other. In the second, each token works by itself on what it saw.
  model.add(vit::Residual(vit::LayerNorm(kWidth), vit::MultiHeadAttention(kWidth, kHeads)));
  model.add(vit::Residual(vit::LayerNorm(kWidth), vit::Mlp(kWidth, kHidden)));

  // [batch, 17, width] to [batch, 10]: a score for each digit, from the class token alone.
  model.add(vit::ClassTokenPooling());
  model.add(vit::LayerNorm(kWidth));
  model.add(vit::Linear(kWidth, kClasses));

  vit::init_like_pytorch(model);
  return model;
}

/// Nudges inputs and parameters, to see whether the output moves as backward says that it will.
bool own_layer_is_right() {
  ClassTokenAndPositions layer;
  const vit::GradientCheck check =
      vit::check_gradients(layer, Tensor::randn({2, kPatches, kWidth}));
  std::cout << "ClassTokenAndPositions: " << check << '\n';
  return check.passed;
}

void train(vit::Layer& model, const vit::Mnist& data) {
  vit::Adam optimizer(model.parameters(), {.lr = 0.01});
  vit::DataLoader loader(data.train, {.batch_size = 64});

  for (int epoch = 1; epoch <= kEpochs; ++epoch) {
    double total_loss = 0;
    for (const auto& [images, labels] : loader) {
      Tape tape;                                                  // notes what backward will need
      const Tensor scores = model.forward(images, tape);          // guess
      const vit::Loss loss = vit::cross_entropy(scores, labels);  // how wrong was it?
      optimizer.zero_grad();
      model.backward(loss.grad, tape);  // how would each weight have made it less wrong?
      optimizer.step();                 // move each a little that way
      total_loss += loss.item();
    }
    std::printf("epoch %d  loss %.3f  test accuracy %.1f%%\n", epoch,
                total_loss / static_cast<double>(loader.size()),
                100 * vit::evaluate(model, data.test).accuracy);
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const vit::Mnist data = vit::load_mnist(argc > 1 ? argv[1] : VIT_MNIST_SAMPLE);
    if (!own_layer_is_right()) return 1;

    vit::Sequential model = make_model();
    std::cout << vit::count_parameters(model.parameters()).total << " parameters, "
              << data.train.size() << " training images\n";
    train(model, data);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "vit_from_scratch: " << error.what() << '\n';
    return 1;
  }
}
