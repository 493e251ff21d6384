// vit::compiled: the Trainer and its report.
#include "vit/train/evaluate.impl.hpp"
#include "vit/train/report.impl.hpp"
#include "vit/train/trainer.impl.hpp"
