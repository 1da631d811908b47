// What a gathered convolution prepares in its workspace:
//
//   weights [group][step of any product][column][chunk]
//   depths  [step of any product][chunk]   where in x that chunk lies
//   columns [group][product][vector]       where in y that vector of columns goes
//   biases  [group][product][column]
#pragma once

#include "ops/common/tiles.cuh"
#include "ops/convolution/gather_chunks.cuh"
#include "ops/convolution/gathered_plan.cuh"

namespace trt_plugins::gathered {

struct Packed {
  Line* weights;
  Channels *depths, *columns;
  float* biases;

  Packed(const Plan& plan, int per_vector, void* memory) {
    const int chunks = plan.all_steps() * kStepChunks;
    weights = static_cast<Line*>(memory);
    depths = reinterpret_cast<Channels*>(weights + plan.groups * plan.all_steps() * plan.columns);
    columns = depths + chunks;
    biases =
        reinterpret_cast<float*>(columns + plan.groups * plan.products * plan.columns / per_vector);
  }
};

// A lane has two columns of each tile of sums. The weights' columns are shuffled so that those of a
// few tiles in a row are one vector of adjacent channels.
template <class T>
constexpr int kTilesPerVector = kPerVector<T> / 2;

template <class T>
__device__ int shuffled_column(int column) {
  const int element = take(column, kPerVector<T>), lane = take(column, kLanesPerLine);
  const int tile = column * kTilesPerVector<T> + element / 2;
  return tile * kTileLines + 2 * lane + element % 2;
}

constexpr int kPackThreads = 128;

template <class T>
struct Packing {
  Plan plan;
  PhaseTaps taps;
  Packed packed;
  const T *weight, *bias;
  // In the weight.
  int group_step, in_step, out_step;
  // A product's taps are followed by empty slots, up to the end of its last step.
  Divisor slots = 1, phases, outputs, parts;
  int weight_blocks, vectors;

  Packing(const Call& call, const PlanAndTaps& planned)
      : plan(planned.plan),
        taps(planned.taps),
        packed(plan, kPerVector<T>, call.launch.workspace),
        weight(call.inputs[1].as<T>()),
        bias(ConvolutionBuffers<T>(call).bias),
        group_step(call.geometry<Convolution>().kernel_offset(1, 0, 0)),
        in_step(call.geometry<Convolution>().kernel_offset(0, 0, 1)),
        out_step(call.geometry<Convolution>().kernel_offset(0, 1, 0)),
        phases(plan.phases),
        outputs(plan.padded_outputs),
        parts(ceil_div(plan.chunks, kStepChunks)),
        vectors(plan.groups * plan.products * plan.columns / kPerVector<T>) {
    int most_steps = 0;
    for (int product = 0; product < plan.products; ++product)
      most_steps = std::max(most_steps, plan.first_step[product + 1] - plan.first_step[product]);
    slots = ceil_div(most_steps * kStepChunks, plan.chunks);
    weight_blocks =
        ceil_div(int64_t{plan.groups} * parts.value * outputs.value * phases.value * slots.value,
                 kPackThreads);
  }

  struct Tap {
    Masked shift{0, 0};
    int in_kernel = 0;
    bool exists = true;
  };

  __device__ Tap tap_of(int phase, int slot) const {
    Tap tap;
#pragma unroll 1
    for (int at = 0, kernel_stride = 1; at < plan.rank; kernel_stride *= plan.axes[at++].kernel) {
      const PlanAxis& axis = plan.axes[at];
      const Taps& along = taps.of_bit[axis.first_phase_bit + take(phase, axis.phases)];
      if (along.count == 0) return {.exists = false};
      const int number = take(slot, along.count);
      const int shift = along.first_input + number * along.input_step;
      tap.in_kernel += (along.first + number * along.step) * kernel_stride;
      tap.shift.offset += shift * axis.input_stride;
      tap.shift.bits |=
          1u << (axis.first_shift_bit + (shift - axis.lowest_shift) / axis.shift_step);
    }
    tap.exists = slot == 0;
    return tap;
  }

  // Where a thread's chunks go.
  struct Destination {
    // The column's line in the group's first step.
    int line;
    // Among the chunks of all products.
    int first, count;
  };

  // Up to a line's worth of chunks of one tap and output channel, into the thread's own line.
  // Adjacent threads read adjacent taps.
  __device__ __forceinline__ Destination read_weights(int index, Line* staged) const {
    constexpr int kDepth = kPerVector<T>;
    int group = index;
    const int slot = take(group, slots), phase = take(group, phases), out = take(group, outputs);
    const int first_chunk = take(group, parts) * kStepChunks;
    if (group >= plan.groups) return {};
    const Tap tap = tap_of(phase, slot);
    const int channels = tap.exists ? plan.in_channels - first_chunk * kDepth : 0;
    const int readable = out < plan.out_channels ? channels : 0;
    const T* from = weight + (group * group_step + out * out_step + first_chunk * kDepth * in_step +
                              tap.in_kernel);
    uint4 chunks[kStepChunks];
    gather_chunks(chunks, from, in_step, readable);
#pragma unroll
    for (int chunk = 0; chunk < kStepChunks; ++chunk)
      chunk_of(staged, threadIdx.x, chunk) = as_operand<T>(chunks[chunk]);

    const bool is_merged = plan.products == 1;
    const int product = is_merged ? 0 : phase;
    const int column = (is_merged ? phase * plan.padded_outputs : 0) + out;
    const int first = plan.first_step[product] * kStepChunks + slot * plan.chunks + first_chunk;
    const int until_end = plan.first_step[product + 1] * kStepChunks - first;
    const int count = min(min(plan.chunks - first_chunk, until_end), kStepChunks);
#pragma unroll 1
    for (int chunk = 0; group == 0 && column == 0 && chunk < count; ++chunk)
      packed.depths[first + chunk] = {
          {tap.shift.offset + (first_chunk + chunk) * kDepth, tap.exists ? tap.shift.bits : kNever},
          min(channels - chunk * kDepth, kDepth)};
    return {group * plan.all_steps() * plan.columns + shuffled_column<T>(column), first, count};
  }

  // Eight lanes write each lane's chunks. If each wrote its own, every store would fill half a
  // sector of 32 different lines.
  __device__ void pack_weights(int index) const {
    __shared__ Line staged[kPackThreads];
    const Destination own = read_weights(index, staged);
    __syncwarp();
    const int chunk = lane_number() % kStepChunks;
#pragma unroll
    for (int first_owner = 0; first_owner < kWarp; first_owner += kWarp / kStepChunks) {
      const int owner = first_owner + lane_number() / kStepChunks;
      const auto of_owner = [&](int value) { return __shfl_sync(kWholeWarp, value, owner); };
      const unsigned line = of_owner(own.line), depth = of_owner(own.first) + chunk;
      if (chunk < of_owner(own.count))
        chunk_of(packed.weights, depth / kStepChunks * plan.columns + line, depth % kStepChunks) =
            chunk_of(staged, threadIdx.x - lane_number() + owner, chunk);
    }
  }

  __device__ void describe_columns(int vector) const {
    if (vector >= vectors) return;
    int group = vector;
    int phase = take(group, plan.columns / kPerVector<T>) * kPerVector<T>;
    const int out = take(phase, outputs), product = take(group, plan.products);
    const bool exists = phase < plan.phases / plan.products;
    phase += product;
    const int channel = group * plan.out_channels + out;
    const int count = plan.out_channels - out;
    Masked place{channel * plan.output_channel_stride, exists ? 0 : kNever};
    for (int at = 0; at < plan.rank; ++at) {
      const int along = take(phase, plan.axes[at].phases);
      place.offset += along * plan.axes[at].output_stride;
      place.bits |= 1u << (plan.axes[at].first_phase_bit + along);
    }
    packed.columns[vector] = {place, count};
    uint4 biases[1];
    gather_chunks(biases, bias + channel, 1, bias ? count : 0);
    unpack<kPerVector<T>, T>(biases[0], packed.biases + vector * kPerVector<T>);
  }
};

template <class T>
__global__ void __launch_bounds__(kPackThreads)
    pack_operands(const __grid_constant__ Packing<T> packing) {
  let_next_kernel_start();
  if (blockIdx.x < packing.weight_blocks)
    packing.pack_weights(thread_index());
  else
    packing.describe_columns(thread_index() - packing.weight_blocks * kPackThreads);
}

}  // namespace trt_plugins::gathered
