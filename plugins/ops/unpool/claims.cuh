// Colliding values must resolve the same way on every run, so the plain kernel has sources claim
// their targets with an atomic maximum of their positions. The tuned ones guess that each index
// lies in its own window, and have the plain kernel start over if one does not.
#pragma once

#include "ops/common/vector.cuh"
#include "ops/unpool/unpool.h"

namespace trt_plugins::unpool {

// How many of the plain kernel's tasks have been taken and finished. Both must start at zero.
struct Progress {
  unsigned taken, finished;
};

constexpr int kMostFlags = 4096;

struct Workspace {
  Progress* progress;
  // A tuned kernel sets any of these if it guessed wrong.
  bool* flags;
  unsigned* claims;

  explicit Workspace(const Call& call);
};

size_t workspace(const Call& call);
// How many flags it has room for.
int most_flags(const Call& call);
// Zeroes the progress and the first flag.
void reset(const Call& call);

// Writes the whole output again if any of the first `flags` flags is set.
void redo_if_flagged(const Call& call, int flags);

}  // namespace trt_plugins::unpool
