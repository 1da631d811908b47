// A vector's worth of channels is pooled together. Those of a row-major map are first copied side
// by side, and the bins' edges are worked out once for all of them.
#include "ops/common/simd.h"
#include "ops/roi_max_pool/roi_max_pool.h"

namespace trt_plugins::roi_max_pool {
namespace {

// load(pixel) gives a vector of channels.
template <class S, class Load>
typename S::Vector search(const Geometry& shape, Span rows, Span columns, Load load) {
  using Vector = typename S::Vector;
  Vector best = Vector{} - (rows.empty() || columns.empty() ? 0 : FLT_MAX);
  for (int64_t y = rows.begin; y < rows.end; ++y)
    for (int x = columns.begin; x < columns.end; ++x) {
      const Vector value = load(y * shape.width + x);
      best = value > best ? value : best;
    }
  return best;
}

template <class S>
void pool_box(const Geometry& shape, const float* staged, const Span* edges, int channels,
              float* output) {
  const int64_t bins = shape.bins();
  for (const Span& rows : std::span(edges, shape.bins_y))
    for (const Span& columns : std::span(edges + shape.bins_y, shape.bins_x)) {
      const auto best = search<S>(
          shape, rows, columns, [&](int64_t pixel) { return S::load(staged + pixel * S::kLanes); });
      float values[S::kLanes];
      S::store(values, best);
      for (int c = 0; c < channels; ++c) output[c * bins] = values[c];
      ++output;
    }
}

void run(const Call& call) {
  const Geometry shape(call);
  const int64_t edge_count = shape.bins_y + shape.bins_x, plane = shape.plane();
  std::vector<Span> edges(shape.box_count * edge_count);
  std::vector<std::vector<int>> boxes_of(shape.batch);
  for (int box = 0; box < shape.box_count; ++box) {
    // A box of no image keeps its empty bins, and goes with the first.
    const int sample = shape.sample_of(box);
    boxes_of[std::max(sample, 0)].push_back(box);
    for (int at = 0; sample >= 0 && at < edge_count; ++at)
      edges[box * edge_count + at] =
          at < shape.bins_y ? shape.rows(box, at) : shape.columns(box, at - shape.bins_y);
  }

  const int vectors = ceil_div(int64_t{shape.channels}, simd_lanes());
  const int64_t cost = (plane + int64_t{shape.box_count} * shape.bins()) * kTypicalCost;
  simd_ranges(
      call, int64_t{vectors} * shape.batch, cost, [&]<class S>(S, int64_t begin, int64_t end) {
        std::vector<float> staged(plane * S::kLanes);
        for (int64_t task = begin; task < end; ++task) {
          const int64_t sample = task / vectors, first = task % vectors * S::kLanes;
          const int channels = std::min<int64_t>(S::kLanes, shape.channels - first);
          if (boxes_of[sample].empty()) continue;
          const float* x = call.inputs[0].as<float>() + (sample * shape.channels + first) * plane;
          for (int64_t pixel = 0; pixel < plane; ++pixel)
            for (int c = 0; c < channels; ++c) staged[pixel * S::kLanes + c] = x[c * plane + pixel];
          for (int64_t box : boxes_of[sample])
            pool_box<S>(
                shape, staged.data(), &edges[box * edge_count], channels,
                call.outputs[0].as<float>() + (box * shape.channels + first) * shape.bins());
        }
      });
}

// Copying the planes pays only if the bins read a fair share of them.
bool applies(const Call& call) {
  constexpr int kMostPixelsPerBin = 16;
  return call.inputs[0].count() <= kMostPixelsPerBin * call.outputs[0].count();
}

void run_channels_last(const Call& call) {
  const Geometry shape(call);
  const Map<const float> x(call.inputs[0]);
  const Map<float> y(call.outputs[0]);
  simd_ranges(call, int64_t{shape.box_count} * shape.bins(), int64_t{shape.channels} * kTypicalCost,
              [&]<class S>(S, int64_t begin, int64_t end) {
                for (int64_t item = begin; item < end; ++item) {
                  const int64_t box = item / shape.bins();
                  const int bin = item % shape.bins(), sample = shape.sample_of(box);
                  const Span rows = sample < 0 ? Span{} : shape.rows(box, bin / shape.bins_x);
                  const Span columns = shape.columns(box, bin % shape.bins_x);
                  for (int64_t first = 0; first < shape.channels; first += S::kLanes) {
                    const int64_t valid = shape.channels - first;
                    const auto load = [&](int64_t pixel) {
                      return S::load(&x(sample, first, pixel), valid);
                    };
                    S::store(&y(box, first, bin), search<S>(shape, rows, columns, load), valid);
                  }
                }
              });
  clear_padding_on_cpu(call);
}

}  // namespace

const Kernel kCpuStaged{"staged", run, applies};
const Kernel kCpuChannels{"channels", run_channels_last, [](const Call&) { return true; }, nullptr,
                          Layout::ChannelsLast};

}  // namespace trt_plugins::roi_max_pool
