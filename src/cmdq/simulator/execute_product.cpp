#include <algorithm>
#include <cmath>

#include "cmdq/format/vectorize.h"
#include "cmdq/simulator/execute.h"

// Integers are multiplied as floats, which is exact while a sum stays under 2^24, and the sums of
// such stretches of k are added as doubles. So one kernel serves every width.
namespace sluice::cmdq {
namespace {

// sums[m, n] += a[m, depth] times the transpose of w[n, depth]. Rows of both are `pitch` apart.
template <class Real>
struct Dots {
  const Real* a;
  const Real* w;
  double* sums;
  int64_t m, n, depth, pitch;

  void run() const {
    int64_t j = 0;
    for (; j + 4 <= n; j += 4) columns<4>(j);
    for (; j < n; ++j) columns<1>(j);
  }

  template <int kColumns>
  void columns(int64_t j) const {
    int64_t i = 0;
    for (; i + 3 <= m; i += 3) block<3, kColumns>(i, j);
    for (; i < m; ++i) block<1, kColumns>(i, j);
  }

  template <int kRows, int kColumns>
  void block(int64_t i, int64_t j) const {
    constexpr int kLanes = 32 / sizeof(Real);
    using Lanes [[gnu::vector_size(32)]] = Real;
    using Unaligned [[gnu::vector_size(32), gnu::aligned(sizeof(Real))]] = Real;
    const Real* rows = a + i * pitch;
    const Real* weights = w + j * pitch;
    Lanes lanes[kRows][kColumns] = {};
    int64_t step = 0;
    for (; step + kLanes <= depth; step += kLanes) {
      for (int c = 0; c < kColumns; ++c) {
        const Lanes weight = *reinterpret_cast<const Unaligned*>(weights + c * pitch + step);
        for (int r = 0; r < kRows; ++r)
          lanes[r][c] += *reinterpret_cast<const Unaligned*>(rows + r * pitch + step) * weight;
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int c = 0; c < kColumns; ++c) {
        Real sum = 0;
        for (int lane = 0; lane < kLanes; ++lane) sum += lanes[r][c][lane];
        for (int64_t rest = step; rest < depth; ++rest)
          sum += rows[r * pitch + rest] * weights[c * pitch + rest];
        sums[(i + r) * n + j + c] += sum;
      }
    }
  }
};

SLUICE_VECTORIZED void run_dots(const Dots<float>& dots) { dots.run(); }
SLUICE_VECTORIZED void run_dots(const Dots<double>& dots) { dots.run(); }

// The operand's elements less their zero point, unscaled.
Operand levels_of(Operand operand) {
  operand.scale = 1;
  return operand;
}

double scale_of(const Operand& operand) { return is_float(operand.type) ? 1 : operand.scale; }

class Multiplication {
 public:
  Multiplication(const Product& product, Opcode opcode, Memory& memory)
      : product_(product),
        opcode_(opcode),
        memory_(memory),
        m_(product.m),
        n_(product.n),
        scales_(memory.read(product.scales, {product.groups(), n_})),
        zero_points_(memory.read(product.zero_points, {product.groups(), n_})),
        row_scales_(memory.read(product.row_scales, {m_})) {}

  void run() {
    const int64_t depth = exact_depth();
    const std::vector<double> y =
        depth >= 64 ? multiply<float>(depth) : multiply<double>(product_.k);
    if (product_.ofm.type == Type::kInt32)
      return memory_.write(bare(product_.ofm), {m_, n_}, y.data());
    finish(y);
  }

 private:
  static Operand bare(Operand operand) {
    operand.zero_point = 0;
    return levels_of(operand);
  }

  // How many products of integers a float adds up exactly.
  int64_t exact_depth() const {
    constexpr int64_t kFloatDepth = 1024;  // Keeps the rounding of long float sums small.
    if (is_float(product_.ifm.type) || is_float(product_.wgt.type)) return kFloatDepth;
    const auto reach = [](const Operand& x) {
      return double(std::abs(x.zero_point) - lowest(x.type));
    };
    double shift = 0;
    for (int64_t i = 0; zero_points_ && i < product_.groups() * n_; ++i)
      shift = std::max<double>(shift, std::abs(zero_points_[i]));
    return int64_t(0x1p24 / (reach(product_.ifm) * (reach(product_.wgt) + shift))) / 8 * 8;
  }

  // The bare sums for an int32 `ofm`, and otherwise the scaled ones.
  template <class Real>
  std::vector<double> multiply(int64_t depth) const {
    const int64_t k = product_.k, group_size = product_.group_size ? product_.group_size : k;
    Operand columns = levels_of(product_.wgt);
    const Dims strides = weight_strides(product_, opcode_);
    columns.strides = {strides[1], strides[0]};
    const auto a = memory_.read<Real>(levels_of(product_.ifm), {m_, k});
    const auto w = memory_.read<Real>(columns, {n_, k});
    for (int64_t j = 0; zero_points_ && j < n_; ++j)
      for (int64_t step = 0; step < k; ++step)
        w[j * k + step] -= zero_points_[step / group_size * n_ + j];

    std::vector<double> sums(m_ * n_), y(m_ * n_);
    if (const Operand& partial = product_.partial) {
      const bool unscaled = partial.type == Type::kInt32;
      read_reals(memory_.of(partial), unscaled ? bare(partial) : partial, {m_, n_},
                 (unscaled ? sums : y).data());
    }
    for (int64_t group = 0; group < product_.groups(); ++group) {
      const int64_t end = std::min(k, (group + 1) * group_size);
      for (int64_t step = group * group_size; step < end; step += depth)
        run_dots(
            Dots<Real>{&a[step], &w[step], sums.data(), m_, n_, std::min(depth, end - step), k});
      if (product_.ofm.type == Type::kInt32) return sums;
      drain(group, sums, y);
    }
    return y;
  }

  // Scales a group's sums into y, and clears them.
  void drain(int64_t group, std::vector<double>& sums, std::vector<double>& y) const {
    const double common = product_.alpha * scale_of(product_.ifm) * scale_of(product_.wgt);
    std::vector<double> factors(n_, common);
    for (int64_t j = 0; scales_ && j < n_; ++j) factors[j] *= scales_[group * n_ + j];
    for (int64_t i = 0; i < m_; ++i) {
      const double own = row_scales_ ? row_scales_[i] : 1;
      for (int64_t j = 0; j < n_; ++j) y[i * n_ + j] += sums[i * n_ + j] * factors[j] * own;
    }
    std::ranges::fill(sums, 0);
  }

  void finish(const std::vector<double>& y) {
    const auto bias = memory_.read(product_.bias, {n_});
    const auto out = std::make_unique_for_overwrite<float[]>(m_ * n_);
    const Clamp clamp = product_.clamp;
    for (int64_t i = 0; i < m_; ++i)
      for (int64_t j = 0; j < n_; ++j)
        out[i * n_ + j] = clamp(float(y[i * n_ + j] + (bias ? bias[j] : 0)));
    memory_.write(product_.ofm, {m_, n_}, out.get());
  }

  const Product& product_;
  Opcode opcode_;
  Memory& memory_;
  int64_t m_, n_;
  std::unique_ptr<float[]> scales_, zero_points_, row_scales_;
};

}  // namespace

void execute_product(const Product& product, Opcode opcode, Memory& memory) {
  Multiplication(product, opcode, memory).run();
}

}  // namespace sluice::cmdq
