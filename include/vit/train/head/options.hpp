#pragma once

/// What `fit_head` takes and gives.

#include <atomic>
#include <optional>
#include <ostream>
#include <vector>

#include "vit/core/communicator.hpp"
#include "vit/core/format.hpp"
#include "vit/io/file.hpp"

namespace vit {

struct HeadOptions {
  /// The head minimises the mean loss plus l2 / 2 times the sum of its squared weights. By default
  /// cross-validation on the training set chooses it.
  std::optional<double> l2{};
  std::vector<float> class_weights{};
  std::uint64_t seed = 0;  ///< of the folds
  /// For embeddings. Those that do not fit are read from a file.
  std::size_t memory_bytes = std::size_t{1} << 30;
  /// For that file, where no run's folder holds it; by default the system's temporary folder.
  Path spill_folder{};
  Communicator* ranks = &Communicator::alone();
  const std::atomic<bool>* stop = nullptr;  ///< on any rank, it makes all throw `Stopped`
};

struct HeadFit {
  double l2 = 0;
  double scale =
      1;          ///< with labels, the solution's weights were multiplied by it to calibrate them
  int folds = 0;  ///< that were held out in turn to choose it; 0 if none could be
  Index held_out = 0;        ///< the samples in them
  double held_out_loss = 0;  ///< their mean
  int iterations = 0;        ///< of the last fit, on all samples
  bool converged = false;

  friend std::ostream& operator<<(std::ostream& out, const HeadFit& fit) {
    out << "L2 " << fit.l2;
    if (fit.scale > 1.01) out << " and scale " << decimals(fit.scale, 1);
    if (fit.folds > 0) {
      out << ", chosen by cross-validation on " << with_commas(fit.held_out)
          << " training samples in " << fit.folds << (fit.folds == 1 ? " fold" : " folds")
          << " (loss " << decimals(fit.held_out_loss, 4) << ')';
    } else {
      out << ", not cross-validated";
    }
    return out << (fit.converged ? "; converged in " : "; not converged after ") << fit.iterations
               << " iterations";
  }
};

}  // namespace vit
