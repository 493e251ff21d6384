// vit::compiled: the Trainer and its report.
#define VIT_DEFINE_TRAIN
#include "vit/train/fit_head.hpp"
#include "vit/train/multi_label.hpp"
#include "vit/train/regression.hpp"
#include "vit/train/saved_run.hpp"
#include "vit/train/trainer.hpp"
