// VolumeLookup on the CPU, for every call. Every row of every window is a cache miss, so a few
// pixels' windows are requested together before any is read. Each row is blended along x once, and
// serves the outputs above and below it.
#include "ops/common/cpu.h"

#include "ops/volume_lookup/volume_lookup.h"

namespace trt_plugins::volume_lookup {
namespace {

// A cache line of a row-major output.
constexpr int kPixels = 16;

void prefetch(const Window<float>& cells, int rows, int columns) {
  for (int row = 0; row < rows; ++row)
    for (int column : {0, columns - 1})
      if (cells.holds(row, column)) __builtin_prefetch(cells.plane + cells.offset(row, column));
}

void blend_row(const Window<float>& cells, int row, int span, float* blended) {
  if (cells.holds(row, 0) && cells.holds(row, span)) {
    const float* from = cells.plane + cells.offset(row, 0);
    for (int column = 0; column < span; ++column)
      blended[column] = from[column] * (1 - cells.right) + from[column + 1] * cells.right;
  } else {
    for (int column = 0; column < span; ++column) blended[column] = cells.along_row(row, column);
  }
}

// `results` is in the order of the output's channels. `lines` is room for two rows.
void blend(const Geometry& shape, const Window<float>& cells, float* lines, float* results) {
  const int span_x = shape.span_x(), span_y = shape.span_y();
  if (shape.along_x) return blend_row(cells, 0, span_x, results);
  float *above = lines, *below = lines + span_x;
  blend_row(cells, 0, span_x, above);
  for (int row = 0; row < span_y; ++row, std::swap(above, below)) {
    blend_row(cells, row + 1, span_x, below);
    for (int column = 0; column < span_x; ++column)
      results[column * span_y + row] =
          above[column] * (1 - cells.down) + below[column] * cells.down;
  }
}

void run(const Call& call) {
  const Geometry shape(call);
  const Map<float> output(call.outputs[0]);
  const int taps = shape.taps();
  const int64_t tiles = ceil_div(output.pixels, kPixels);
  const auto run_tiles = [&](int64_t begin, int64_t end) {
    std::vector<float> lines(2 * shape.span_x()), results(kPixels * taps);
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t sample = tile / tiles, first = tile % tiles * kPixels;
      const int count = std::min<int64_t>(kPixels, output.pixels - first);
      for (int plane = 0; plane < shape.level_count * shape.channels; ++plane) {
        Window<float> windows[kPixels];
        for (int at = 0; at < count; ++at) {
          windows[at] = shape.window<float>(shape.centre(sample, first + at),
                                            sample * output.pixels + first + at,
                                            plane / shape.channels, plane % shape.channels);
          prefetch(windows[at], shape.span_y() + 1, shape.span_x() + 1);
        }
        float* const corner = &output(sample, plane * taps, first);
        for (int at = 0; at < count; ++at)
          blend(shape, windows[at], lines.data(),
                output.channels_last ? corner + at * output.pixel_step : &results[at * taps]);
        for (int tap = 0; !output.channels_last && tap < taps; ++tap)
          for (int at = 0; at < count; ++at)
            corner[tap * output.channel_step + at] = results[at * taps + tap];
      }
    }
  };
  parallel_ranges(call, call.outputs[0][0] * tiles, 8 * kPixels * output.channels, run_tiles);
  clear_padding_on_cpu(call);
}

bool always(const Call&) { return true; }

}  // namespace

const Kernel kCpuWindows{"windows", run, always};
const Kernel kCpuChannelsLast{"channels_last_windows", run, always, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::volume_lookup
