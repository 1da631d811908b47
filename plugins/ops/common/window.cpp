#include "ops/common/window.h"

#include "core/error.h"

namespace trt_plugins {

std::vector<AttributeSpec> window_attributes(std::vector<AttributeSpec> more) {
  more.insert(
      more.begin(),
      {list_attribute("strides", 1, 1, kMaxExtent), list_attribute("dilations", 1, 1, kMaxExtent),
       list_attribute("pads", 0, -kMaxPad, kMaxPad),
       choice_attribute("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"})});
  return more;
}

AxisSizes slide(const Attributes& attributes, int axis, int rank, Size input, Size kernel,
                bool round_up) {
  const int64_t stride = attributes.list("strides", rank)[axis];
  const IntList pads = attributes.list("pads", 2 * rank);
  const Size span = (kernel - 1) * attributes.list("dilations", rank)[axis] + 1;
  const auto auto_pad = attributes.choice<AutoPad>("auto_pad");
  const bool centered = attributes.list("centered", rank)[axis];
  require_at_least(input, 1, "a spatial size of x");
  require_at_least(kMaxSize - span, 0, "the room left by the dilated kernel");
  require((auto_pad == AutoPad::NotSet && !centered) || (!pads[axis] && !pads[rank + axis]),
          "pads must be 0 on an axis with auto_pad or centered");

  if (centered || auto_pad == AutoPad::SameUpper || auto_pad == AutoPad::SameLower) {
    const Size output = (input + (stride - 1)) / stride, last_start = (output - 1) * stride;
    if (centered) return {output, (span - 1) / 2 - (input - 1 - last_start) / 2};
    const Size total = larger(last_start + span - input, 0);
    return {output, (total + (auto_pad == AutoPad::SameLower)) / 2};
  }
  const Size room = input + (pads[axis] + pads[rank + axis]) - span + (round_up ? stride - 1 : 0);
  if (room.known() && room.term() < 0)
    fail("spatial axis ", axis, " of x has size ", input, ", too small for a window of ", span,
         " with pads ", pads[axis], " and ", pads[rank + axis]);
  return {room / stride + 1, pads[axis]};
}

Window make_window(const Attributes& attributes, const Tensor& x, const Tensor& y,
                   const int64_t* kernel, const std::function<Size(int)>& pad_of) {
  const int rank = x.rank - 2;
  const IntList strides = attributes.list("strides", rank);
  const IntList dilations = attributes.list("dilations", rank);
  Window window;
  window.rank = rank;
  window.inputs = x.count(2);
  window.outputs = y.count(2);
  for (int at = 0; at < rank; ++at) {
    const int64_t pad = pad_of(at).term();
    require(std::abs(pad) <= kMaxSize, "the padding is ", pad, ", over the limit of ", kMaxSize);
    window.axes[kMaxAxes - rank + at] = {int(x[2 + at]),   int(y[2 + at]),     int(kernel[at]),
                                         int(strides[at]), int(dilations[at]), int(pad)};
    window.taps = (Size(window.taps) * kernel[at]).term();
  }
  return window;
}

}  // namespace trt_plugins
