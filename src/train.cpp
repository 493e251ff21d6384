// vit::compiled: the Trainer and its report.
#define VIT_DEFINE_TRAIN
#include "vit/train/fit_head.hpp"
#include "vit/train/saved_run.hpp"
#include "vit/train/trainer.hpp"
