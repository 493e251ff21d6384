#pragma once

#include <chrono>
#include <map>
#include <mutex>

#include "table.hpp"

namespace bench {

/// While it lives, it times each op.
class Profiler {
 public:
  struct Total {
    double seconds = 0;
    double flops = 0;  ///< of matmuls
  };

  explicit Profiler(vit::Device device) : device_(device) { vit::op_observer = *this; }
  ~Profiler() { vit::op_observer = {}; }
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;

  const std::map<std::string, Total>& totals() const { return totals_; }

  void operator()(const std::string& op, double flops, vit::FunctionRef<void()> run) const {
    if (op == "prepare_weight") return run();  // not part of a steady step
    const auto start = std::chrono::steady_clock::now();
    run();
    device_.synchronize();
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    // Inside a slice of the batch, an op has one of the threads.
    const double share = vit::parallel_parts(vit::kMaxThreads, Index{1} << 32) /
                         static_cast<double>(vit::num_threads());
    const std::lock_guard lock(mutex_);
    Total& total = totals_[row_of(op)];
    total.seconds += share * spent.count();
    total.flops += flops;
  }

 private:
  /// Small ops share rows. An op that is not named here gets a row of its own.
  static std::string row_of(const std::string& op) {
    static const std::map<std::string, std::string> shared{
        {"adamw", " norm clip adam "},
        {"attention", " attention_weights "},
        {"elementwise",
         " activate dropout add multiply accumulate convert scale_columns scale_columns_backward "
         "scale l2_normalize l2_normalize_backward "},
        {"linear_gelu", " linear_activation "},
        {"loss", " softmax argmax cross_entropy accumulate_sum "},
        {"token_merging", " match_tokens merge_tokens unmerge_tokens unmerge_weights "},
        {"tokens",
         " patchify unpatchify embed_tokens embed_tokens_backward mean_tokens mean_tokens_backward "
         "first_tokens add_to_first_tokens "}};
    const std::string word = ' ' + op + ' ';
    for (const auto& [row, ops] : shared) {
      if (ops.find(word) != std::string::npos) return row;
    }
    return op;
  }

  vit::Device device_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, Total> totals_;
};

}  // namespace bench
