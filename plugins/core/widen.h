#pragma once

#include "core/op.h"

namespace trt_plugins {

// Runs a half-precision CPU call on float32 copies of its tensors, and rounds the results once.
const char* run_widened(const Call& call, const std::function<const char*(const Call&)>& run);

}  // namespace trt_plugins
