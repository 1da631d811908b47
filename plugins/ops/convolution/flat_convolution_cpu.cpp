// The CPU kernel of flat_convolution.h. A task takes a range of positions in one group. It packs
// the runs of the padded input that they read, and multiplies those by 4 rows of weights at a time,
// a few vectors of positions wide.
//
// This kernel takes a row-major call unless padding and zero taps would multiply the work by over
// kMostWaste.
#include <memory>

#include "ops/common/simd.h"
#include "ops/convolution/flat_convolution.h"

namespace trt_plugins {
namespace {

constexpr int kRows = 4, kVectors = 3;
// Positions per task: a multiple of every vector tile, within what the L2 cache holds.
constexpr int kTile = kVectors * kMostLanes, kMostPositions = 32 * kTile, kPackedBytes = 256 << 10;
// Beyond this, zero taps and padding cost more than vectors gain.
constexpr int kMostWaste = 32;

// [group][row tile][tap][depth][row]
std::unique_ptr<float[]> pack_weights(const Call& call, const FlatConvolution& shape,
                                      const float* weight) {
  const int row_tiles = ceil_div(shape.rows, kRows);
  const int64_t tile_size = int64_t{shape.taps} * shape.depth * kRows;
  std::unique_ptr<float[]> packed(new float[tile_size * row_tiles * shape.groups]);
  parallel_ranges(
      call, int64_t{row_tiles} * shape.groups, tile_size, [&](int64_t begin, int64_t end) {
        for (int64_t tile = begin; tile < end; ++tile)
          for (int row = 0; row < kRows; ++row) {
            int out = tile % row_tiles * kRows + row;
            const int out_phase = take(out, shape.out_phases);
            float* to = &packed[tile * tile_size + row];
            for (int tap = 0; tap < shape.taps; ++tap)
              for (int phase = 0; phase < shape.in_phases; ++phase) {
                const int source =
                    out < shape.out_channels ? shape.weight_tap(tap, phase, out_phase) : -1;
                for (int in = 0; in < shape.in_channels; ++in, to += kRows)
                  *to = source < 0
                            ? 0
                            : weight[shape.kernel_offset(tile / row_tiles, out, in) + source];
              }
          }
      });
  return packed;
}

// Taps that lie close together share a run of the padded input. A packed line holds every run of
// one depth.
struct Runs {
  struct Run {
    int64_t offset;
    int start, length;
  };
  std::vector<Run> runs;
  std::vector<int> tap_starts;
  int line = 0;

  Runs(const FlatConvolution& shape, int positions) {
    for (int tap = 0; tap < shape.taps; ++tap) {
      const int64_t offset = shape.tap_offset(tap);
      if (runs.empty() || !within(offset - runs.back().offset, runs.back().length + 1))
        runs.push_back({offset, line, 0});
      Run& run = runs.back();
      tap_starts.push_back(run.start + offset - run.offset);
      run.length = std::max<int>(run.length, offset - run.offset + positions);
      line = run.start + run.length;
    }
    // An odd number of cache lines spreads the depth over the cache's sets.
    line = (ceil_div(line, kMostLanes) | 1) * kMostLanes;
  }
};

void pack_run(const FlatConvolution& shape, const float* x, int64_t position, int length, int line,
              float* to) {
  const FlatAxis& axis = shape.flat[kMaxAxes - 1];
  for (int done = 0, count; done < length; done += count) {
    // One row of the padded input at a time: zeros, then inputs, then zeros.
    const int column = (position + done) % axis.padded_size;
    count = std::min(length - done, axis.padded_size - column);
    for (int phase = 0; phase < shape.in_phases; ++phase) {
      const int input =
          column * axis.in_step + phase % axis.in_phases * axis.phase_step - axis.pad_before;
      const int first = std::min(count, input < 0 ? ceil_div(-input, axis.in_step) : 0);
      const int64_t source =
          first < count ? shape.input_offset(position + done + first, phase) : -1;
      const int end = source < 0
                          ? first
                          : std::min(count, ceil_div(shape.window.x().input - input, axis.in_step));
      for (int64_t in = 0; in < shape.in_channels; ++in) {
        float* row = to + (phase * shape.in_channels + in) * line + done;
        const float* from = source < 0 ? x : x + in * shape.window.inputs + source;
        std::fill(row, row + first, 0.0f);
        if (axis.in_step == 1)
          std::copy_n(from, end - first, row + first);
        else
          for (int at = first; at < end; ++at) row[at] = from[(at - first) * axis.in_step];
        std::fill(row + end, row + count, 0.0f);
      }
    }
  }
}

template <class S>
void multiply(const float* weights, const float* packed_input, const Runs& runs, int depth,
              float* results, int pitch) {
  typename S::Vector sums[kRows][kVectors] = {};
  for (int start : runs.tap_starts) {
    const float* values = packed_input + start;
    for (int at = 0; at < depth; ++at, values += runs.line, weights += kRows) {
      typename S::Vector loaded[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) loaded[v] = S::load(values + v * S::kLanes);
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row)
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[row][v] += weights[row] * loaded[v];
    }
  }
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      S::store(results + row * pitch + v * S::kLanes, sums[row][v]);
}

// Consecutive positions whose outputs are evenly spaced, and exist for the same rows.
struct Stretch {
  OffsetPart part;
  int first, count;
};

std::vector<Stretch> find_stretches(const FlatConvolution& shape, int64_t first, int positions) {
  const FlatAxis& axis = shape.flat[kMaxAxes - 1];
  std::vector<Stretch> stretches;
  for (int done = 0, count; done < positions; done += count) {
    const int column = (first + done) % axis.padded_size;
    count = std::min(positions - done,
                     column > 0 && column < axis.positions - 1 ? axis.positions - 1 - column : 1);
    stretches.push_back({shape.position_part(first + done), done, count});
  }
  return stretches;
}

void write_rows(const FlatConvolution& shape, const ConvolutionBuffers<float>& buffers,
                int64_t group, int first_row, std::span<const Stretch> stretches, float* results,
                int pitch) {
  const int step = shape.flat[kMaxAxes - 1].out_phases,
            rows = std::min(kRows, shape.rows - first_row);
  const Epilogue epilogue = shape.epilogue;
  for (int row = 0; row < rows; ++row) {
    const float bias =
        buffers.bias_of(group * shape.out_channels + (first_row + row) / shape.out_phases);
    float* values = results + row * pitch;
    for (int at = 0; at < pitch; ++at) values[at] = epilogue.activate(values[at] + bias);
  }
  // At stride 2, two rows are the even and odd outputs of one line, and are written together.
  for (int row = 0; row < rows; row += step == 2 ? 2 : 1) {
    const OffsetPart row_parts[] = {shape.row_part(group, first_row + row),
                                    shape.row_part(group, first_row + row + 1)};
    for (const auto& [part, first, count] : stretches) {
      const float* values = results + row * pitch + first;
      if (step == 2 && !shape.has_zero_taps && part.has_output_with(row_parts[0]) &&
          part.has_output_with(row_parts[1])) {
        float* __restrict to = buffers.y + (part.offset + row_parts[0].offset);
        for (int64_t at = 0; at < count; ++at) {
          to[2 * at] = values[at];
          to[2 * at + 1] = values[pitch + at];
        }
        continue;
      }
      for (int half = 0; half < (step == 2 ? 2 : 1); ++half, values += pitch) {
        if (!part.has_output_with(row_parts[half])) continue;
        const int64_t start = part.offset + row_parts[half].offset;
        for (int64_t at = 0; at < count; ++at) buffers.y[start + at * step] = values[at];
        for (int64_t at = 0; shape.has_zero_taps && at < count; ++at)
          if (std::isnan(values[at])) shape.recompute(buffers, start + at * step);
      }
    }
  }
}

bool applies(const Call& call) {
  constexpr int kMostPackedPerPosition = 1 << 20;
  const auto shape = FlatConvolution::of(call);
  if (!shape) return false;
  const Window& window = shape->window;
  const double useful =
      double(shape->batch) * window.taps * (shape->transposed ? window.inputs : window.outputs);
  return double(shape->length) * shape->taps * shape->in_phases * shape->out_phases <=
             kMostWaste * useful &&
         int64_t{shape->taps} * shape->depth <= kMostPackedPerPosition;
}

void run(const Call& call) {
  const FlatConvolution shape = *FlatConvolution::of(call);
  const ConvolutionBuffers<float> buffers(call);
  const std::unique_ptr<float[]> weights = pack_weights(call, shape, buffers.weight);
  const int64_t bytes_per_tile = int64_t{Runs(shape, kTile).line} * shape.depth * sizeof(float);
  const int positions =
      std::min<int64_t>(clamp(kPackedBytes / bytes_per_tile * kTile, kTile, kMostPositions),
                        round_up(shape.length, kTile));
  const Runs runs(shape, positions);
  const int64_t tiles = ceil_div(shape.length, positions),
                tile_size = int64_t{shape.taps} * shape.depth * kRows;
  const int row_tiles = ceil_div(shape.rows, kRows);

  simd_ranges(
      call, tiles * shape.groups, tile_size * row_tiles * positions,
      [&]<class S>(S, int64_t begin, int64_t end) {
        const std::unique_ptr<float[]> packed_input(new float[int64_t{runs.line} * shape.depth]);
        std::vector<float> results(kRows * positions);
        for (int64_t task = begin; task < end; ++task) {
          const int64_t group = task / tiles, first = task % tiles * positions;
          const int count = std::min<int64_t>(positions, shape.length - first);
          for (const auto& [offset, start, length] : runs.runs)
            pack_run(shape, buffers.x + group * shape.in_channels * shape.window.inputs,
                     first + offset, length, runs.line, &packed_input[start]);
          const std::vector<Stretch> stretches = find_stretches(shape, first, count);
          for (int tile = 0; tile < row_tiles; ++tile) {
            for (int at = 0; at < count; at += kVectors * S::kLanes)
              multiply<S>(&weights[(group * row_tiles + tile) * tile_size], &packed_input[at], runs,
                          shape.depth, &results[at], positions);
            write_rows(shape, buffers, group, tile * kRows, stretches, results.data(), positions);
          }
        }
      });
}

}  // namespace

const Kernel kFlatCpu{"flat", run, applies};

}  // namespace trt_plugins
