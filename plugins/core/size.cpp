#include "core/size.h"

#include <algorithm>

#include "core/error.h"

namespace trt_plugins {
namespace {

int64_t fold(Operation operation, int64_t a, int64_t b) {
  int64_t result = 0;
  bool overflow = false;
  switch (operation) {
    case Operation::Add: overflow = __builtin_add_overflow(a, b, &result); break;
    case Operation::Subtract: overflow = __builtin_sub_overflow(a, b, &result); break;
    case Operation::Multiply: overflow = __builtin_mul_overflow(a, b, &result); break;
    case Operation::FloorDivide:
      require(b > 0, "a size is divided by ", b, ", expected a positive divisor");
      return a / b - (a % b < 0);
    case Operation::Min: return std::min(a, b);
    case Operation::Max: return std::max(a, b);
  }
  require(!overflow, "a size computed from ", a, " and ", b, " overflows 64 bits");
  return result;
}

bool is_neutral(Operation operation, int64_t right) {
  if (operation == Operation::Add || operation == Operation::Subtract) return right == 0;
  return (operation == Operation::Multiply || operation == Operation::FloorDivide) && right == 1;
}

int64_t record(Formula& formula, Step step) {
  formula.steps.push_back(step);
  return -(formula.unknowns + static_cast<int64_t>(formula.steps.size()));
}

std::string text(const Shape& shape) {
  std::ostringstream stream;
  stream << '[';
  for (int axis = 0; axis < shape.rank; ++axis) stream << (axis ? ", " : "") << shape[axis];
  stream << ']';
  return stream.str();
}

bool differ(Size a, Size b) { return a.known() && b.known() && a.term() != b.term(); }

}  // namespace

int64_t Size::term_in(Formula& formula) const {
  const bool reads_as_symbol = known() && term_ < 0;
  return reads_as_symbol ? record(formula, {Operation::Subtract, 0, -term_}) : term_;
}

Size apply(Operation operation, Size left, Size right) {
  if (left.known() && right.known()) return fold(operation, left.term_, right.term_);
  if (right.known() && is_neutral(operation, right.term_)) return left;
  Formula& formula = *(left.known() ? right : left).formula_;
  const Step step{operation, left.term_in(formula), right.term_in(formula)};
  return Size(record(formula, step), &formula);
}

std::ostream& operator<<(std::ostream& stream, Size size) {
  return size.known() ? stream << size.term() : stream << '?';
}

void require_equal(Size actual, Size expected, std::string_view what) {
  require(!differ(actual, expected), what, " is ", actual, ", expected ", expected);
}

void require_at_least(Size actual, int64_t least, std::string_view what) {
  require(!actual.known() || actual.term() >= least, what, " is ", actual, ", expected at least ",
          least);
}

void require_multiple(Size actual, int64_t divisor, std::string_view what) {
  require(!actual.known() || actual.term() % divisor == 0, what, " is ", actual,
          ", expected a multiple of ", divisor);
}

void require_same_shape(const Shape& actual, const Shape& expected, std::string_view what) {
  bool same = actual.rank == expected.rank;
  for (int axis = 0; same && axis < actual.rank; ++axis)
    same = !differ(actual[axis], expected[axis]);
  if (!same) fail(what, " has shape ", text(actual), ", expected ", text(expected));
}

}  // namespace trt_plugins
