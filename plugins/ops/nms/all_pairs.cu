// Hard suppression of a few thousand candidates, on the whole GPU.
//
// The first kernel sorts them, by counting the better ones. In the second, a block takes a chunk of
// 32 in that order, and notes which of them each better candidate would suppress. So the matrix of
// pairs exists only in shared memory. A candidate's rivals are the better ones that would suppress
// it. It is dropped once a rival is known to be kept, and kept once all its rivals are known to be
// dropped. Blocks publish each decision as they reach it, so the time follows the longest chain of
// rivals, not the number of boxes.
//
// This kernel is chosen where it should beat batches.cu, which has only a block per image and takes
// 135 us for 4819 proposals on an H200.
#include "ops/common/lanes.cuh"
#include "ops/nms/nms.h"

namespace trt_plugins::nms {
namespace {

constexpr int kChunk = kWarp, kMostChunks = 320;
constexpr int kThreads = 512, kRivalsAtOnce = 2 * kThreads;
static_assert(kMostChunks <= kThreads);
// Groups that are equal modulo this share a bucket.
constexpr int kBuckets = 256;

// A bit for each candidate of a chunk. Bits are only ever set.
struct alignas(8) Decisions {
  unsigned kept, dropped;

  __device__ unsigned open() const { return ~(kept | dropped); }
};

// Other blocks read and write these while the kernel runs, both words at once.
__device__ Decisions read_published(const Decisions* from) {
  const uint64_t bits = *reinterpret_cast<const volatile uint64_t*>(from);
  return {unsigned(bits), unsigned(bits >> 32)};
}

__device__ void publish(Decisions* to, Decisions decisions) {
  *reinterpret_cast<volatile uint64_t*>(to) = uint64_t{decisions.dropped} << 32 | decisions.kept;
}

// The workspace: every image's candidates, best first.
struct Sorted {
  float4* boxes;
  int64_t* groups;
  Decisions* decisions;
  // -1 for a candidate that takes no part.
  int* indices;
  int* blocks_started;
  int count, chunks;

  static size_t bytes(int64_t images, int64_t count) {
    constexpr size_t kPerCandidate = sizeof(float4) + sizeof(int64_t) + sizeof(int);
    const size_t per_image = count * kPerCandidate + ceil_div(count, kChunk) * sizeof(Decisions);
    return images * (per_image + sizeof(int));
  }

  Sorted(const Problem& problem, void* workspace)
      : count(problem.candidates), chunks(ceil_div(count, kChunk)) {
    boxes = static_cast<float4*>(workspace);
    groups = reinterpret_cast<int64_t*>(boxes + problem.images * count);
    decisions = reinterpret_cast<Decisions*>(groups + problem.images * count);
    indices = reinterpret_cast<int*>(decisions + problem.images * chunks);
    blocks_started = indices + problem.images * count;
  }

  __device__ Sorted of_image(int image) const {
    Sorted one = *this;
    one.boxes += image * count;
    one.groups += image * count;
    one.indices += image * count;
    one.decisions += image * chunks;
    one.blocks_started += image;
    return one;
  }

  __device__ Box box(int rank) const {
    const float4 fields = boxes[rank];
    return {fields.x, fields.y, fields.z, fields.w};
  }
};

// How many of a chunk's scores satisfy is_better(score, position). A float, as its sum is faster.
template <class IsBetter>
__device__ float count_in_chunk(const float* scores, IsBetter is_better) {
  float count = 0;
#pragma unroll
  for (int at = 0; at < kChunk; at += 4) {
    const float4 four = *reinterpret_cast<const float4*>(scores + at);
    count += (float(is_better(four.x, at)) + float(is_better(four.y, at + 1))) +
             (float(is_better(four.z, at + 2)) + float(is_better(four.w, at + 3)));
  }
  return count;
}

// A block places one chunk of the input. Each lane has a candidate, and the warps share the others.
__global__ void __launch_bounds__(kThreads)
    sort_by_counting(const Problem problem, const Sorted all_sorted) {
  __shared__ int ranks[kChunk];
  float* scores = dynamic_shared<float>();
  const int chunk = blockIdx.x % all_sorted.chunks, number = blockIdx.x / all_sorted.chunks;
  const Problem image = problem.of_image(number);
  const Sorted sorted = all_sorted.of_image(number);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int index = chunk * kChunk + lane;
  const bool places = warp == 0 && index < sorted.count;
  const Box box = places ? image.box(index) : Box{};
  const int64_t group = places ? image.group(index) : 0;

#pragma unroll 10
  for (int at = threadIdx.x; at < sorted.chunks * kChunk; at += kThreads)
    scores[at] = at < sorted.count ? fmaxf(__ldg(image.scores + at), kGone) : kGone;
  if (warp == 0) ranks[lane] = 0;
  __syncthreads();

  const float own = scores[index];
  float better = 0;
  for (int other = warp; other < sorted.chunks; other += kThreads / kWarp) {
    const float* others = scores + other * kChunk;
    if (other < chunk)
      better += count_in_chunk(others, [&](float score, int) { return score >= own; });
    else if (other > chunk)
      better += count_in_chunk(others, [&](float score, int) { return score > own; });
    else
      better += count_in_chunk(
          others, [&](float score, int at) { return at < lane ? score >= own : score > own; });
  }
  atomicAdd(&ranks[lane], int(better));
  __syncthreads();

  if (places) {
    const int rank = ranks[lane];
    sorted.boxes[rank] = {box.x1, box.y1, box.x2, box.y2};
    sorted.groups[rank] = group;
    sorted.indices[rank] = own > kGone ? index : -1;
  }
  if (threadIdx.x == 0) sorted.decisions[chunk] = {};
  if (threadIdx.x == 0 && chunk == 0) *sorted.blocks_started = 0;
}

// A block's own candidates.
struct OwnChunk {
  alignas(16) Box boxes[kChunk];
  int64_t groups[kChunk];
  float areas[kChunk];
  unsigned of_bucket[kBuckets];
  // Those with no decision yet.
  unsigned open;

  // A bit for each open one that this box would suppress.
  __device__ unsigned suppressed_by(const Problem& image, const Box& box, int64_t group) const {
    const float area = image.area(box);
    unsigned suppresses = 0;
    for (unsigned left = of_bucket[group & (kBuckets - 1)] & open; left;) {
      const int at = kChunk - 1 - __clz(left);
      left ^= 1u << at;
      if (image.overlaps_too_much(box, area, boxes[at], areas[at]) && groups[at] == group)
        suppresses |= 1u << at;
    }
    return suppresses;
  }
};

// What the decisions on all earlier chunks mean for this one.
struct EarlierChunks {
  // Candidates with a rival that is kept, and with one that is still open.
  unsigned suppressed, waiting;
  int kept_before;
};

// All the decisions that follow. Each lane of one warp gives a bit for each candidate of the chunk
// that its own would suppress.
__device__ Decisions settled(Decisions decisions, unsigned waiting, unsigned suppresses) {
  const auto suppressed_by = [&](unsigned lanes) {
    return warp_or(lanes >> threadIdx.x & 1 ? suppresses : 0);
  };
  while (const unsigned unopposed =
             decisions.open() & ~waiting & ~suppressed_by(decisions.open())) {
    decisions.kept |= unopposed;
    decisions.dropped |= suppressed_by(unopposed);
  }
  return decisions;
}

__global__ void __launch_bounds__(kThreads, 2)
    settle_chunks(const Problem problem, const Sorted all_sorted) {
  __shared__ OwnChunk own;
  __shared__ Decisions earlier[kMostChunks];
  __shared__ EarlierChunks from_earlier;
  __shared__ int chunk_taken;
  // For every candidate up to this chunk's last, a bit for each of this chunk's that it suppresses.
  unsigned* suppresses = dynamic_shared<unsigned>();
  const int number = blockIdx.x % int(problem.images);
  const Problem image = problem.of_image(number);
  const Sorted sorted = all_sorted.of_image(number);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;

  // Chunks go out in the order in which blocks start, so none waits for a block that has not.
  if (threadIdx.x == 0) chunk_taken = atomicAdd(sorted.blocks_started, 1);
  if (threadIdx.x < kBuckets) own.of_bucket[threadIdx.x] = 0;
  __syncthreads();
  const int chunk = chunk_taken, first = chunk * kChunk;

  int index = -1;
  Decisions decisions{};
  if (warp == 0) {
    const int rank = min(first + lane, sorted.count - 1);
    own.boxes[lane] = sorted.box(rank);
    own.areas[lane] = image.area(own.boxes[lane]);
    own.groups[lane] = sorted.groups[rank];
    if (first + lane < sorted.count) index = sorted.indices[rank];
    if (index >= 0 && image.threshold < 1)
      atomicOr(&own.of_bucket[own.groups[lane] & (kBuckets - 1)], 1u << lane);
    decisions.dropped = __ballot_sync(kWholeWarp, index < 0);
    if (lane == 0) own.open = decisions.open();
  }
  const float score = index < 0 ? kGone : image.scores[index];
  __syncthreads();

  // Rivals are compared a few at a time, best first. The decisions that come meanwhile spare later
  // work.
  int kept_before, compared = 0;
  for (bool is_waiting = true; is_waiting;) {
    const int end = min(compared + kRivalsAtOnce, first + kChunk);
    for (int rank = compared + threadIdx.x; rank < end; rank += kThreads)
      suppresses[rank] =
          rank < sorted.count ? own.suppressed_by(image, sorted.box(rank), sorted.groups[rank]) : 0;
    compared = end;
    const bool has_compared_all = compared > first;

    Decisions read{0, ~0u};
    if (threadIdx.x < chunk)
      earlier[threadIdx.x] = read = read_published(sorted.decisions + threadIdx.x);
    if (threadIdx.x == 0) from_earlier = {};
    is_waiting = __syncthreads_or(read.open()) || !has_compared_all;

    unsigned suppressed = 0, waiting = 0;
    for (int other = warp; other < min(chunk, compared / kChunk); other += kThreads / kWarp) {
      const unsigned of_rival = suppresses[other * kChunk + lane];
      if (earlier[other].kept >> lane & 1) suppressed |= of_rival;
      if (earlier[other].open() >> lane & 1) waiting |= of_rival;
    }
    suppressed = warp_or(suppressed);
    waiting = warp_or(waiting);
    const int kept = warp_sum(__popc(read.kept));
    if (lane == 0 && suppressed) atomicOr(&from_earlier.suppressed, suppressed);
    if (lane == 0 && waiting) atomicOr(&from_earlier.waiting, waiting);
    if (lane == 0 && kept) atomicAdd(&from_earlier.kept_before, kept);
    __syncthreads();

    kept_before = from_earlier.kept_before;
    // Every later block will come to see the same.
    if (kept_before >= image.max_count) return;
    if (warp == 0) {
      const unsigned later_lanes = ~earlier_lanes() << 1;
      decisions.dropped |= from_earlier.suppressed;
      if (has_compared_all)
        decisions =
            settled(decisions, from_earlier.waiting, suppresses[first + lane] & later_lanes);
      if (lane == 0) {
        publish(sorted.decisions + chunk, decisions);
        own.open = decisions.open();
      }
    }
    __syncthreads();
  }

  if (warp > 0) return;
  const int place = kept_before + __popc(decisions.kept & earlier_lanes());
  if (decisions.kept >> lane & 1 && place < image.max_count) image.write(place, score, index);
  if (chunk == sorted.chunks - 1)
    for (int at = kept_before + __popc(decisions.kept) + lane; at < image.max_count; at += kWarp)
      image.write(at, kGone, -1);
}

void run(const Call& call) {
  const Problem problem(call);
  const Sorted sorted(problem, call.launch.workspace);
  const int64_t blocks = problem.images * sorted.chunks;
  const size_t word_per_candidate = sorted.chunks * kChunk * sizeof(unsigned);
  launch(sort_by_counting, call, {blocks, kThreads, word_per_candidate}, problem, sorted);
  launch(settle_chunks, call, {blocks, kThreads, word_per_candidate}, problem, sorted);
}

// The time grows with the pairs, and that of batches.cu with the number to keep.
bool applies(const Call& call) {
  constexpr double kPairsPerKeptBox = 2500;
  constexpr int64_t kLeastKept = 100;
  const double images = call.inputs[1][0], count = call.inputs[1][1];
  const double pairs_per_multiprocessor = images * count * count / device_limits().multiprocessors;
  return call.attributes.choice<Method>("method") == Method::Hard &&
         count <= kMostChunks * kChunk &&
         pairs_per_multiprocessor <= kPairsPerKeptBox * std::max(call.outputs[0][1], kLeastKept);
}

size_t workspace(const Call& call) {
  return Sorted::bytes(call.inputs[1][0],
                       std::min<int64_t>(call.inputs[1][1], kMostChunks * kChunk));
}

}  // namespace

const Kernel kCudaAllPairs{"all_pairs", run, applies, workspace};

}  // namespace trt_plugins::nms
