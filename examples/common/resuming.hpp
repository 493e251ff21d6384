/// A resumed run takes what its flags leave unsaid from its checkpoint, not from today's presets.
#pragma once

#include <vit/vit.hpp>

namespace examples {

template <class Visit>
void for_each_setting(vit::Augmentation& augmentation, const Visit& visit) {
  visit("crop_scale", augmentation.crop_scale);
  visit("flip", augmentation.flip);
  visit("jitter", augmentation.jitter);
  visit("hue", augmentation.hue);
  visit("rotation", augmentation.rotation);
  visit("erasing", augmentation.erasing);
}

template <class Visit>
void for_each_setting(vit::RandomAffine& warp, const Visit& visit) {
  visit("degrees", warp.degrees);
  visit("zoom", warp.zoom);
  visit("shift", warp.shift);
  visit("bend", warp.bend);
}

template <class Augmentation>
vit::Settings settings_of(Augmentation augmentation) {
  vit::Settings settings;
  for_each_setting(augmentation, [&](const char* name, double value) { settings[name] = value; });
  return settings;
}

/// The augmentation that a run was started with. A checkpoint of 0.1.0 does not say, so the caller
/// gives what that release made of these flags.
template <class Augmentation>
Augmentation saved_augmentation(const vit::SavedRun& saved, const Augmentation& in_0_1_0) {
  if (saved.settings.empty()) return in_0_1_0;
  Augmentation augmentation;
  for_each_setting(augmentation, [&]<class T>(const char* name, T& value) {
    if (saved.settings.contains(name)) value = static_cast<T>(saved.settings.at(name));
  });
  return augmentation;
}

// The augmentation of 0.1.0's presets. These must never change.

inline vit::RandomAffine mnist_warp_in_0_1_0(const std::string& preset) {
  if (preset == "tutorial") return {};
  return {.degrees = 10, .zoom = 0.1F, .shift = 2, .bend = preset == "best" ? 2.0F : 0.0F};
}

inline vit::Augmentation image_augmentation_in_0_1_0(const std::string& level, bool is_cifar) {
  if (level == "none") return {};
  if (level == "light") return {.crop_scale = 0.5, .flip = 0.5};
  if (is_cifar) return {.crop_scale = 0.6, .flip = 0.5, .jitter = 0.2, .erasing = 0.25};
  return {.crop_scale = 0.05, .flip = 0.5, .jitter = 0.4, .rotation = 15, .erasing = 0.25};
}

}  // namespace examples
