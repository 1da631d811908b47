// A correlation with a window or padding is a box filter over the dense one, which has neither, and
// a stride of 1. The dense volume lies in the workspace, and any other tuned kernel computes it.
// For a gradient the order is reversed: spread that of the output over the dense volume, then
// gather.
//
// Both kernels serve either layout. is_worthwhile() says when they are chosen.
#include "ops/correlation/branchless.cuh"
#include "ops/correlation/gradients.h"

namespace trt_plugins::correlation {
namespace {

// Whether that saves work, or lets a faster kernel do it. It depends on attributes alone.
bool is_worthwhile(const Call& call) {
  const auto& shape = call.geometry<Geometry>();
  const bool is_product = shape.metric == Metric::Product;
  const int64_t taps = shape.y.kernel * shape.x.kernel,
                strides = int64_t{shape.y.stride} * shape.x.stride;
  const bool is_padded = shape.y.pad != 0 || shape.x.pad != 0;
  if (is_gradient(call)) return is_product && (taps > 1 || is_padded);
  return taps > strides || (is_product && is_padded && strides == 1);
}

// From the first window's start to the last one's end.
int extent_read(const Axis& axis) {
  return (axis.output - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
}

// A product with padding is 0, so that volume covers the map. A difference is not, so its volume
// covers all that the windows read.
Geometry dense_geometry(Geometry shape) {
  const bool is_product = shape.metric == Metric::Product;
  for (Axis* axis : {&shape.y, &shape.x}) {
    axis->output = is_product ? axis->input : extent_read(*axis);
    axis->pad = is_product ? 0 : axis->pad;
    axis->kernel = axis->stride = axis->dilation = 1;
  }
  shape.epilogue = {};
  shape.spare_channels = 0;
  return shape;
}

// A call on the dense volume of some of the shifts, which lies at the start of the workspace.
class DenseCall {
 public:
  DenseCall(const Call& call, const Geometry& dense, size_t room)
      : geometry_(dense),
        inputs_(call.inputs.begin(), call.inputs.end()),
        output_(call.outputs[0]),
        launch_(call.launch),
        call_{call.op, call.attributes, inputs_, {&output_, 1}, launch_, geometry_} {
    Tensor& volume = is_gradient(call) ? inputs_[2] : output_;
    volume.sizes = {volume[0], dense.volume_channels(), dense.y.output, dense.x.output};
    volume.data = launch_.workspace;
    volume_bytes_ = round_up(volume.bytes(), 16);
    launch_.workspace = reinterpret_cast<void*>(uintptr_t(launch_.workspace) + volume_bytes_);
    launch_.workspace_bytes = room - std::min(room, volume_bytes_);
    fits_ = volume_bytes_ <= room && volume.stored_count() < kMaxTunedOffset;
  }
  DenseCall(const DenseCall&) = delete;

  const Tensor& volume() const { return volume_of(call_); }
  size_t workspace_needed() const { return volume_bytes_ + workspace_bound(call_.op.cuda, call_); }

  // Null if the volume does not fit, or if only the plain kernel fits beside it.
  const Kernel* kernel() const {
    if (!fits_) return nullptr;
    const Kernel* chosen = choose_kernel(call_.op.cuda, call_, launch_.workspace_bytes);
    return chosen->is_plain() ? nullptr : chosen;
  }
  bool has_room_for_any_kernel() const {
    return fits_ && choose_kernel(call_.op.cuda, call_) == kernel();
  }
  void run() const { kernel()->run(call_); }

 private:
  std::any geometry_;
  std::vector<Tensor> inputs_;
  Tensor output_;
  Launch launch_;
  Call call_;
  size_t volume_bytes_;
  bool fits_;
};

size_t workspace(const Call& call) {
  if (!is_worthwhile(call)) return 0;
  const DenseCall dense(call, dense_geometry(call.geometry<Geometry>()), 0);
  return std::min<double>(dense.workspace_needed(), call.workspace_limit());
}

// Adds up the windows of some of the shifts. An item is a column of outputs whose rows are one
// dilation apart, so that their windows share rows. Items follow the order of memory.
template <class T>
struct BoxFilter {
  static constexpr int kRows = 4;
  Map<const T> volume;
  Map<T> output;
  // Their input is the volume.
  Axis y, x;
  Epilogue epilogue;
  // The volume's shifts among the output's.
  int first_shift, shifts_per_group;
  Divisor shifts;
  Divisor inner_channels = volume.channels_last ? volume.channels : 1,
          outer_channels = volume.channels_last ? 1 : volume.channels, width = x.output,
          starts = std::min(y.dilation, y.output), pieces = ceil_div(y.output, y.dilation* kRows);
  int64_t count = 0;

  // Adds up a window's width, in each of up to `rows` rows that lie one dilation apart.
  __device__ __forceinline__ void add_up_rows(const T* plane, int top, int rows, int left,
                                              float (&sums)[kRows]) const {
    const T* lines[kRows];
    int widths[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = top + i * y.dilation;
      lines[i] = advanced(plane, row, x.input * volume.pixel_step);
      widths[i] = i < rows && within(row, y.input) ? x.input : 0;
    }
#pragma unroll 3
    for (int j = 0, column = left; j < x.kernel; ++j, column += x.dilation)
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        sums[i] +=
            element_if(within(column, widths[i]), advanced(lines[i], column, volume.pixel_step));
  }

  static __device__ __forceinline__ float element_if(bool wanted, const T* from) {
    return float(bits_as<T>(Word<sizeof(T)>(load_if(wanted, from))));
  }

  __device__ void operator()(int sample) const {
    const int inner = take(sample, inner_channels), out_x = take(sample, width);
    const int start = take(sample, starts),
              out_y = start + take(sample, pieces) * kRows * y.dilation;
    const int channel = inner + take(sample, outer_channels);
    const T* from = &volume(sample, channel, 0);
    const int top = out_y * y.stride - y.pad, left = out_x * x.stride - x.pad;
    float sums[kRows] = {};
    const int span = (kRows - 1) * y.stride + y.kernel;
    for (int first = 0; first < span; first += kRows) {
      float of_rows[kRows] = {};
      add_up_rows(from, top + first * y.dilation, span - first, left, of_rows);
#pragma unroll
      for (int i = 0; i < kRows; ++i)
#pragma unroll
        for (int r = 0; r < kRows; ++r)
          sums[r] += within(first + i - r * y.stride, y.kernel) ? of_rows[i] : 0;
    }
    int group = channel;
    const int shift = first_shift + take(group, shifts);
    T* to = &output(sample, int64_t{group} * shifts_per_group + shift, out_x);
    epilogue.scale_and_make_leaky(sums);
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      if (const int row = out_y + r * y.dilation; row < y.output)
        to[int64_t{row} * x.output * output.pixel_step] = T(sums[r]);
  }
};

// The window's axis as the box filter sees it.
Axis over_volume(Axis window, const Axis& dense) {
  window.input = dense.output;
  window.pad -= dense.pad;
  return window;
}

// The shifts from (u, v) on, as many as `part` has, or as are left.
Geometry shifts_from(Geometry part, const Geometry& whole, int u, int v) {
  part.y.first += u * part.y.step;
  part.x.first += v * part.x.step;
  part.y.shifts = std::min(part.y.shifts, whole.y.shifts - u);
  part.x.shifts = std::min(part.x.shifts, whole.x.shifts - v);
  return part;
}

// Calls visit(dense geometry, its first shift) for each part, while it returns true.
template <class Visit>
bool for_each_part(const Geometry& part, const Geometry& whole, Visit visit) {
  for (int u = 0; u < whole.y.shifts; u += part.y.shifts)
    for (int v = 0; v < whole.x.shifts; v += part.x.shifts)
      if (!visit(shifts_from(part, whole, u, v), u * whole.x.shifts + v)) return false;
  return true;
}

// Under a stride the dense volume is larger than the output, and may have to be made in parts:
// some rows of shifts at a time, or else part of one row.
std::optional<Geometry> largest_part(const Call& call) {
  constexpr int kMostParts = 16;
  const auto& shape = call.geometry<Geometry>();
  const size_t room = workspace(call);
  Geometry part = dense_geometry(shape);
  const auto has_room = [&](const Geometry& dense, int) {
    return DenseCall(call, dense, room).has_room_for_any_kernel();
  };
  for (int parts = 1; parts <= kMostParts; ++parts) {
    part.y.shifts = ceil_div(shape.y.shifts, parts);
    part.x.shifts = ceil_div(shape.x.shifts, ceil_div(parts, shape.y.shifts));
    if (for_each_part(part, shape, has_room)) return part;
  }
  return std::nullopt;
}

bool box_filter_applies(const Call& call) {
  return is_worthwhile(call) && call.outputs[0].count() < kMaxTunedOffset && largest_part(call);
}

void run_box_filter(const Call& call) {
  const auto& shape = call.geometry<Geometry>();
  for_each_part(*largest_part(call), shape, [&](const Geometry& part, int first_shift) {
    const DenseCall dense(call, part, workspace(call));
    dense.run();
    with_feature_type(call, [&]<class T>(T) {
      BoxFilter<T> filter{Map<const T>(dense.volume()),
                          Map<T>(call.outputs[0]),
                          over_volume(shape.y, part.y),
                          over_volume(shape.x, part.x),
                          shape.epilogue,
                          first_shift,
                          shape.y.shifts * shape.x.shifts,
                          part.y.shifts * part.x.shifts};
      filter.count = dense.volume()[0] * part.volume_channels() * shape.x.output *
                     filter.starts.value * filter.pieces.value;
      launch_elements(call, filter);
    });
    return true;
  });
  clear_channels(call, shape.volume_channels());
}

// The gradient of the dense volume. An item is one element, in the order of memory.
template <class T>
struct Spread {
  Map<const T> grad;
  Map<T> volume;
  Axis y, x;
  // Its share of the reduction's scale keeps a mean's gradient within the type's range.
  float scale;
  int64_t count;
  Divisor inner_channels = volume.channels_last ? volume.channels : 1,
          outer_channels = volume.channels_last ? 1 : volume.channels, width = x.input,
          height = y.input;

  __device__ void operator()(int sample) const {
    const int inner = take(sample, inner_channels), column = take(sample, width);
    const int row = take(sample, height), channel = inner + take(sample, outer_channels);
    float sum = 0;
    for (int i = 0; i < y.kernel; ++i) {
      const int out_y = output_of(y, row, i);
      for (int j = 0; out_y >= 0 && j < x.kernel; ++j)
        if (const int out_x = output_of(x, column, j); out_x >= 0)
          sum += float(grad(sample, channel, int64_t{out_y} * x.output + out_x));
    }
    volume(sample, channel, row * x.input + column) = T(sum * scale);
  }
};

// A pixel that no window reads would get a weight of 0, which lets NaN in the other map through.
bool reads_every_pixel(const Axis& axis) {
  const bool has_gaps = axis.dilation == 1 ? axis.kernel < axis.stride
                                           : axis.stride > 1 || axis.output < axis.dilation;
  return !has_gaps && axis.pad >= 0 && extent_read(axis) - axis.pad >= axis.input;
}

bool spread_applies(const Call& call) {
  const auto& shape = call.geometry<Geometry>();
  return is_worthwhile(call) && reads_every_pixel(shape.y) && reads_every_pixel(shape.x) &&
         DenseCall(call, dense_geometry(shape), workspace(call)).kernel();
}

void run_spread(const Call& call) {
  const auto& shape = call.geometry<Geometry>();
  const int taps = shape.y.kernel * shape.x.kernel;
  Geometry geometry = dense_geometry(shape);
  geometry.scale *= taps;
  const DenseCall dense(call, geometry, workspace(call));
  with_feature_type(call, [&]<class T>(T) {
    launch_elements(call, Spread<T>{Map<const T>(call.inputs[2]), Map<T>(dense.volume()), shape.y,
                                    shape.x, 1.0f / taps, dense.volume().count()});
  });
  dense.run();
}

}  // namespace

const Kernel kCudaBoxFilter{"box_filter", run_box_filter, box_filter_applies, workspace};
const Kernel kCudaLatticeBoxFilter{"lattice_box_filter", run_box_filter, box_filter_applies,
                                   workspace, Layout::ChannelsLast};
const Kernel kCudaSpread{"spread", run_spread, spread_applies, workspace};
const Kernel kCudaLatticeSpread{"lattice_spread", run_spread, spread_applies, workspace,
                                Layout::ChannelsLast};

}  // namespace trt_plugins::correlation
