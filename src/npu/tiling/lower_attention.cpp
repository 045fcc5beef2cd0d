// Attention, one key head at a time: append to the cache if there is one, then for each chunk of
// keys QKT, softmax and AV. With several chunks the softmax is online: the sums so far are rescaled
// whenever a row's maximum rises, and divided by the row's total at the end.

#include <algorithm>

#include "npu/tiling/templates.h"

namespace sluice::npu {
namespace {

using cmdq::Opcode;
using cmdq::Operand;

// A VE restores a whole chunk, however few of its tokens there are yet.
constexpr int64_t kLongestRestoredChunk = 256;

class AttentionLowering {
 public:
  explicit AttentionLowering(TileBuilder& builder)
      : builder_(builder),
        layer_(builder.layer()),
        attention_(layer_.attention),
        query_(layer_.inputs[0]),
        key_(layer_.inputs[1]),
        value_(layer_.inputs[2]),
        queries_(query_.view.shape[2]),
        key_size_(query_.view.shape[3]),
        value_size_(value_.view.shape[3]),
        keys_(cached() ? attention_.cache_tokens : key_.view.shape[2]) {
    choose_tiles();
  }

  void run() {
    const int64_t key_heads = key_.view.shape[1], group = query_.view.shape[1] / key_heads;
    for (batch_ = 0; batch_ < query_.view.shape[0]; ++batch_) {
      for (key_head_ = 0; key_head_ < key_heads; ++key_head_) {
        if (cached()) {
          append(key_, cmdq::Role::kK);
          append(value_, cmdq::Role::kV);
        }
        std::vector<QueryTile> tiles;
        for (int64_t head = key_head_ * group; head < (key_head_ + 1) * group; ++head) {
          for (const Range rows : split({0, queries_}, query_step_)) tiles.push_back({head, rows});
        }
        for (const Range some : split({0, std::ssize(tiles)}, tiles_at_once_)) {
          attend(std::span(tiles).subspan(some.begin, some.size()));
        }
      }
    }
  }

 private:
  // Some queries of one head, and what they have gathered from the chunks so far.
  struct QueryTile {
    int64_t head;
    Range rows;
    Operand query, state, sums;
  };

  bool cached() const { return attention_.cache_tokens > 0; }

  void choose_tiles() {
    const int64_t spm = builder_.hardware().spm_bytes();
    const LayerTuning tuning = builder_.tuning();
    const cmdq::Hardware::Te& te = builder_.hardware().te;
    const auto bytes_per_buffer = [&](int steps) {  // A real array pays for every cut.
      const int64_t share = te.dataflow == cmdq::Dataflow::kIdeal ? spm / 32 : spm / 8;
      return std::min(builder_.buffer_limit(), tuned(share, steps));
    };
    int bits = cached() ? 2 : builder_.tensor(key_.tensor).format.bits();
    if (!cached()) bits = std::max(bits, builder_.tensor(value_.tensor).format.bits());
    for (const CachedHead& head : attention_.cache) bits = std::max(bits, head.key.bits());
    const bool restores = attention_.key_factors != kNoTensor;
    if (restores) bits = std::max(bits, builder_.tensor(query_.tensor).format.bits());
    const int64_t widest = std::max(key_size_, value_size_);
    const int64_t score_bits = layer_.inputs.size() > 3 ? 32 : attention_.scores.bits();
    // A chunk is short enough for its scores to cover a fair number of queries.
    int64_t longest =
        bytes_per_buffer(tuning.cols) * 8 /
        std::max(widest * bits + 48 * restores, std::min<int64_t>(queries_, 64) * score_bits);
    if (restores) longest = std::min(longest, kLongestRestoredChunk);
    const int64_t unit = te.array_n;
    key_step_ = keys_ <= longest ? keys_ : longest > unit ? longest - longest % unit : longest;
    key_step_ = std::max<int64_t>(key_step_, 1);
    const int64_t row_bits = std::max(key_step_ * score_bits, std::max<int64_t>(widest, 3) * 32);
    const int64_t tallest = bytes_per_buffer(tuning.rows) * 8 / row_bits;
    const bool in_blocks = te.dataflow == cmdq::Dataflow::kOutputStationary && tallest > te.array_k;
    query_step_ = in_blocks ? std::min(queries_, tallest - tallest % te.array_k)
                            : even_step(queries_, tallest);
    tiles_at_once_ = std::max<int64_t>(1, spm / 4 / Format{}.bytes(query_step_ * 2 * widest));
  }

  cmdq::Entry& emit(Opcode opcode, cmdq::Command command, int64_t head,
                    std::optional<Range> chunk = {}) {
    cmdq::Entry& entry = builder_.emit(opcode, std::move(command));
    entry.head = static_cast<int32_t>(head);
    if (chunk && cached()) entry.chunk_start = static_cast<int32_t>(chunk->begin);
    return entry;
  }

  Operand fetch_rows(const Ref& input, int64_t head, Range rows) {
    return builder_.fetch(input.tensor, input.view.at(0, batch_).at(0, head).sliced(0, rows),
                          Repeats::kNo);
  }

  int64_t size_of(cmdq::Role kind) const {
    return kind == cmdq::Role::kK ? key_size_ : value_size_;
  }
  bool is_restored() const { return cached() && attention_.cache[key_head_].restored; }

  Operand key_factors() {
    return builder_.fetch_shared(attention_.key_factors,
                                 {key_head_ * key_size_, {1, key_size_}, {0, 1}});
  }

  // The step and the lowest value that end each row of the cache, repeated along the row.
  std::pair<Operand, Operand> ranges_in(const cmdq::CacheTransfer& cache) const {
    Operand step = cache.spm.advanced(attention_.cache[key_head_].range_start(size_of(cache.kind)));
    step = {.bank = step.bank,
            .offset = step.offset,
            .type = cmdq::Type::kFloat16,
            .strides = {cmdq::bytes_of(cache.spm.type, cache.head_dim) / 2, 0}};
    return {step, step.advanced(1)};
  }

  void quantize_by_token(Operand rows, const cmdq::CacheTransfer& store) {
    const Ints shape{store.t_len, size_of(store.kind)};
    const auto apply = [&](Opcode opcode, const Operand& in2, const Operand& out, float alpha = 1) {
      cmdq::Vector ve{
          .shape = cmdq::Dims(shape), .in = rows, .in2 = in2, .out = out, .alpha = alpha};
      if (!in2) ve.out.strides = {out.strides[0]};  // A reduction gives one number a row.
      emit(opcode, ve, key_head_);
      return out;
    };
    const auto [step, lowest] = ranges_in(store);
    const cmdq::Type type = store.spm.type;
    const Format real{format_of(rows).bits() == 32 ? cmdq::Type::kFloat32 : cmdq::Type::kFloat16};
    if (store.kind == cmdq::Role::kK)
      rows = apply(Opcode::kDiv, key_factors(), builder_.allocate(real, shape));
    apply(Opcode::kReduceMin, {}, lowest);
    rows = apply(Opcode::kSub, lowest, builder_.allocate(real, shape));
    apply(Opcode::kReduceMax, {}, step, 1.f / float(cmdq::highest(type) - cmdq::lowest(type)));
    apply(Opcode::kDiv, step, store.spm);
  }

  // A transfer between the cache and a new buffer.
  cmdq::CacheTransfer cache_transfer(cmdq::Role kind, Range tokens) {
    const CachedHead& head = attention_.cache[key_head_];
    const bool is_key = kind == cmdq::Role::kK;
    const auto size = static_cast<int32_t>(head.row_width(size_of(kind)));
    return {.kind = kind,
            .base = is_key ? head.key_base + batch_ * head.key_step
                           : head.value_base + batch_ * head.value_step,
            .t_max = static_cast<int32_t>(cache_rows(keys_)),
            .head_dim = size,
            .t_start = static_cast<int32_t>(tokens.begin),
            .t_len = static_cast<int32_t>(tokens.size()),
            .d_len = size,
            .spm = builder_.allocate(is_key ? head.key : head.value, {tokens.size(), size})};
  }

  void append(const Ref& input, cmdq::Role kind) {
    const int64_t step = builder_.buffer_limit() / Format{}.bytes(input.view.shape[3]);
    for (const Range tokens : split({0, queries_}, even_step(queries_, step))) {
      cmdq::CacheTransfer store = cache_transfer(kind, tokens);
      store.at_position = true;
      const Operand fresh = fetch_rows(input, key_head_, tokens);
      const cmdq::Dims shape{store.t_len, store.d_len};
      if (is_restored()) {
        quantize_by_token(fresh, store);
      } else if (format_of(fresh) == format_of(store.spm)) {
        store.spm = fresh;
      } else {
        emit(Opcode::kConvert, cmdq::Vector{.shape = shape, .in = fresh, .out = store.spm},
             key_head_);
      }
      emit(Opcode::kKvStore, store, key_head_);
    }
  }

  Operand fetch_chunk(const Ref& input, cmdq::Role kind, Range chunk) {
    if (!cached()) return fetch_rows(input, key_head_, chunk);
    const cmdq::CacheTransfer load = cache_transfer(kind, chunk);
    emit(Opcode::kKvLoad, load, key_head_, chunk);
    if (!is_restored()) return load.spm;
    const auto& [keys, values] = *attention_.cache[key_head_].restored;
    const Ints shape{chunk.size(), size_of(kind)};
    const Operand rows = builder_.allocate(kind == cmdq::Role::kK ? keys : values, shape);
    const auto [step, lowest] = ranges_in(load);
    emit(Opcode::kMulAdd,
         cmdq::Vector{
             .shape = cmdq::Dims(shape), .in = load.spm, .in2 = step, .in3 = lowest, .out = rows},
         key_head_, chunk);
    return rows;
  }

  // The chunks that some of these queries may see.
  int64_t visible_keys(Range rows) const {
    return attention_.causal && !cached() ? std::min(keys_, rows.end) : keys_;
  }

  void attend(std::span<QueryTile> tiles) {
    int64_t visible = 0;
    for (const QueryTile& tile : tiles) visible = std::max(visible, visible_keys(tile.rows));
    for (const Range chunk : split({0, visible}, key_step_)) {
      const Operand keys = fetch_chunk(key_, cmdq::Role::kK, chunk);
      const Operand values = fetch_chunk(value_, cmdq::Role::kV, chunk);
      for (QueryTile& tile : tiles) {
        if (chunk.begin >= visible_keys(tile.rows)) continue;
        accumulate(tile, chunk, probabilities(tile, chunk, keys), values);
        if (chunk.end >= visible_keys(tile.rows)) finish(tile);
      }
    }
  }

  // Integer probabilities are relative to their row's maximum, which uses their whole range.
  bool is_online(const QueryTile& tile) const {
    return key_step_ < keys_ || !attention_.probabilities[tile.head].is_float();
  }

  Operand probabilities(QueryTile& tile, Range chunk, const Operand& keys) {
    const Ints shape{tile.rows.size(), chunk.size()};
    if (chunk.begin == 0) {
      tile.query = fetch_rows(query_, tile.head, tile.rows);
      if (is_restored()) {
        cmdq::Vector scaling{
            .shape = {shape[0], key_size_}, .in = tile.query, .in2 = key_factors()};
        tile.query = scaling.out = builder_.allocate(format_of(tile.query), {shape[0], key_size_});
        emit(Opcode::kMul, scaling, tile.head);
      }
      if (is_online(tile)) tile.state = builder_.allocate({}, {shape[0], 3});
    }
    const float cap = attention_.traits.cap;
    const Operand scores = builder_.allocate(attention_.scores, shape);
    emit(Opcode::kQkt,
         cmdq::Product{.m = static_cast<int32_t>(shape[0]),
                       .n = static_cast<int32_t>(shape[1]),
                       .k = static_cast<int32_t>(key_size_),
                       .ifm = tile.query,
                       .wgt = transposed(keys),
                       .ofm = scores,
                       .alpha = cap ? layer_.alpha / cap : layer_.alpha},
         tile.head, chunk);

    cmdq::Vector softmax{.shape = cmdq::Dims(shape), .in = scores, .state = tile.state};
    if (cap) {
      emit(Opcode::kTanh, cmdq::Vector{.shape = softmax.shape, .in = scores, .out = scores},
           tile.head, chunk);
      softmax.alpha = cap;
    }
    softmax.first = tile.state && chunk.begin == 0;
    if (layer_.inputs.size() > 3) {
      const Ref& mask = layer_.inputs[3];
      softmax.in2 = builder_.fetch_shared(
          Matrix(mask.with(mask.view.at(0, batch_).at(0, tile.head)), 1), {tile.rows, chunk});
    }
    if (attention_.causal) {
      softmax.causal_offset = static_cast<int32_t>(tile.rows.begin - chunk.begin);
      softmax.causal_window = static_cast<int32_t>(attention_.traits.window);
      softmax.at_position = cached();
    }
    softmax.out = builder_.allocate(attention_.probabilities[tile.head], shape);
    emit(Opcode::kSoftmax, softmax, tile.head, chunk);
    return softmax.out;
  }

  // Combines each row of the sums with one number from that row's state.
  cmdq::Vector with_state(const QueryTile& tile, int64_t column, const Operand& out) const {
    return {.shape = {tile.rows.size(), value_size_},
            .in = tile.sums,
            .in2 = viewed(tile.state, {column, {}, {3, 0}}),
            .out = out};
  }

  void accumulate(QueryTile& tile, Range chunk, const Operand& weights, const Operand& values) {
    const Ints shape{tile.rows.size(), value_size_};
    const Operand earlier = tile.sums;
    if (earlier) {
      emit(Opcode::kMul, with_state(tile, kRescale, tile.sums), tile.head, chunk);
    } else {
      tile.sums = is_online(tile) ? builder_.allocate({}, shape) : builder_.allocate_output(shape);
    }
    emit(Opcode::kAv,
         cmdq::Product{.m = static_cast<int32_t>(shape[0]),
                       .n = static_cast<int32_t>(shape[1]),
                       .k = static_cast<int32_t>(chunk.size()),
                       .ifm = weights,
                       .wgt = values,
                       .ofm = tile.sums,
                       .partial = earlier},
         tile.head, chunk);
  }

  void finish(const QueryTile& tile) {
    Operand result = tile.sums;
    if (is_online(tile)) {
      if (layer_.inputs.size() > 3) {  // A row that is masked whole has a total of 0, and gives 0.
        const Operand total = viewed(tile.state, {kTotal, {}, {3, 1}});
        emit(Opcode::kMax,
             cmdq::Vector{.shape = {tile.rows.size(), 1}, .in = total, .out = total, .beta = 1},
             tile.head);
      }
      result = builder_.allocate_output({tile.rows.size(), value_size_});
      emit(Opcode::kDiv, with_state(tile, kTotal, result), tile.head);
    }
    builder_.commit({tile.rows.shifted(batch_ * queries_),
                     Range{0, value_size_}.shifted(tile.head * value_size_)},
                    result);
  }

  static constexpr int64_t kTotal = 1, kRescale = 2;  // Columns of the softmax's state.

  TileBuilder& builder_;
  const Layer& layer_;
  const Attention& attention_;
  const Ref &query_, &key_, &value_;
  int64_t queries_, key_size_, value_size_, keys_;
  int64_t query_step_ = 1, key_step_ = 1, tiles_at_once_ = 1;
  int64_t batch_ = 0, key_head_ = 0;
};

}  // namespace

void lower_attention(TileBuilder& builder) { AttentionLowering(builder).run(); }

}  // namespace sluice::npu
