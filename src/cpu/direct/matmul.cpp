#include "cpu/direct/matmul.h"

#include <algorithm>

#include "cpu/threads.h"
#include "runtime/library_layouts.h"
#include "support/rounding.h"

namespace sluice::cpu::direct {
namespace {

// A task is a block of the result: these rows, by the columns of one tile. It takes one panel of
// weights for each run of terms, which also keeps rounding errors as small as a blocked sum's.
constexpr int64_t kBlockRows = 256;
constexpr int64_t kPanelTerms = 384;
constexpr int64_t kLineFloats = kCacheLine / sizeof(float);

const char* element(const void* data, DType dtype, int64_t index) {
  return static_cast<const char*>(data) + index * size_of(dtype);
}
char* element(void* data, DType dtype, int64_t index) {
  return static_cast<char*>(data) + index * size_of(dtype);
}

}  // namespace

// One thread's share of a run.
class Matmul::Worker {
 public:
  struct Operands {
    const float* x;
    const void *weights, *bias;
    void* result;
  };

  Worker(const Matmul& matmul, const Operands& operands, int64_t blocks)
      : matmul_(matmul),
        kernels_(matmul.kernels_),
        operands_(operands),
        dtype_(matmul.weights_.dtype),
        blocks_(blocks),
        strips_(ceil_div(matmul.columns(), kernels_.columns)) {}

  void run(int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      if (task == begin || task % strips_ == 0) find_rows(task / strips_);
      run_task(task);
    }
  }

 private:
  int64_t first_column(int64_t task) const { return task % strips_ * kernels_.columns; }

  Weights weights_of(int64_t task, int64_t term) const {
    Weights part = matmul_.weights_;
    part.data = element(operands_.weights, dtype_,
                        term * part.term_stride + first_column(task) * part.column_stride);
    part.terms = std::min(part.terms - term, matmul_.panel_terms_);
    part.columns = std::min<int64_t>(part.columns - first_column(task), kernels_.columns);
    return part;
  }

  void find_rows(int64_t block) {
    first_row_ = matmul_.rows() * block / blocks_;
    row_count_ = matmul_.rows() * (block + 1) / blocks_ - first_row_;
    const Images& read = matmul_.read_;
    const graph::Ints& strides = matmul_.window_.strides;
    const int64_t height = matmul_.result_height_, width = matmul_.result_width_;
    for (int64_t i = 0; i < row_count_;) {
      const int64_t line = (first_row_ + i) / width;
      const int64_t top = line / height * read.height + line % height * strides[0];
      for (int64_t column = (first_row_ + i) % width; column < width && i < row_count_; ++column) {
        rows_[i++] = (top * read.width + column * strides[1]) * read.pitch;
      }
    }
  }

  void run_task(int64_t task) {
    const int64_t columns = weights_of(task, 0).columns;
    const int64_t pitch = matmul_.columns();
    char* const result = element(operands_.result, dtype_, first_row_ * pitch + first_column(task));
    // Tiles store whole vectors of float32.
    const bool in_place = dtype_ == DType::kFloat32 && columns % kernels_.lanes == 0;
    float bias[kMostTileColumns] = {};
    if (operands_.bias) {
      kernels_.widen(element(operands_.bias, dtype_, first_column(task)), dtype_, bias, columns);
    }
    Tile whole{.x = operands_.x,
               .rows = rows_,
               .panel = panel_,
               .start = bias,
               .start_pitch = 0,
               .result = in_place ? reinterpret_cast<float*>(result) : sums_,
               .result_pitch = in_place ? pitch : kernels_.columns,
               .fetch = matmul_.panel_offsets_};

    for (int64_t term = 0; term < matmul_.terms(); term += matmul_.panel_terms_) {
      const Weights part = weights_of(task, term);
      if (part.data != packed_) kernels_.pack(part, panel_);
      packed_ = part.data;
      const int64_t next = term + part.terms;
      whole.terms = std::span(matmul_.term_offsets_).subspan(term, part.terms);
      whole.fetch_base =
          (next < matmul_.terms() ? weights_of(task, next) : weights_of(task + 1, 0)).data;
      multiply_rows(kernels_, whole, row_count_, ceil_div(columns, kernels_.lanes));
      whole.start = whole.result;
      whole.start_pitch = whole.result_pitch;
    }
    for (int64_t i = 0; !in_place && i < row_count_; ++i) {
      kernels_.narrow(sums_ + i * kernels_.columns, element(result, dtype_, i * pitch), dtype_,
                      columns);
    }
  }

  alignas(kCacheLine) float panel_[kPanelTerms * kMostTileColumns];
  alignas(kCacheLine) float sums_[kBlockRows * kMostTileColumns];
  int64_t rows_[kBlockRows];  // Where the window of each of the block's rows starts.

  const Matmul& matmul_;
  const TileKernels& kernels_;
  Operands operands_;
  DType dtype_;
  int64_t blocks_, strips_;
  int64_t first_row_ = 0, row_count_ = 0;
  const void* packed_ = nullptr;  // The weights that are in the panel.
};

bool Matmul::covers(const runtime::Call& call) {
  const DType dtype = call.results.empty() ? DType::kBool : call.results[0].dtype;
  if (dtype != DType::kFloat32 && dtype != DType::kBFloat16) return false;
  if (std::ranges::any_of(call.operands, [](const auto& x) { return x.span_bytes() == 0; })) {
    return false;
  }
  if (call.op == graph::Op::kMatMul) {
    const runtime::MatmulLayout layout(call);
    return layout.batch.empty() && layout.a.is_row_major;
  }
  if (call.op != graph::Op::kConv) return false;
  const auto& window = std::get<graph::Window>(call.attributes);
  return window.kernel.size() == 2 && window.groups == 1 && is_channels_last(call) &&
         std::ranges::min(window.pad_before) >= 0 && std::ranges::min(window.pad_after) >= 0;
}

Matmul::Matmul(const runtime::Call& call, const TileKernels& kernels) : kernels_(kernels) {
  weights_.dtype = call.results[0].dtype;
  call.op == graph::Op::kMatMul ? describe_matmul(call) : describe_convolution(call);
  plan_panels();
}

void Matmul::plan_panels() {
  const int64_t panels = ceil_div(terms(), kPanelTerms);
  panel_terms_ = ceil_div(terms(), panels * kernels_.lanes) * kernels_.lanes;
  Weights panel = weights_;
  panel.terms = panel_terms_;
  panel.columns = std::min<int64_t>(columns(), kernels_.columns);
  panel_offsets_ = fetch_offsets(panel);
}

void Matmul::describe_matmul(const runtime::Call& call) {
  const runtime::MatmulLayout layout(call);
  weights_.terms = layout.k;
  weights_.columns = layout.n;
  weights_.term_stride = layout.b.is_row_major ? layout.b.pitch : 1;
  weights_.column_stride = layout.b.is_row_major ? 1 : layout.b.pitch;
  window_ = {.strides = {1, 1}, .pad_before = {0, 0}, .pad_after = {0, 0}};
  x_ = {.width = layout.m, .channels = layout.k, .pitch = layout.a.pitch};
  result_width_ = layout.m;
  plan_staging();
  for (int64_t term = 0; term < layout.k; ++term) term_offsets_.push_back(term);
}

void Matmul::describe_convolution(const runtime::Call& call) {
  const graph::Ints& sizes = call.operands[0].sizes;
  const runtime::TensorSpec& weight = call.operands[1];
  window_ = std::get<graph::Window>(call.attributes);
  weights_.terms = weights_.column_stride = sizes[1] * window_.kernel[0] * window_.kernel[1];
  weights_.columns = weight.sizes[0];
  weights_.term_stride = 1;
  x_ = {sizes[0], sizes[2], sizes[3], sizes[1], sizes[1]};
  result_height_ = call.results[0].sizes[2];
  result_width_ = call.results[0].sizes[3];
  plan_staging();

  term_offsets_.resize(terms());
  for (int64_t channel = 0; channel < x_.channels; ++channel) {
    for (int64_t i = 0; i < window_.kernel[0]; ++i) {
      for (int64_t j = 0; j < window_.kernel[1]; ++j) {
        const int64_t pixel = i * window_.dilations[0] * read_.width + j * window_.dilations[1];
        term_offsets_[channel * weight.strides[1] + i * weight.strides[2] + j * weight.strides[3]] =
            pixel * read_.pitch + channel;
      }
    }
  }
}

void Matmul::plan_staging() {
  read_ = x_;
  read_.height += window_.pad_before[0] + window_.pad_after[0];
  read_.width += window_.pad_before[1] + window_.pad_after[1];
  stages_ =
      weights_.dtype != DType::kFloat32 || read_.height != x_.height || read_.width != x_.width;
  // With a round pitch, the pixels that a tile reads would all fall into a few sets of the cache.
  if (stages_) read_.pitch = x_.channels + (x_.channels % 128 == 0 ? kLineFloats : 0);
}

int64_t Matmul::scratch_floats() const {
  return stages_ ? read_.images * read_.height * read_.width * read_.pitch : 0;
}

void Matmul::stage(const void* x, float* staged) const {
  const DType dtype = weights_.dtype;
  const int64_t left = window_.pad_before[1], right = left + x_.width;
  const bool is_dense = x_.pitch == x_.channels && read_.pitch == x_.channels;
  const auto copy = [&](int64_t pixel, int64_t end) {
    for (int64_t count = 0; pixel < end; pixel += count) {
      const int64_t line = pixel / read_.width, at = pixel % read_.width;
      const int64_t y = line % read_.height - window_.pad_before[0];
      float* to = staged + pixel * read_.pitch;
      count = std::min((at < left ? left : at < right ? right : read_.width) - at, end - pixel);
      if (y < 0 || y >= x_.height || at < left || at >= right) {
        std::fill_n(to, count * read_.pitch, 0.f);
        continue;
      }
      const int64_t first = (line / read_.height * x_.height + y) * x_.width + at - left;
      const int64_t run = is_dense ? count : 1;
      for (int64_t i = 0; i < count; i += run) {
        kernels_.widen(element(x, dtype, (first + i) * x_.pitch), dtype, to + i * read_.pitch,
                       run * x_.channels);
      }
    }
  };
  share_out(read_.images * read_.height * read_.width, threads_for(4 * scratch_floats()), copy);
}

void Matmul::run(const void* x, const void* weights, const void* bias, void* result,
                 float* scratch) const {
  // A vector's worth of multiplications counts as one operation.
  const int threads = threads_for((rows() / kLineFloats + 1) * columns() * terms());
  if (stages_) stage(x, scratch);
  const Worker::Operands operands{stages_ ? scratch : static_cast<const float*>(x), weights, bias,
                                  result};

  // Each block packs all the weights again. More of them pay only if threads would idle.
  const int64_t strips = ceil_div(columns(), kernels_.columns);
  const auto cost = [&](int64_t blocks) {
    constexpr int64_t kPackingInRows = 16;
    return ceil_div(blocks * strips, threads) * (ceil_div(rows(), blocks) + kPackingInRows);
  };
  const int64_t fewest = ceil_div(rows(), kBlockRows);
  int64_t blocks = fewest;
  for (int64_t more = fewest + 1; more < fewest + threads && more <= rows(); ++more) {
    if (cost(more) < cost(blocks)) blocks = more;
  }
  share_out(blocks * strips, threads,
            [&](int64_t begin, int64_t end) { Worker(*this, operands, blocks).run(begin, end); });
}

}  // namespace sluice::cpu::direct
