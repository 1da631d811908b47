// Hard suppression, with a block per image. It takes the best candidates a batch at a time, one per
// thread, until it has kept enough. So it never sorts them all, and none is left out.
//
// Within a sorted batch the warps take turns. Each settles its own 32 candidates and lists those
// that it keeps, and the later warps then compare theirs only with the new entries of their own
// groups' lists.
//
// This kernel takes the calls of the method "hard" that all_pairs.cu does not.
#include "ops/nms/shortlists.cuh"

namespace trt_plugins::nms {
namespace {

// Groups that are equal modulo this share a list.
constexpr int kLists = 256;

struct alignas(16) Entry {
  Box box;
  int64_t group;
  float area;
  // Of a kept box: the one before it in its list, or -1.
  int previous;
};

struct alignas(16) Shared {
  Box boxes[kBatch];
  Selection selection;
  int last_of_list[kLists];
  int kept_count;
};

// A bit for each earlier lane that would suppress this one, if it were kept.
__device__ unsigned rivals_in_warp(const Problem& image, const Entry& own, bool is_alive,
                                   Box* boxes) {
  const int lane = threadIdx.x % kWarp;
  boxes[threadIdx.x] = own.box;
  __syncwarp();
  const unsigned of_group = __match_any_sync(kWholeWarp, static_cast<long long>(own.group));
  unsigned rivals = 0;
  for (unsigned left = is_alive ? of_group & earlier_lanes() : 0; left; left &= left - 1) {
    const int other = __ffs(left) - 1;
    const Box box = boxes[threadIdx.x - lane + other];
    if (image.overlaps_too_much(box, image.area(box), own.box, own.area)) rivals |= 1u << other;
  }
  return rivals;
}

// A bit for each lane that is kept. Every round settles at least one more, from the first on.
__device__ unsigned kept_in_warp(bool is_alive, unsigned rivals) {
  unsigned kept = 0, before;
  do {
    before = kept;
    kept = __ballot_sync(kWholeWarp, is_alive && !(rivals & before));
  } while (kept != before);
  return kept;
}

// Each thread has one key of a sorted batch. Takes and returns the number of kept boxes.
__device__ int keep_from_batch(const Problem& image, Key key, int count, Entry* kept,
                               Shared& shared) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int size = shared.selection.size, index = key == kNoKey ? 0 : index_of(key);
  const float score = image.scores[index];
  Entry own{image.box(index), image.group(index)};
  own.area = image.area(own.box);
  int& last = shared.last_of_list[own.group & (kLists - 1)];
  bool is_alive = key != kNoKey;
  const bool can_suppress = image.threshold < 1;
  const unsigned rivals = rivals_in_warp(image, own, is_alive && can_suppress, shared.boxes);

  for (int turn = 0, applied = 0; turn * kWarp < size && count < image.max_count; ++turn) {
    for (int at = last; is_alive && at >= applied;) {
      const Entry other = kept[at];
      is_alive = other.group != own.group ||
                 !image.overlaps_too_much(other.box, other.area, own.box, own.area);
      at = other.previous;
    }
    applied = count;
    __syncthreads();
    if (warp == turn) {
      const unsigned lanes = kept_in_warp(is_alive, rivals);
      const int place = count + __popc(lanes & earlier_lanes());
      if (lanes >> lane & 1 && place < image.max_count) {
        image.write(place, score, index);
        if (can_suppress) {
          own.previous = atomicExch(&last, place);
          kept[place] = own;
        }
      }
      if (lane == 0) shared.kept_count = min(count + __popc(lanes), image.max_count);
      is_alive = false;
    }
    __syncthreads();
    count = shared.kept_count;
  }
  return count;
}

// The kept boxes follow Shared in shared memory, or else each image has `most_kept` in `spilled`.
template <bool kSpills>
__global__ void __launch_bounds__(kBatch)
    keep_by_batches(const Problem problem, const Shortlists shortlists, Entry* spilled,
                    int64_t most_kept) {
  const Problem image = problem.of_image(blockIdx.x);
  Shared* shared = dynamic_shared<Shared>();
  Entry* kept = kSpills ? spilled + blockIdx.x * most_kept : reinterpret_cast<Entry*>(shared + 1);
  if (threadIdx.x < kLists) shared->last_of_list[threadIdx.x] = -1;

  // A small first batch is quicker, and mostly enough.
  constexpr int kLeastBatch = 256, kCandidatesPerKept = 4;
  int count = 0, capacity = clamp(kCandidatesPerKept * image.max_count, kLeastBatch, kBatch);
  for (Key bound = kAboveAllKeys; bound != kNoKey && count < image.max_count;) {
    bound = take_batch(shared->selection, image, shortlists, bound, capacity);
    capacity = kBatch;
    count = keep_from_batch(image, shared->selection.sorted_key(), count, kept, *shared);
  }
  for (int place = count + threadIdx.x; place < image.max_count; place += kBatch)
    image.write(place, kGone, -1);
}

int64_t most_kept(const Call& call) { return std::min(call.inputs[1][1], call.outputs[0][1]); }

void run(const Call& call) {
  const Problem problem(call);
  const size_t with_kept = sizeof(Shared) + most_kept(call) * sizeof(Entry);
  const bool spills = with_kept > device_limits().shared_bytes;
  const Shortlists shortlists = make_shortlists(call);
  launch(spills ? keep_by_batches<true> : keep_by_batches<false>, call,
         {problem.images, kBatch, spills ? sizeof(Shared) : with_kept}, problem, shortlists,
         after_shortlists<Entry>(call), most_kept(call));
}

bool applies(const Call& call) {
  return call.attributes.choice<Method>("method") == Method::Hard &&
         call.inputs[1][1] < kMaxTunedOffset;
}

size_t workspace(const Call& call) {
  return shortlist_bytes(call) + call.inputs[1][0] * most_kept(call) * sizeof(Entry);
}

}  // namespace

const Kernel kCudaBatches{"batches", run, applies, workspace};

}  // namespace trt_plugins::nms
