// Soft suppression, which is every method but "hard", with a block per image. A batch of the best
// candidates stays in registers, one per thread. Scores only fall, so its best is the best of all
// while it beats what the others had when they were last seen. Once it does not, the batch's scores
// go to the workspace, and a new batch is taken from there.
//
// A round keeps several boxes. Each warp offers its best, and the offers are kept in order up to
// the first that a better one would lower, or that some warp's second best beats. With only one box
// per round, 100 boxes take 85 us, or 109 with four candidates per thread.
#include "ops/nms/shortlists.cuh"

namespace trt_plugins::nms {
namespace {

// Of one image. It is filled only if a second batch is needed.
struct SavedScores {
  static constexpr int kWordsPerCandidate = 3;
  float* scores;
  // How many kept boxes each score accounts for.
  int* applied;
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

  __device__ Key key() const { return key_of(score, index); }

  __device__ void apply(const Problem& image, const Candidate& kept) {
    if (kept.group == group && score > kGone)
      score = image.suppressed(score, image.iou(kept.box, box));
    score = image.unless_too_low(score);
  }

  // Applies up to 32 kept boxes in order. Lanes pass over those of other groups independently.
  __device__ void apply_all(const Problem& image, const Candidate* kept, int first, int end) {
    unsigned of_group = 0;
    for (int at = 0; at < end; ++at)
      of_group |= unsigned(at >= first && kept[at].group == group) << at;
    for (; of_group && score > kGone; of_group &= of_group - 1)
      apply(image, kept[__ffs(of_group) - 1]);
    score = image.unless_too_low(score);
  }
};

struct Shared {
  // By the warp that offers them, and with the best first.
  Candidate offers[kWarp], ranked[kWarp];
  // No offer may be kept unless it beats all of these.
  Key keys_to_beat[kWarp];
  Selection selection;
  int listed_count;
};

// Keeps candidates while their best key is at least `least`. Takes and returns the number kept.
__device__ int keep_from_batch(const Problem& image, Candidate& own, Key least, int count,
                               Shared& shared) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  while (count < image.max_count) {
    const Key key = own.key(), best = warp_max(key), second = warp_max(key == best ? kNoKey : key);
    const bool is_offered = best == kNoKey ? lane == 0 : key == best;
    if (is_offered) shared.offers[warp] = own;
    __syncthreads();

    // Each lane holds the warp's offer against one of the others.
    const Candidate other = shared.offers[lane];
    Candidate offer = shared.offers[warp];
    const Key other_key = other.key();
    const int rank = __popc(__ballot_sync(kWholeWarp, other_key > best));
    if (other_key > best) offer.apply(image, other);
    const bool is_lowered = __any_sync(kWholeWarp, offer.key() != best);
    if (is_offered) shared.keys_to_beat[warp] = is_lowered ? best : second;
    if (is_offered && best != kNoKey) shared.ranked[rank] = own;
    __syncthreads();

    const Key key_to_beat = warp_max(shared.keys_to_beat[lane]);
    const unsigned passing =
        __ballot_sync(kWholeWarp, other_key > key_to_beat && other_key >= least);
    const int kept = min(__popc(passing), image.max_count - count);
    if (kept == 0) break;
    if (warp == 0 && lane < kept)
      image.write(count + lane, shared.ranked[lane].score, shared.ranked[lane].index);
    count += kept;
    if (is_offered && best != kNoKey && rank < kept) own.score = kGone;
    own.apply_all(image, shared.ranked, 0, kept);
  }
  return count;
}

// Brings a candidate up to date with the kept boxes from number `applied` on.
__device__ void catch_up(const Problem& image, Candidate& own, int applied, int count,
                         Shared& shared) {
  for (int first = 0; first < count; first += kWarp) {
    const int end = min(count - first, kWarp);
    if (threadIdx.x < end)
      shared.ranked[threadIdx.x] = Candidate::of(image, image.indices[first + threadIdx.x], 0);
    __syncthreads();
    own.apply_all(image, shared.ranked, applied - first, end);
    __syncthreads();
  }
}

__device__ void save_all(const Problem& image, SavedScores& saved, Shared& shared) {
  const int candidates = image.candidates;
#pragma unroll 4
  for (int at = threadIdx.x; at < candidates; at += kBatch) {
    const float score = image.unless_too_low(__ldg(image.scores + at));
    if (!(score > kGone)) continue;
    saved.scores[at] = score;
    saved.applied[at] = 0;
    saved.listed[atomicAdd(&shared.listed_count, 1)] = at;
  }
  __syncthreads();
  saved.listed_count = shared.listed_count;
}

__global__ void __launch_bounds__(kBatch)
    keep_softly(const Problem problem, const Shortlists shortlists, int* workspace) {
  const Problem image = problem.of_image(blockIdx.x);
  int* words = workspace + SavedScores::kWordsPerCandidate * blockIdx.x * image.candidates;
  SavedScores saved{reinterpret_cast<float*>(words), words + image.candidates,
                    words + 2 * image.candidates};
  __shared__ Shared shared;
  if (threadIdx.x == 0) shared.listed_count = 0;

  int count = 0;
  Key least = take_batch(shared.selection, image, shortlists, kAboveAllKeys, kBatch);
  for (bool is_first = true;; is_first = false) {
    const Key key = shared.selection.interleaved_key();
    const int index = index_of(key);
    Candidate own{.index = -1, .score = kGone};
    if (key != kNoKey)
      own = Candidate::of(image, index, (is_first ? image.scores : saved.scores)[index]);
    if (!is_first)
      catch_up(image, own, key == kNoKey ? count : saved.applied[index], count, shared);
    count = keep_from_batch(image, own, least, count, shared);
    if (count == image.max_count || least == kNoKey) break;

    if (is_first) save_all(image, saved, shared);
    if (key != kNoKey) {
      saved.scores[index] = own.score;
      saved.applied[index] = count;
    }
    __syncthreads();
    least = shared.selection.take(saved, kNoKey, kAboveAllKeys, kBatch);
  }
  for (int place = count + threadIdx.x; place < image.max_count; place += kBatch)
    image.write(place, kGone, -1);
}

void run(const Call& call) {
  const Problem problem(call);
  const Shortlists shortlists = make_shortlists(call);
  launch(keep_softly, call, {problem.images, kBatch}, problem, shortlists,
         after_shortlists<int>(call));
}

bool applies(const Call& call) {
  return call.attributes.choice<Method>("method") != Method::Hard &&
         call.inputs[1][1] < kMaxTunedOffset;
}

size_t workspace(const Call& call) {
  return shortlist_bytes(call) + SavedScores::kWordsPerCandidate * call.inputs[1].bytes();
}

}  // namespace

const Kernel kCudaSoft{"soft", run, applies, workspace};

}  // namespace trt_plugins::nms
