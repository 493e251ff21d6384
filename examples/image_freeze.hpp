/// `image_train --freeze`, where it fits the head to embeddings.
#pragma once

#include "image_flags.hpp"

namespace examples {

/// False if a flag asks for something that only gradient steps can give, or if the run that is
/// resumed took them.
inline bool fits_head_to_embeddings(const ImageFlags& flags, CLI::App& app) {
  if (!flags.freeze || flags.eval_only || (flags.resumed && !flags.resumed->fits_head))
    return false;
  return app.get_option_group("Recipe")->count_all() == app.count("--seed") &&
         app.get_option_group("Augmentation")->count_all() == 0 && app.count("--dropout") == 0 &&
         app.count("--drop-path") == 0 && app.count("--patch-dropout") == 0;
}

/// Runs `train` without decoding every image first, since embedding decodes it anyway. If that
/// fails, it starts over with the check, so that the split is the one that every other run makes.
/// The embeddings so far are kept, as for any resumed run. If no image is damaged, the error
/// stands.
inline int verify_only_on_failure(ImageFlags& flags, RunFlags& run, vit::FunctionRef<int()> train) {
  // Ranks could not tell whether they have all failed.
  if (!flags.verify || ranks().size() > 1) return train();
  if (!run.out.empty() && vit::read_saved_run(run.out)) return train();
  try {
    flags.verify = false;
    return train();
  } catch (const vit::Error&) {
    flags.verify = true;
    flags.unverified_error = std::current_exception();
    run.resume = !run.out.empty();
  }
  return train();
}

/// Returns the program's exit status. `validation` may be null.
inline int fit_head(vit::VisionTransformer& model, vit::Task& task, const vit::Recipe& recipe,
                    RunFlags& run, const vit::Dataset& training, const vit::Dataset* validation,
                    const vit::FitOptions& options) {
  if (model.whole_head().second_classifier) model.reset_head(model.labels());
  if (run.out.empty() && ranks().size() == 1)
    run.out = vit::new_run_folder("runs");  // now, so that a second try has the same one
  const vit::HeadOptions head{
      .class_weights = recipe.class_weights, .seed = recipe.seed, .ranks = &ranks()};
  return run.fit_with(vit::HeadTrainer(model, task, head), training, validation, options);
}

}  // namespace examples
