// Soft suppression, with a block per image. A batch of the best candidates stays in registers, and
// each step keeps the best of those. Scores only fall, so that is the best of all while it beats
// what the others had when they were last seen. Once it does not, the batch's scores go to the
// workspace, and a new batch is taken from there.
#include "ops/nms/shortlists.cuh"

namespace trt_plugins::nms {
namespace {

// Only so many warps take the steps. With all 32, each step spent most of its time on reductions.
constexpr int kSteppingWarps = 8, kPerThread = kBatch / (kSteppingWarps * kWarp);

// Of one image. It is filled only if a second batch is needed.
struct Remembered {
  static constexpr int kWordsPerCandidate = 3;
  float* scores;
  // How many kept boxes each score accounts for.
  int* met;
  // The candidates that take part, in any order.
  int* listed;
  int listed_count;

  __device__ int count() const { return listed_count; }
  __device__ Key operator[](int at) const {
    return at < listed_count ? key_of(scores[listed[at]], listed[at]) : kNoKey;
  }
};

struct Candidate {
  alignas(16) Box box;
  int64_t group;
  int index;
  float score;

  __device__ static Candidate of(const Problem& image, int index, float score) {
    return {image.box(index), image.group(index), index, score};
  }

  __device__ void meet(const Problem& image, const Candidate& kept) {
    if (kept.group == group && score > kGone)
      score = image.suppressed(score, image.iou(kept.box, box));
    score = kept.index == index ? kGone : image.unless_too_low(score);
  }
};

struct Offers {
  Key keys[kSteppingWarps];
  int places[kSteppingWarps];
};

struct Shared {
  Candidate candidates[kBatch];
  Selection selection;
  // Steps take turns between the two, which saves a barrier.
  Offers offers[2];
  int kept_count, listed_count;
};

__device__ int place_of(int at) { return at * kSteppingWarps * kWarp + threadIdx.x; }

// A warp notes the best of its candidates.
__device__ __forceinline__ void offer(const Candidate (&own)[kPerThread], Offers& offers) {
  Key key = kNoKey;
  int place = 0;
#pragma unroll
  for (int at = 0; at < kPerThread; ++at)
    if (const Key other = key_of(own[at].score, own[at].index); other > key) {
      key = other;
      place = place_of(at);
    }
  const Key best = warp_max(key);
  if (best == kNoKey ? threadIdx.x % kWarp == 0 : key == best) {
    offers.keys[threadIdx.x / kWarp] = key;
    offers.places[threadIdx.x / kWarp] = place;
  }
}

// Keeps `shared.candidates` while their best key is at least `least`, and updates their scores.
__device__ void keep_from_batch(const Problem& image, Key least, Shared& shared) {
  const bool has_candidates = threadIdx.x < kSteppingWarps * kWarp;
  Candidate own[kPerThread];
#pragma unroll
  for (int at = 0; at < kPerThread; ++at) own[at] = shared.candidates[place_of(at) % kBatch];

  int count = shared.kept_count;
  for (bool is_stepping = has_candidates;;) {
    Offers& offers = shared.offers[count % 2];
    if (is_stepping) offer(own, offers);
    if (!__syncthreads_or(is_stepping)) break;
    if (!is_stepping) continue;

    const Key offered = offers.keys[threadIdx.x % kSteppingWarps], best = warp_max(offered);
    is_stepping = best != kNoKey && best >= least;
    if (!is_stepping) continue;
    const int offered_by = __ffs(__ballot_sync(kWholeWarp, offered == best)) - 1;
    const Candidate kept = shared.candidates[offers.places[offered_by]];
#pragma unroll
    for (Candidate& candidate : own) {
      if (candidate.index == kept.index) image.write(count, candidate.score, candidate.index);
      candidate.meet(image, kept);
    }
    is_stepping = ++count < image.max_count;
  }
#pragma unroll
  for (int at = 0; at < kPerThread; ++at)
    if (has_candidates) shared.candidates[place_of(at)].score = own[at].score;
  if (threadIdx.x == 0) shared.kept_count = count;
}

// Brings a candidate up to date with the kept boxes from number `met` on.
__device__ void catch_up(const Problem& image, Candidate& own, int met, Shared& shared) {
  for (int first = 0; first < shared.kept_count; first += kBatch) {
    const int count = min(shared.kept_count - first, kBatch);
    if (threadIdx.x < count)
      shared.candidates[threadIdx.x] = Candidate::of(image, image.indices[first + threadIdx.x], 0);
    __syncthreads();
    for (int at = max(met - first, 0); at < count && own.score > kGone; ++at)
      own.meet(image, shared.candidates[at]);
    __syncthreads();
  }
}

__device__ void remember_all(const Problem& image, Remembered& remembered, Shared& shared) {
  const int candidates = image.candidates;
#pragma unroll 4
  for (int at = threadIdx.x; at < candidates; at += kBatch) {
    const float score = image.unless_too_low(__ldg(image.scores + at));
    if (!(score > kGone)) continue;
    remembered.scores[at] = score;
    remembered.met[at] = 0;
    remembered.listed[atomicAdd(&shared.listed_count, 1)] = at;
  }
  __syncthreads();
  remembered.listed_count = shared.listed_count;
}

__global__ void __launch_bounds__(kBatch)
    keep_softly(const Problem problem, const Shortlists shortlists, int* workspace) {
  const Problem image = problem.of_image(blockIdx.x);
  int* words = workspace + Remembered::kWordsPerCandidate * blockIdx.x * image.candidates;
  Remembered remembered{reinterpret_cast<float*>(words), words + image.candidates,
                        words + 2 * image.candidates};
  Shared& shared = *dynamic_shared<Shared>();
  if (threadIdx.x == 0) shared.kept_count = shared.listed_count = 0;

  Key least = take_batch(shared.selection, image, shortlists, kAboveAllKeys, kBatch);
  for (bool is_first = true;; is_first = false) {
    const Key key = shared.selection.any_key();
    const int index = index_of(key);
    Candidate own{.index = -1, .score = kGone};
    if (key != kNoKey)
      own = Candidate::of(image, index, (is_first ? image.scores : remembered.scores)[index]);
    if (!is_first) catch_up(image, own, key == kNoKey ? 0 : remembered.met[index], shared);
    shared.candidates[threadIdx.x] = own;
    __syncthreads();
    keep_from_batch(image, least, shared);
    __syncthreads();
    if (shared.kept_count == image.max_count || least == kNoKey) break;

    if (is_first) remember_all(image, remembered, shared);
    if (key != kNoKey) {
      remembered.scores[index] = shared.candidates[threadIdx.x].score;
      remembered.met[index] = shared.kept_count;
    }
    __syncthreads();
    least = shared.selection.take(remembered, kNoKey, kAboveAllKeys, kBatch);
  }
  for (int place = shared.kept_count + threadIdx.x; place < image.max_count; place += kBatch)
    image.write(place, kGone, -1);
}

void run(const Call& call) {
  const Problem problem(call);
  const Shortlists shortlists = make_shortlists(call);
  launch(keep_softly, call, {problem.images, kBatch, sizeof(Shared)}, problem, shortlists,
         after_shortlists<int>(call));
}

bool applies(const Call& call) {
  return call.attributes.choice<Method>("method") != Method::Hard &&
         call.inputs[1][1] < kMaxTunedOffset && sizeof(Shared) <= device_limits().shared_bytes;
}

size_t workspace(const Call& call) {
  return shortlist_bytes(call) + Remembered::kWordsPerCandidate * call.inputs[1].bytes();
}

}  // namespace

const Kernel kCudaSoft{"soft", run, applies, workspace};

}  // namespace trt_plugins::nms
