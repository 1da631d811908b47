#include "ops/convolution/gathered_plan.cuh"

namespace trt_plugins::gathered {
namespace {

// With at least this many outputs, one phase fills a tile.
constexpr int kEnoughOutputs = 128;

// Merging gives wider tiles, at the cost of one more position along each padded axis.
bool should_merge_phases(const Convolution& shape) {
  const auto& axes = shape.window.axes;
  const auto has_alike_phases = [](const Axis& axis) {
    return axis.stride == 1 || (axis.dilation == 1 && axis.kernel % axis.stride == 0);
  };
  const auto is_free = [](const Axis& axis) {
    return axis.stride == 1 || axis.kernel == axis.stride;
  };
  return shape.transposed && std::ranges::all_of(axes, has_alike_phases) &&
         (shape.out_channels < kEnoughOutputs || std::ranges::all_of(axes, is_free));
}

// Fills in everything but the bits and the strides, and lists each phase's taps.
PlanAxis plan_axis(const Axis& source, bool transposed, bool merges_phases, Taps* taps) {
  PlanAxis axis{.input = source.input, .output = source.output, .kernel = source.kernel};
  axis.phases = transposed ? source.stride : 1;
  axis.in_step = transposed ? 1 : source.stride;
  if (merges_phases) axis.crop = source.pad - floor_div(source.pad, source.stride) * source.stride;
  axis.positions = ceil_div(source.output + axis.crop, axis.phases.value);
  axis.shift_step = axis.phases.value == 1 ? source.dilation : 1;
  int lowest = INT32_MAX, highest = INT32_MIN;
  for (int phase = 0; phase < axis.phases.value; ++phase) {
    const Taps found = taps[phase] = transposed
                                         ? phase_taps(source, phase - axis.crop)
                                         : Taps{source.kernel, 0, 1, -source.pad, source.dilation};
    if (found.count == 0) continue;
    const int last_input = found.first_input + (found.count - 1) * found.input_step;
    lowest = std::min({lowest, found.first_input, last_input});
    highest = std::max({highest, found.first_input, last_input});
  }
  axis.lowest_shift = lowest;
  axis.shifts = (highest - lowest) / axis.shift_step + 1;
  return axis;
}

void count_steps(Plan& plan, const PhaseTaps& taps) {
  for (int product = 0; product < plan.products; ++product) {
    int chunks = plan.chunks, phase = product;
    for (const PlanAxis& axis : std::span(plan.axes, plan.rank))
      chunks *= taps.of_bit[axis.first_phase_bit + take(phase, axis.phases.value)].count;
    plan.first_step[product + 1] =
        plan.first_step[product] + std::max(ceil_div(chunks, kStepChunks), 1);
  }
}

}  // namespace

Sizes::Sizes(const Convolution& shape, int element_size)
    : merges_phases(should_merge_phases(shape)),
      chunks(ceil_div(int64_t{shape.in_channels}, 16 / element_size)),
      padded_outputs(round_up(int64_t{shape.out_channels}, 16 / element_size)),
      phases(1) {
  for (const Axis& axis : shape.window.axes) phases *= shape.transposed ? axis.stride : 1;
  products = merges_phases ? 1 : phases;
  columns = std::ceil(phases / products * padded_outputs / kColumnMultiple) * kColumnMultiple;
  const double depth = shape.window.taps / (phases / products) * chunks + products * kStepChunks;
  weights = shape.groups * depth * columns * sizeof(uint4);
  depth_table = depth * sizeof(Channels);
  column_table = shape.groups * products * columns * element_size;
  biases = shape.groups * products * columns * sizeof(float);
}

std::optional<PlanAndTaps> PlanAndTaps::of(const Call& call, const ChunkedInput& x) {
  const Tensor& y = call.outputs[0];
  const auto& shape = call.geometry<Convolution>();
  const Sizes sizes(shape, size_of(call.type()));
  if (!shape.axes_fit_32_bits() || sizes.products > kMostProducts ||
      sizes.packed_bytes() >= kMaxTunedOffset || y.stored_count() > UINT32_MAX ||
      1.0 * shape.batch * shape.window.inputs * x.pitch > UINT32_MAX)
    return std::nullopt;

  PlanAndTaps result{};
  Plan& plan = result.plan;
  plan.rank = shape.window.rank;
  plan.groups = shape.groups;
  plan.in_channels = shape.in_channels;
  plan.out_channels = shape.out_channels;
  plan.group_stride = x.group_stride;
  plan.chunks = sizes.chunks;
  plan.padded_outputs = sizes.padded_outputs;
  plan.phases = sizes.phases;
  plan.products = sizes.products;
  plan.columns = sizes.columns;
  plan.input_sample_stride = x.pitch;
  const Strides y_strides(y);
  plan.output_sample_stride = y_strides.sample_step;
  plan.output_channel_stride = y_strides.channel_step;
  unsigned output_stride = y_strides.pixel_step;
  int64_t positions = shape.batch;
  for (int at = 0, shift_bits = 0, phase_bits = 0; at < plan.rank; ++at) {
    const Axis& source = shape.window.axes[kMaxAxes - 1 - at];
    if (phase_bits + (shape.transposed ? source.stride : 1) > kMaskBits) return std::nullopt;
    PlanAxis& axis = plan.axes[at] =
        plan_axis(source, shape.transposed, sizes.merges_phases, result.taps.of_bit + phase_bits);
    axis.first_shift_bit = shift_bits;
    axis.first_phase_bit = phase_bits;
    axis.input_stride = plan.input_sample_stride;
    axis.output_stride = output_stride;
    shift_bits += axis.shifts;
    phase_bits += axis.phases.value;
    plan.input_sample_stride *= axis.input;
    output_stride *= axis.output;
    positions *= axis.positions.value;
    if (shift_bits > kMaskBits || positions >= kMaxTunedOffset) return std::nullopt;
  }
  plan.positions = positions;
  count_steps(plan, result.taps);
  return result;
}

}  // namespace trt_plugins::gathered
