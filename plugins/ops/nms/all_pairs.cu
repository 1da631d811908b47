// Hard suppression of a few thousand candidates, on the whole GPU.
//
// The first kernel sorts them, by counting the better ones. In the second, a block takes a chunk of
// 32 in that order, and notes which of them each better candidate would suppress. So the matrix of
// pairs exists only in shared memory. A candidate is dropped once a rival is known to be kept, and
// kept once all its rivals are known to be dropped. Blocks publish each verdict as they reach it,
// so the time follows the longest chain of rivals, not the number of boxes.
//
// With a block per image (batches.cu), 4819 proposals take 135 us on an H200.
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
struct alignas(8) Verdicts {
  unsigned kept, dropped;

  __device__ unsigned open() const { return ~(kept | dropped); }
};

// Other blocks read and write these while the kernel runs, both words at once.
__device__ Verdicts read_published(const Verdicts* from) {
  const uint64_t bits = *reinterpret_cast<const volatile uint64_t*>(from);
  return {unsigned(bits), unsigned(bits >> 32)};
}

__device__ void publish(Verdicts* to, Verdicts verdicts) {
  *reinterpret_cast<volatile uint64_t*>(to) = uint64_t{verdicts.dropped} << 32 | verdicts.kept;
}

// The workspace: every image's candidates, best first.
struct Sorted {
  float4* boxes;
  int64_t* groups;
  Verdicts* verdicts;
  // -1 for a candidate that takes no part.
  int* indices;
  int* blocks_started;
  int count, chunks;

  static size_t bytes(int64_t images, int64_t count) {
    constexpr size_t kPerCandidate = sizeof(float4) + sizeof(int64_t) + sizeof(int);
    const size_t per_image = count * kPerCandidate + ceil_div(count, kChunk) * sizeof(Verdicts);
    return images * (per_image + sizeof(int));
  }

  Sorted(const Problem& problem, void* workspace)
      : count(problem.candidates), chunks(ceil_div(count, kChunk)) {
    boxes = static_cast<float4*>(workspace);
    groups = reinterpret_cast<int64_t*>(boxes + problem.images * count);
    verdicts = reinterpret_cast<Verdicts*>(groups + problem.images * count);
    indices = reinterpret_cast<int*>(verdicts + problem.images * chunks);
    blocks_started = indices + problem.images * count;
  }

  __device__ Sorted of_image(int image) const {
    Sorted one = *this;
    one.boxes += image * count;
    one.groups += image * count;
    one.indices += image * count;
    one.verdicts += image * chunks;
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
  if (threadIdx.x == 0) sorted.verdicts[chunk] = {};
  if (threadIdx.x == 0 && chunk == 0) *sorted.blocks_started = 0;
}

// A block's own candidates.
struct OwnChunk {
  alignas(16) Box boxes[kChunk];
  int64_t groups[kChunk];
  float areas[kChunk];
  unsigned of_bucket[kBuckets];
  // Those with no verdict yet.
  unsigned open;

  // A bit for each open one that this box would suppress.
  __device__ unsigned victims_of(const Problem& image, const Box& box, int64_t group) const {
    const float area = image.area(box);
    unsigned victims = 0;
    for (unsigned left = of_bucket[group & (kBuckets - 1)] & open; left;) {
      const int at = kChunk - 1 - __clz(left);
      left ^= 1u << at;
      if (image.overlaps_too_much(box, area, boxes[at], areas[at]) && groups[at] == group)
        victims |= 1u << at;
    }
    return victims;
  }
};

// What the verdicts on all earlier chunks mean for this one.
struct News {
  // Candidates with a rival that is kept, and with one that is still open.
  unsigned suppressed, waiting;
  int kept_before;
};

// All the verdicts that follow. Each lane of one warp gives its candidate's victims in the chunk.
__device__ Verdicts settled(Verdicts verdicts, unsigned waiting, unsigned victims) {
  const auto victims_of = [&](unsigned lanes) {
    return warp_or(lanes >> threadIdx.x & 1 ? victims : 0);
  };
  while (const unsigned unopposed = verdicts.open() & ~waiting & ~victims_of(verdicts.open())) {
    verdicts.kept |= unopposed;
    verdicts.dropped |= victims_of(unopposed);
  }
  return verdicts;
}

__global__ void __launch_bounds__(kThreads, 2)
    settle_chunks(const Problem problem, const Sorted all_sorted) {
  __shared__ OwnChunk own;
  __shared__ Verdicts earlier[kMostChunks];
  __shared__ News news;
  __shared__ int chunk_taken;
  // Of every candidate up to this chunk's last.
  unsigned* victims = dynamic_shared<unsigned>();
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
  Verdicts verdicts{};
  if (warp == 0) {
    const int rank = min(first + lane, sorted.count - 1);
    own.boxes[lane] = sorted.box(rank);
    own.areas[lane] = image.area(own.boxes[lane]);
    own.groups[lane] = sorted.groups[rank];
    if (first + lane < sorted.count) index = sorted.indices[rank];
    if (index >= 0 && image.threshold < 1)
      atomicOr(&own.of_bucket[own.groups[lane] & (kBuckets - 1)], 1u << lane);
    verdicts.dropped = __ballot_sync(kWholeWarp, index < 0);
    if (lane == 0) own.open = verdicts.open();
  }
  const float score = index < 0 ? kGone : image.scores[index];
  __syncthreads();

  // Rivals are met a few at a time, best first. The verdicts that come meanwhile spare later work.
  int kept_before, met = 0;
  for (bool is_waiting = true; is_waiting;) {
    const int end = min(met + kRivalsAtOnce, first + kChunk);
    for (int rank = met + threadIdx.x; rank < end; rank += kThreads)
      victims[rank] =
          rank < sorted.count ? own.victims_of(image, sorted.box(rank), sorted.groups[rank]) : 0;
    met = end;
    const bool has_met_all = met > first;

    Verdicts read{0, ~0u};
    if (threadIdx.x < chunk)
      earlier[threadIdx.x] = read = read_published(sorted.verdicts + threadIdx.x);
    if (threadIdx.x == 0) news = {};
    is_waiting = __syncthreads_or(read.open()) || !has_met_all;

    unsigned suppressed = 0, waiting = 0;
    for (int other = warp; other < min(chunk, met / kChunk); other += kThreads / kWarp) {
      const unsigned of_rival = victims[other * kChunk + lane];
      if (earlier[other].kept >> lane & 1) suppressed |= of_rival;
      if (earlier[other].open() >> lane & 1) waiting |= of_rival;
    }
    suppressed = warp_or(suppressed);
    waiting = warp_or(waiting);
    const int kept = warp_sum(__popc(read.kept));
    if (lane == 0 && suppressed) atomicOr(&news.suppressed, suppressed);
    if (lane == 0 && waiting) atomicOr(&news.waiting, waiting);
    if (lane == 0 && kept) atomicAdd(&news.kept_before, kept);
    __syncthreads();

    kept_before = news.kept_before;
    // Every later block will come to see the same.
    if (kept_before >= image.max_count) return;
    if (warp == 0) {
      const unsigned later_lanes = ~earlier_lanes() << 1;
      verdicts.dropped |= news.suppressed;
      if (has_met_all)
        verdicts = settled(verdicts, news.waiting, victims[first + lane] & later_lanes);
      if (lane == 0) {
        publish(sorted.verdicts + chunk, verdicts);
        own.open = verdicts.open();
      }
    }
    __syncthreads();
  }

  if (warp > 0) return;
  const int place = kept_before + __popc(verdicts.kept & earlier_lanes());
  if (verdicts.kept >> lane & 1 && place < image.max_count) image.write(place, score, index);
  if (chunk == sorted.chunks - 1)
    for (int at = kept_before + __popc(verdicts.kept) + lane; at < image.max_count; at += kWarp)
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
