// Deconvolution along one axis with a long stride, such as an inverse STFT, on the CPU:
//
//   y[position * stride + phase - pad] =
//       Σ x[channel, position - tap] * weight[channel, tap * stride + phase]
//
// Adjacent phases are adjacent in both the weight and the output, so vectors run along them. Such a
// weight is far larger than the input, and is never rearranged as a whole. A task takes one output
// channel, in 64 phases of a range of positions.
//
// This kernel takes row-major calls without dilation whose stride and kernel both exceed 32.
#include "ops/common/simd.h"
#include "ops/deconv/deconv.h"

namespace trt_plugins::deconv {
namespace {

// A task sums this many phases of up to this many positions.
constexpr int kPhases = 64, kMostPositions = 768;
// A panel, which is the weights of one tap for a task's phases and these channels, fits the L1
// cache.
constexpr int kPanelChannels = 128;
// The positions whose sums are in registers together.
constexpr int kPositionsAtOnce = 6;

// Null unless the other axes are one element long.
const Axis* only_axis(const Window& window) {
  const auto is_used = [](const Axis& axis) {
    return axis.input > 1 || axis.output > 1 || axis.kernel > 1 || axis.pad != 0;
  };
  return std::ranges::count_if(window.axes, is_used) == 1
             ? std::ranges::find_if(window.axes, is_used)
             : nullptr;
}

// The samples' positions follow each other, and each sample starts with those that only later taps
// read.
struct Positions {
  int64_t taps, first, per_sample, count;

  Positions(const Axis& axis, int batch)
      : taps(ceil_div(int64_t{axis.kernel}, axis.stride)),
        first(floor_div(axis.pad, axis.stride) - (taps - 1)),
        per_sample(floor_div(int64_t{axis.output} - 1 + axis.pad, axis.stride) - first + 1),
        count(batch * per_sample) {}
};

// x as [position][channel], with zeros outside it and after the last position.
std::vector<float> transpose_input(const Call& call, const Axis& axis, const Positions& positions) {
  const Map<const float> x(call.inputs[0]);
  std::vector<float> transposed((positions.count + kPositionsAtOnce) * x.channels);
  parallel_ranges(call, positions.count, x.channels, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const int64_t sample = at / positions.per_sample;
      const int64_t input = positions.first + at % positions.per_sample;
      if (!within(input, axis.input)) continue;
      for (int64_t channel = 0; channel < x.channels; ++channel)
        transposed[at * x.channels + channel] = x(sample, channel, input);
    }
  });
  return transposed;
}

using Phases = std::array<float, kPhases>;

// sums[position] += Σ transposed[position][channel] * panel[channel], for a few positions.
template <class S>
void add_products(const float* transposed, int64_t pitch, const Phases* panel, int channels,
                  Phases* sums) {
  // As many as there are registers for.
  constexpr int kVectors = S::kLanes == 16 ? 4 : 2;
  for (int phase = 0; phase < kPhases; phase += kVectors * S::kLanes) {
    typename S::Vector partial[kPositionsAtOnce][kVectors] = {};
    for (int channel = 0; channel < channels; ++channel)
#pragma GCC unroll 8
      for (int position = 0; position < kPositionsAtOnce; ++position)
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          partial[position][v] += transposed[position * pitch + channel] *
                                  S::load(&panel[channel][phase + v * S::kLanes]);
#pragma GCC unroll 8
    for (int position = 0; position < kPositionsAtOnce; ++position)
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        float* to = &sums[position][phase + v * S::kLanes];
        S::store(to, S::load(to) + partial[position][v]);
      }
  }
}

struct Task {
  const Convolution& shape;
  const Axis& axis;
  const Positions& positions;
  const ConvolutionBuffers<float>& buffers;
  int64_t out_channel, first_phase, first_position, count;

  template <class S>
  void sum(const float* transposed, Phases* sums) const {
    alignas(64) Phases panel[kPanelChannels];
    const int64_t group = out_channel / shape.out_channels, pitch = buffers.x_strides.channels;
    for (int first = 0; first < shape.in_channels; first += kPanelChannels)
      for (int64_t tap = 0, start = first_phase; start < axis.kernel; ++tap, start += axis.stride) {
        const int channels = std::min(kPanelChannels, shape.in_channels - first);
        const int64_t real = std::min<int64_t>(kPhases, axis.kernel - start);
        for (int in = 0; in < channels; ++in) {
          const float* from =
              buffers.weight + start +
              shape.kernel_offset(group, out_channel % shape.out_channels, first + in);
          for (int phase = 0; phase < kPhases; phase += S::kLanes)
            S::store(&panel[in][phase], S::load(from + phase, real - phase));
        }
        const float* inputs =
            transposed + (first_position - tap) * pitch + group * shape.in_channels + first;
        for (int64_t at = 0; at < count; at += kPositionsAtOnce)
          add_products<S>(inputs + at * pitch, pitch, panel, channels, sums + at);
      }
  }

  void write(const Phases* sums) const {
    const float bias = buffers.bias_of(out_channel);
    for (int64_t at = 0; at < count; ++at) {
      const int64_t sample = (first_position + at) / positions.per_sample;
      const int64_t position = positions.first + (first_position + at) % positions.per_sample;
      const int64_t start = position * axis.stride + first_phase - axis.pad;
      const int64_t end =
          std::min<int64_t>({kPhases, axis.stride - first_phase, axis.output - start});
      for (int64_t phase = std::max<int64_t>(-start, 0); phase < end; ++phase) {
        const int64_t offset = buffers.y_strides.offset(sample, out_channel, start + phase);
        buffers.y[offset] = shape.epilogue.activate(sums[at][phase] + bias);
        // A zero weight past the kernel's end turns an infinite feature into NaN.
        if (axis.kernel % axis.stride && std::isnan(sums[at][phase]))
          convolve_one<true>(shape, buffers, offset);
      }
    }
  }
};

bool applies(const Call& call) {
  const Axis* axis = only_axis(call.geometry<Convolution>().window);
  return axis && axis->dilation == 1 && std::min(axis->stride, axis->kernel) > kPhases / 2;
}

void run(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const Axis& axis = *only_axis(shape.window);
  const ConvolutionBuffers<float> buffers(call);
  const Positions positions(axis, shape.batch);
  const std::vector<float> transposed = transpose_input(call, axis, positions);
  const int64_t halo = positions.taps - 1, panels = ceil_div(axis.stride, kPhases);
  const int64_t spans = ceil_div(positions.count - halo, kMostPositions),
                span = ceil_div(positions.count - halo, spans);
  simd_ranges(call, spans * call.outputs[0][1] * panels,
              span * kPhases * positions.taps * shape.in_channels,
              [&]<class S>(S, int64_t begin, int64_t end) {
                for (int64_t number = begin; number < end; ++number) {
                  int64_t rest = number;
                  const int first_phase = take(rest, panels) * kPhases;
                  const int out_channel = take(rest, call.outputs[0][1]);
                  const int64_t first = halo + rest * span;
                  const Task task{
                      shape,       axis,        positions, buffers,
                      out_channel, first_phase, first,     std::min(span, positions.count - first)};
                  std::vector<Phases> sums(round_up(span, kPositionsAtOnce));
                  task.sum<S>(transposed.data(), sums.data());
                  task.write(sums.data());
                }
              });
}

}  // namespace

const Kernel kCpuLongStride{"long_stride", run, applies};

}  // namespace trt_plugins::deconv
