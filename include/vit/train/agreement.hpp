/// The check that all ranks are about to do the same run.
#pragma once

#include "vit/train/run_identity.hpp"

namespace vit::detail {

/// Every rank sees all descriptions, so all stop with the same error.
class Agreement {
 public:
  explicit Agreement(Communicator& ranks) : ranks_(ranks) {}

  void on_model(const Layer& model) {
    if (ranks_.size() == 1) return;
    Json own = identity::describe(model);
    own["device"] = model.device().name();
    own["precision"] = text(model.precision());
    on("the model", own);
    RandomKey hash;
    for (const Parameter& parameter : model.parameters()) {
      for (const char letter : text(parameter.name(), parameter.shape()))
        hash = hash[letter][parameter.trainable() ? 1 : 0];
    }
    on("the model", {{"hash_of_parameters", hash.bits}});
  }

  void on_recipe(const Task& task, const Recipe& recipe) {
    on("the recipe", identity::describe(task, recipe));
  }

  /// `data` may be null.
  void on_data(const char* what, const Dataset* data,
               const std::optional<identity::Contents>& contents) {
    if (ranks_.size() == 1) return;
    Json own = data != nullptr ? identity::describe(*data) : Json{{"samples", 0}};
    if (data != nullptr) own["class_names"] = data->class_names();
    on(what, own);
    if (data == nullptr) return;
    const auto same_hash = [](double a, double b) { return a == b; };
    const char* how = "other pixels, or another augmentation";
    on_digest(identity::digest(identity::probe(*data, true)), identity::same_samples, what, how);
    if (!contents) return;
    on_digest(contents->digest, identity::same_samples, what, how);
    on_digest(static_cast<double>(contents->hash >> 11), same_hash, what, "other pixels");
  }

  /// Once the ranks should have the same weights.
  void on_outputs(Layer& model, const Dataset& data) {
    if (ranks_.size() == 1) return;
    on_digest(identity::output_digest(model, identity::probe(data)), identity::same_outputs,
              "the model", "other outputs for the same sample");
  }

  void on(const char* what, const Json& own) {
    if (ranks_.size() == 1) return;
    std::vector<Json> all = gather(own);
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
      std::vector<std::string> differences;
      Json fields = all[0];
      fields.update(all[rank]);
      for (const auto& [name, value] : fields.items()) {
        if (all[0][name] != all[rank][name])
          differences.push_back(difference(name, all[0][name], all[rank][name], rank));
      }
      require(differences.empty(), "the ranks disagree on ", what, ": ", join(differences, "; "));
    }
  }

 private:
  std::vector<Json> gather(const Json& own) {
    std::vector<Json> all;
    for (const std::string& bytes : ranks_.gather(to_text(own)))
      all.push_back(parse_json(bytes, text("rank ", all.size())));
    return all;
  }

  /// A list can be long, so of one it shows the first element that differs.
  static std::string difference(const std::string& name, Json first, Json other, std::size_t rank) {
    if (first.is_array() && other.is_array()) {
      std::size_t at = 0;
      while (at < first.size() && at < other.size() && first[at] == other[at]) ++at;
      return difference(text(name, '[', at, ']'), first[at], other[at], rank);
    }
    return text(name, " is ", to_text(first), " on rank 0 and ", to_text(other), " on rank ", rank);
  }

  void on_digest(double own, bool (*same)(double, double), const char* what, const char* how) {
    const std::vector<Json> all = gather(own);
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
      require(same(all[0], all[rank]), "the ranks disagree on ", what, ": rank ", rank, " has ",
              how);
    }
  }

  Communicator& ranks_;
};

}  // namespace vit::detail
