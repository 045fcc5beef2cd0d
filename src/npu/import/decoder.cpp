#include "npu/import/decoder.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <set>

#include "graph/builder.h"
#include "graph/transform.h"
#include "npu/import/positions.h"
#include "npu/import/sources.h"
#include "support/error.h"

namespace sluice::npu {
namespace {

using graph::Op;

constexpr double kHiddenScore = -1e4;  // The mildest that models mask with.

// Views, casts, and lookups at fixed indices.
bool only_rearranges(graph::Value value) {
  if (value->op != Op::kTake) return graph::is_view(value->op) || value->op == Op::kCast;
  return value->operands[1]->op == Op::kConstant || graph::uniform_value(value->operands[1]);
}

graph::Value below_views(graph::Value value) {
  while (only_rearranges(value)) value = value->operands[0];
  return value;
}

int64_t position_before_take(graph::Value take, int64_t position) {
  const Ints shape = graph::evaluate(take->operands[0].shape());
  const Ints indices = NodeEvaluator()(take->operands[1]).to_vector<int64_t>();
  const int axis = take->get<graph::Axis>().axis;
  const int64_t inner = product(std::span(shape).subspan(axis + 1)), row = position / inner;
  const int64_t index = indices[row % std::ssize(indices)];
  return (row / std::ssize(indices) * shape[axis] + (index < 0 ? index + shape[axis] : index)) *
             inner +
         position % inner;
}

// Which element of `below_views(value)` lies at a row-major position of `value`.
int64_t source_position(graph::Value value, int64_t position) {
  for (; only_rearranges(value); value = value->operands[0]) {
    if (value->op == Op::kTake) position = position_before_take(value, position);
    if (!graph::is_view(value->op)) continue;
    const auto view = apply_view(*value, View::dense(graph::evaluate(value->operands[0].shape())));
    if (!view) return -1;
    position = view->locate(position);
  }
  return position;
}

// Whether `seen` [B, H, S, D] is `cache` with each head repeated in place. The cache is [B, G, S,
// D], or [B, S, G, D] if its tokens lie along axis 1.
bool repeats_heads(graph::Value seen, graph::Value cache, int token_axis) {
  const Ints wide = graph::evaluate(seen.shape());
  if (cache.rank() != 4 || (token_axis != 1 && token_axis != 2)) return false;
  const View narrow = View::dense(graph::evaluate(cache.shape()))
                          .permuted(std::array{0, 3 - token_axis, token_axis, 3});
  if (wide[2] != narrow.shape[2] || wide[3] != narrow.shape[3] || wide[1] % narrow.shape[1])
    return false;
  const int64_t head = wide[2] * wide[3], repeats = wide[1] / narrow.shape[1];
  std::minstd_rand random;
  for (int probe = 0; probe < 256; ++probe) {
    const int64_t position = static_cast<int64_t>(random()) % product(wide);
    const int64_t expected = narrow.locate(position / head / repeats * head + position % head);
    if (source_position(seen, position) != expected) return false;
  }
  return true;
}

// As x[:, -1] or x[:, -1:] does, where x is [1, tokens, size].
bool picks_last_token(graph::Value node, int64_t tokens) {
  if (node->op != Op::kSlice && node->op != Op::kTake) return false;
  const graph::Value x = node->operands[0];
  if (x.rank() != 3 || x.size(1) != tokens || graph::product(node.shape()) != x.size(2))
    return false;
  if (node->op == Op::kSlice) return node->get<graph::Slicing>().starts[1] == tokens - 1;
  const auto index = graph::uniform_value(node->operands[1]);
  return index == graph::Scalar(-1) || index == graph::Scalar(tokens - 1);
}

class CacheDetacher {
 public:
  CacheDetacher(const graph::Graph& graph, const DecoderPorts& ports)
      : from_(graph), ports_(ports), copies_(graph.nodes().size()) {
    for (const graph::Value input : graph.inputs())
      if (input->name == ports.token_ids) tokens_ = input.size(1).value();
    if (tokens_ == 1) return;
    for (const graph::Value lookup : position_lookups(graph, ports)) lookups_.insert(lookup->id);
  }

  graph::Graph run() && {
    const graph::Output& logits = find_logits();
    last_ = into_.add_input(kLastIndexPort, {DType::kInt64, {1}});
    must_find_last_ = tokens_ > 1 && graph::product(logits.value.shape()) == logits.value.size(-1);
    for (const graph::Value node : from_.nodes()) copy(node);
    if (must_find_last_ && !found_last_) {
      fail<UnsupportedError>(
          "the decoder gives the logits of one token, picked in a way that padding would upset: "
          "compile it with --prefill 1");
    }
    into_.add_output(of_one_token(copies_[logits.value->id], last_), logits.name);
    return without_past(graph::eliminate_dead_code(into_));
  }

 private:
  bool is_past(graph::Value node) const {
    return node->op == Op::kInput && std::ranges::count(ports_.past, node->name) > 0;
  }

  // Keys and values may come stacked in one input.
  bool is_part_of_past(graph::Value node) const {
    node = below_views(node);
    return is_past(node->op == Op::kTake ? below_views(node->operands[0]) : node);
  }

  const graph::Output& find_logits() const {
    const auto& outputs = from_.outputs();
    auto found = std::ranges::find(outputs, "logits", &graph::Output::name);
    if (found == outputs.end()) {
      found = std::ranges::find_if(outputs, [](const graph::Output& o) {
        return o.value.rank() == 2 || o.value.rank() == 3;
      });
    }
    if (found == outputs.end() || found->value.rank() < 2) {
      fail<UnsupportedError>("the decoder has no output of logits, [batch, tokens, vocabulary]");
    }
    return *found;
  }

  void copy(graph::Value node) {
    into_.set_scope(node->name);
    std::vector<graph::Value> operands;
    for (const graph::Value operand : node->operands) operands.push_back(copies_[operand->id]);
    if (node->op == Op::kInput) {
      copies_[node->id] = into_.add_input(node->name, node.type());
    } else if (node->op == Op::kAttention) {
      const graph::Value keys = new_tokens(node, 1), values = new_tokens(node, 2);
      check_causal(node);
      copies_[node->id] = graph::attention(operands[0], keys, values, {},
                                           {node->get<graph::Attending>().scale, true});
    } else if (must_find_last_ && picks_last_token(node, tokens_)) {
      found_last_ = true;
      copies_[node->id] = graph::reshape(graph::take(operands[0], last_, 1), node.shape());
    } else {
      // Padding counts on past the end of the context, and must not leave a table.
      if (lookups_.contains(node->id))
        operands[1] =
            graph::minimum(operands[1], graph::full_like(operands[1], table_rows(node) - 1));
      copies_[node->id] = into_.add(node->op, operands, node->attributes, node.type());
    }
  }

  // The second part of concat(past, new), which is the attention's keys or values.
  graph::Value new_tokens(graph::Value attention, int operand) {
    const graph::Value seen = attention->operands[operand], joined = below_views(seen);
    const int axis = joined->op == Op::kConcat ? joined->get<graph::Axis>().axis : -1;
    if (!repeats_heads(seen, joined, axis) || joined->operands.size() != 2 ||
        !is_part_of_past(joined->operands[0])) {
      fail<UnsupportedError>(
          "attention '{}' does not read past and new tokens joined as [batch, heads, tokens, "
          "size], "
          "with each group of query heads side by side",
          attention->name);
    }
    const graph::Value added = graph::cast(copies_[joined->operands[1]->id], seen.dtype());
    return axis == 2 ? added : graph::transpose(added, 1, 2);
  }

  // The graph has the longest past that the cache allows, so a sliding window shows.
  void check_causal(graph::Value attention) {
    const int64_t queries = attention.size(2).value();
    const int64_t keys = attention->operands[1].size(2).value(), past = keys - queries;
    const bool masked = attention->operands.size() > 3;
    if (masked && !checked_masks_.insert(attention->operands[3]->id).second) return;
    bool causal = !attention->get<graph::Attending>().causal && (masked || queries == 1);
    if (masked) {
      bind_positions(past, queries);
      const Tensor mask = evaluate_(attention->operands[3]);
      const std::vector<float> values = mask.to_vector<float>();
      const Ints shape{1, mask.shape()[1], queries, keys};
      const View view = broadcast_view(View::dense(mask.shape()), shape);
      for (int64_t row = 0; row < shape[1] * queries; ++row) {
        const float* first = values.data() + view.locate(row * keys);
        for (int64_t key = 0; key < keys; ++key) {
          const float value = first[key * view.strides[3]];
          const bool visible = key <= past + row % queries;
          causal &= mask.dtype() == DType::kBool ? visible == (value != 0)
                    : visible                    ? value == 0
                                                 : value <= kHiddenScore;
        }
      }
    }
    if (!causal) {
      fail<UnsupportedError>(
          "attention '{}' is not plainly causal over {} tokens; a sliding window needs a --context "
          "no longer than itself",
          attention->name, keys);
    }
  }

  void bind_positions(int64_t past, int64_t count) {
    Ints positions(count);
    std::iota(positions.begin(), positions.end(), past);
    for (const graph::Value input : from_.inputs()) {
      if (!is_position_input(input, ports_)) continue;
      evaluate_.bind(input,
                     Tensor::of(graph::evaluate(input.shape()), positions).cast(input.dtype()));
    }
  }

  // Picks the token before the last product if it can, since that is the largest in the model.
  graph::Value of_one_token(graph::Value logits, graph::Value last) {
    graph::Value source = logits;
    while (source->op == Op::kReshape || source->op == Op::kCast) source = source->operands[0];
    const graph::Size& vocabulary = logits.size(-1);
    const auto row_of = [&](graph::Value x) {
      const int64_t width = x.size(-1).value(), tokens = graph::product(x.shape()).value() / width;
      const graph::Value rows = x.rank() == 3 ? x : graph::reshape(x, {1, tokens, width});
      return tokens == 1 ? rows : graph::take(rows, last, 1);
    };
    into_.set_scope("last_token");
    if (source->op != Op::kMatMul || source->operands[1].rank() != 2 ||
        source.size(-1) != vocabulary) {
      return row_of(logits);
    }
    const graph::Value row = row_of(source->operands[0]);
    into_.set_scope(source->name);
    const auto& operands = source->operands;
    return graph::matmul(row, operands[1], operands.size() > 2 ? operands[2] : graph::Value());
  }

  graph::Graph without_past(const graph::Graph& graph) const {
    const std::vector<int> uses = graph::count_uses(graph);
    graph::Graph result;
    std::vector<graph::Value> copies(uses.size());
    for (const graph::Value node : graph.nodes()) {
      result.set_scope(node->name);
      std::vector<graph::Value> operands;
      for (const graph::Value operand : node->operands) operands.push_back(copies[operand->id]);
      if (is_past(node) && uses[node->id] > 0) {
        fail<UnsupportedError>("the decoder reads '{}' other than by attention", node->name);
      }
      if (node->op != Op::kInput) {
        copies[node->id] = result.add(node->op, operands, node->attributes, node.type());
      } else if (uses[node->id] > 0) {
        copies[node->id] = result.add_input(node->name, node.type());
      }
    }
    result.add_output(copies[graph.outputs()[0].value->id], graph.outputs()[0].name);
    return result;
  }

  const graph::Graph& from_;
  const DecoderPorts& ports_;
  graph::Graph into_;
  std::vector<graph::Value> copies_;
  NodeEvaluator evaluate_;
  std::set<int> checked_masks_, lookups_;
  int64_t tokens_ = 1;
  graph::Value last_;
  bool must_find_last_ = false,
       found_last_ = false;  // For a model that picks its last token itself.
};

}  // namespace

graph::Graph harden_masks(const graph::Graph& graph) {
  const auto is_soft_filler = [](graph::Value x) {
    const auto value = graph::uniform_value(x);
    return value && value->real() && *value->real() <= kHiddenScore && *value->real() > -1e30;
  };
  return graph::rebuild(
      graph,
      [&](graph::Graph&, const graph::Node& node,
          std::span<const graph::Value> in) -> graph::Value {
        if (node.op != Op::kWhere || node.type.shape.size() < 4) return {};
        const auto harden = [&](graph::Value x) {
          return is_soft_filler(x) ? graph::full_like(x, -std::numeric_limits<double>::infinity())
                                   : x;
        };
        return graph::where(in[0], harden(in[1]), harden(in[2]));
      });
}

graph::Graph detach_cache(const graph::Graph& graph, const DecoderPorts& ports) {
  return CacheDetacher(graph, ports).run();
}

}  // namespace sluice::npu
