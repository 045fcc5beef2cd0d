#pragma once

#include <bit>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "graph/size.h"
#include "sluice/tensor.h"

// What an op needs besides its operands and its result's type. Axes are never negative.
namespace sluice::graph {

using Ints = std::vector<int64_t>;

// A number that becomes an element as by Cast. A uint64 is held as the int64 with its bits.
class Scalar {
 public:
  Scalar(double value) : value_(value) {}
  Scalar(Size value) : value_(std::move(value)) {}
  Scalar(int64_t value) : value_(Size(value)) {}
  Scalar(int value = 0) : value_(Size(value)) {}

  // Exactly one of these is not null.
  const double* real() const { return std::get_if<double>(&value_); }
  const Size* integer() const { return std::get_if<Size>(&value_); }

  // By bits, so that NaN equals itself and the two zeros differ.
  bool operator==(const Scalar& other) const {
    if (!real() || !other.real()) return value_ == other.value_;
    return std::bit_cast<uint64_t>(*real()) == std::bit_cast<uint64_t>(*other.real());
  }

 private:
  std::variant<double, Size> value_;
};

struct None {
  bool operator==(const None&) const = default;
};

// A tensor that comes from outside, and how it lies in memory.
struct Placement {
  int index = 0;
  Shape strides;  // In elements, one for each axis.
  bool operator==(const Placement&) const = default;
};

struct Literal {
  Tensor tensor;  // May view a mapped file.
  // Larger constants are equal only if they share storage, so that mapped weights stay unread.
  static constexpr size_t kMostBytesCompared = 1024;
  bool operator==(const Literal& other) const;
};

struct Fill {
  Scalar value;
  bool operator==(const Fill&) const = default;
};

struct Axis {
  int axis = 0;
  bool operator==(const Axis&) const = default;
};

struct Axes {
  std::vector<int> axes;
  bool operator==(const Axes&) const = default;
};

// result[i...] = x[starts + i * steps...], on every axis. A step may be negative.
struct Slicing {
  Shape starts;
  Ints steps;
  bool operator==(const Slicing&) const = default;
};

// Sliding windows. The result has one more axis, the last, which runs over a window:
// result[..., i, ..., k] = x[..., i * step + k * dilation, ...].
struct Unfolding {
  int axis = 0;
  int64_t step = 1;
  int64_t dilation = 1;
  bool operator==(const Unfolding&) const = default;
};

// result[i...] = x[i - before...] where that lies inside x, else `value`. Negative amounts crop.
struct Padding {
  Shape before;
  Scalar value;
  bool operator==(const Padding&) const = default;
};

// Max and Min give NaN if any element is; on bool they are "any" and "all". Arg reductions take one
// axis and give the int64 position of the first extreme, NaN being the most extreme. Float sums
// are at least as accurate as a blocked float32 sum.
enum class Reducer : uint8_t { kSum, kProd, kMax, kMin, kArgMax, kArgMin };

struct Reducing {
  Reducer reducer = Reducer::kSum;
  std::vector<int> axes;  // Ascending.
  bool operator==(const Reducing&) const = default;
};

// Maps each position p of a Gather's result, or of a Scatter's updates, to an element of x. Along
// axis a of x that element is at p[follows[a]] or, where follows[a] is kIndexed, at index[p] for
// the next index operand. Index operands are int64 and have the shape that p runs over. A negative
// index counts from the end. One out of range is an error, and never touches memory.
struct Indexing {
  static constexpr int kIndexed = -1;
  std::vector<int> follows;
  // How Scatter joins an update to the element. With none it replaces it, and which of several
  // updates wins is open.
  std::optional<Reducer> combine;
  bool operator==(const Indexing&) const = default;
};

struct Callee {
  enum class Kind : uint8_t { kFallback, kLibrary };
  std::string name;  // For people, such as "aten.sort.default".
  int id = 0;        // For the host. Calls with one id do the same thing.
  Kind kind = Kind::kFallback;
  std::vector<Shape> operand_strides;  // How each operand of a Call must lie in memory.
  Shape sizes;                         // Evaluated at each run and passed along.
  bool has_effects = false;            // Then it is never dropped, merged or reordered with others.
  // The call changes some operands, and gives them as results: from the result to the operand.
  std::map<int, int> mutated;
  bool operator==(const Callee&) const = default;
};

struct Normalizing {
  int axis = 0;
  double epsilon = 1e-5;
  bool operator==(const Normalizing&) const = default;
};

// Each list has one entry for each spatial axis. The builder fills in empty ones.
struct Window {
  Ints kernel, strides, dilations, pad_before, pad_after;
  int64_t groups = 1;          // Convolutions.
  bool ceil_mode = false;      // Pools: a last window may overhang the padding.
  bool count_padding = false;  // AvgPool: padding, but not overhang, counts in the divisor.
  bool operator==(const Window&) const = default;
};

struct Attending {
  double scale = 1;     // Multiplies the scores before the mask is added.
  bool causal = false;  // Query i attends to keys 0 to i.
  bool operator==(const Attending&) const = default;
};

// Scale and zero point have one shape: rank 0; or a vector along `axis`; or, with a block size, the
// shape of x with `axis` divided by it, rounded up.
struct Quantizing {
  int axis = 0;
  int64_t block_size = 0;
  int bits = 0;  // If not 0, the integers use only this many bits of their type.
  bool operator==(const Quantizing&) const = default;
};

using Attributes =
    std::variant<None, Placement, Literal, Fill, Axis, Axes, Slicing, Unfolding, Padding, Reducing,
                 Indexing, Callee, Normalizing, Window, Attending, Quantizing>;

// "sum", "prod", "max", "min", "argmax" or "argmin".
std::string_view format_as(Reducer reducer);
std::optional<Reducer> parse_reducer(std::string_view name);
// What reducing no elements gives: 0, 1, or the type's lowest or highest value.
Scalar identity_of(Reducer reducer, DType dtype);

}  // namespace sluice::graph
