// Sizes that may be unknown. A shape rule does ordinary arithmetic on them: known sizes fold at
// once, and the rest is recorded in a Formula that the host replays on its own symbolic type.
#pragma once

#include <array>
#include <cstdint>
#include <ostream>
#include <string_view>
#include <vector>

namespace trt_plugins {

enum class Operation : int32_t { Add, Subtract, Multiply, FloorDivide, Min, Max };

// A term is a constant if it is not negative. Otherwise it is symbol number -1 - term.
struct Step {
  Operation operation;
  int64_t left, right;
};

// The host's unknown sizes are the first symbols. Each step defines the next one.
struct Formula {
  int64_t unknowns = 0;
  std::vector<Step> steps;
};

class Size {
 public:
  Size(int64_t value = 0) : term_(value) {}
  static Size symbol(Formula& formula, int64_t number) { return Size(-1 - number, &formula); }

  bool known() const { return formula_ == nullptr; }
  // The value of a known size, or the term that names an unknown one.
  int64_t term() const { return term_; }

  friend Size apply(Operation operation, Size left, Size right);

 private:
  Size(int64_t term, Formula* formula) : term_(term), formula_(formula) {}
  int64_t term_in(Formula& formula) const;

  int64_t term_;
  Formula* formula_ = nullptr;
};

Size apply(Operation operation, Size left, Size right);
inline Size operator+(Size a, Size b) { return apply(Operation::Add, a, b); }
inline Size operator-(Size a, Size b) { return apply(Operation::Subtract, a, b); }
inline Size operator*(Size a, Size b) { return apply(Operation::Multiply, a, b); }
inline Size operator/(Size a, Size b) { return apply(Operation::FloorDivide, a, b); }
inline Size smaller(Size a, Size b) { return apply(Operation::Min, a, b); }
inline Size larger(Size a, Size b) { return apply(Operation::Max, a, b); }
std::ostream& operator<<(std::ostream& stream, Size size);

// These pass while a size is unknown. The rule runs again on the real sizes before each launch.
void require_equal(Size actual, Size expected, std::string_view what);
void require_at_least(Size actual, int64_t least, std::string_view what);
void require_multiple(Size actual, int64_t divisor, std::string_view what);

constexpr int kMaxRank = 8;

struct Shape {
  int rank = 0;
  std::array<Size, kMaxRank> sizes{};

  Shape() = default;
  Shape(std::initializer_list<Size> list) {
    for (Size size : list) append(size);
  }
  void append(Size size) { sizes.at(rank++) = size; }
  Size operator[](int axis) const { return sizes.at(axis); }
};

void require_same_shape(const Shape& actual, const Shape& expected, std::string_view what);

}  // namespace trt_plugins
