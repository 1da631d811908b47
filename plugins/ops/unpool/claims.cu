#include "ops/unpool/claims.cuh"

namespace trt_plugins::unpool {
namespace {

constexpr int kClaimThreads = 1024, kMostClaimBlocks = 256;

// Each block claims half a region at a time, which keeps the workspace no larger than the output.
struct Claims : Geometry {
  int64_t blocks, targets_per_round;

  explicit Claims(const Call& call)
      : Geometry(call),
        blocks(std::min<int64_t>(regions, kMostClaimBlocks)),
        targets_per_round(ceil_div(targets, 2)) {}

  size_t claim_bytes() const { return blocks * targets_per_round * sizeof(unsigned); }
};

template <class T>
__global__ void __launch_bounds__(kClaimThreads)
    resolve(Claims shape, Map<const T> x, Map<const int64_t> indices, Map<T> y, unsigned* claims,
            Doubts doubts) {
  // Positions are claimed in 32 bits, so a larger region takes its sources in batches.
  constexpr int64_t kBatch = UINT32_MAX;
  if (doubts.shared) {
    bool any = false;
#pragma unroll
    for (int at = threadIdx.x; at < kMostSharedFlags; at += kClaimThreads)
      any |= at < doubts.shared && doubts.flags[at];
    if (!__syncthreads_or(any)) return;
  }
  claims += blockIdx.x * shape.targets_per_round;
  for (int64_t region = blockIdx.x; region < shape.regions; region += gridDim.x) {
    if (doubts.flags && !doubts.shared && !doubts.flags[region]) continue;
    for (int64_t first = 0; first < shape.targets; first += shape.targets_per_round)
      for (int64_t batch = 0; batch == 0 || batch < shape.sources; batch += kBatch) {
        const int64_t targets = min(shape.targets_per_round, shape.targets - first);
        const int64_t source = region * shape.sources + batch,
                      sources = min(kBatch, shape.sources - batch);
        for (int64_t at = threadIdx.x; at < targets; at += kClaimThreads) claims[at] = 0;
        __syncthreads();
        for (int64_t at = threadIdx.x; at < sources; at += kClaimThreads)
          if (const int64_t target = indices.row_major(source + at);
              target >= first && target - first < targets)
            atomicMax(claims + (target - first), at + 1);
        __syncthreads();
        for (int64_t at = threadIdx.x; at < targets; at += kClaimThreads)
          if (const unsigned claim = __ldcg(claims + at); claim || batch == 0)
            y.row_major(region * shape.targets + first + at) =
                claim ? x.row_major(source + claim - 1) : T(0.0f);
      }
  }
}

void run(const Call& call) {
  resolve_regions(call, {});
  clear_padding(call);
}

}  // namespace

int most_shared_flags(const Call& call) {
  return std::min<int64_t>(ceil_div(call.outputs[0].count(), kElementThreads), kMostSharedFlags);
}

size_t workspace(const Call& call) {
  const Claims shape(call);
  const int64_t flags = std::max<int64_t>(shape.regions, most_shared_flags(call));
  return call.outputs[0].count() ? shape.claim_bytes() + flags : 0;
}

bool* flags_in_workspace(const Call& call) {
  return static_cast<bool*>(call.launch.workspace) + Claims(call).claim_bytes();
}

void resolve_regions(const Call& call, Doubts doubts) {
  const Claims shape(call);
  with_feature_type(call, [&]<class T>(T) {
    launch(resolve<T>, call, {shape.blocks, kClaimThreads}, shape, Map<const T>(call.inputs[0]),
           Map<const int64_t>(call.inputs[1]), Map<T>(call.outputs[0]),
           static_cast<unsigned*>(call.launch.workspace), doubts);
  });
}

const Kernel kCudaPlain{"plain", run, nullptr, workspace};

}  // namespace trt_plugins::unpool
