#pragma once

#include "core/op.h"

namespace trt_plugins {

// Runs a half-precision CPU call on float32 copies of its tensors, and rounds the results once.
void run_widened(const Call& call, const Kernel& kernel);

}  // namespace trt_plugins
