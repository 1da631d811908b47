// Pooling with any window and rank, tap by tap. A thread takes one window in a group of planes.
//
// This kernel serves either layout, and takes what the other tuned kernels do not.
#include "ops/pool/plane_group.cuh"

namespace trt_plugins::pool {
namespace {

constexpr int kThreads = 128;

template <class T, class Reduction, int kPlanes>
__global__ void __launch_bounds__(kThreads, sizeof(Reduction[kPlanes]) > 32 ? 6 : 8)
    pool_planes(const __grid_constant__ PlaneGroups plan, const __grid_constant__ PoolMaps<T> maps,
                int items) {
  if (thread_index() >= items) return;
  int number = thread_index();
  const int lane = take(number, plan.lanes), window = number;
  const WindowTaps<kMaxAxes - 1> taps(plan, number);
  PlaneGroup<T, Reduction, kPlanes> group(plan, maps, number, lane);
  group.reduce(taps, 1, 0);
  group.store(window - number * int(maps.y.pixels), taps.counted, taps.cells > 0);
}

void run(const Call& call) {
  const int64_t windows = call.outputs[0].count(2);
  const int planes = planes_per_group(call, windows);
  const PlaneGroups plan(call, planes, INT32_MAX);
  const int64_t items = windows * plan.samples * plan.groups.value * plan.lanes.value;
  with_plane_group(call, planes,
                   [&]<class T, class Reduction, int kPlanes>(T, Reduction, Constant<kPlanes>) {
                     launch(pool_planes<T, Reduction, kPlanes>, call,
                            {ceil_div(items, kThreads), kThreads}, plan, PoolMaps<T>(call), items);
                   });
}

bool applies(const Call& call) {
  return Windows::fit(call) && call.outputs[0].count() <= INT32_MAX;
}

}  // namespace

const Kernel kCudaPlanes{"planes", run, applies};
const Kernel kCudaChannelPlanes{"channel_planes", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::pool
