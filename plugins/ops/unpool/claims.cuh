// Colliding values must resolve the same way on every run, so the plain kernel has sources claim
// their targets with an atomic maximum of their positions. The tuned ones guess that each index
// lies in its own window, and leave the regions where one does not to the plain kernel.
#pragma once

#include "ops/common/vector.cuh"
#include "ops/unpool/unpool.h"

namespace trt_plugins::unpool {

// Where a tuned kernel guessed wrong: a flag per region, or else `shared` flags, of which any one
// stands for all regions. Without flags, everything is still to do.
struct Doubts {
  const bool* flags = nullptr;
  int shared = 0;
};

constexpr int kMostSharedFlags = 4096;

// The workspace holds the claims, and then the flags.
size_t workspace(const Call& call);
bool* flags_in_workspace(const Call& call);
// How many shared flags it has room for.
int most_shared_flags(const Call& call);

// Writes the real channels of the regions in doubt.
void resolve_regions(const Call& call, Doubts doubts);

}  // namespace trt_plugins::unpool
