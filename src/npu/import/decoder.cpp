#include "npu/import/decoder.h"

#include <algorithm>
#include <limits>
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

// As x[:, -1] or x[:, -1:] does, where x is [batch, tokens, size].
bool picks_last_token(graph::Value node, int64_t tokens) {
  if (node->op != Op::kSlice && node->op != Op::kTake) return false;
  const graph::Value x = node->operands[0];
  if (x.rank() != 3 || x.size(1) != tokens || graph::product(node.shape()) != x.size(0) * x.size(2))
    return false;
  if (node->op == Op::kSlice) return node->get<graph::Slicing>().starts[1] == tokens - 1;
  const auto index = graph::uniform_value(node->operands[1]);
  return index == graph::Scalar(-1) || index == graph::Scalar(tokens - 1);
}

std::optional<double> factor_of(graph::Value product) {
  for (const graph::Value operand : product->operands)
    if (const auto value = graph::uniform_value(operand);
        value && value->real() && *value->real() > 0)
      return *value->real();
  return std::nullopt;
}

// The product with the values, if nothing but masks and a softmax lie between it and the scores.
graph::Value product_after_softmax(graph::Value x,
                                   const std::vector<std::vector<graph::Value>>& users) {
  for (bool normalized = false; !users[x->id].empty();) {
    x = users[x->id].back();  // A guard against NaN has two, and its Where comes last.
    if (x->op == Op::kMatMul) return normalized ? x : graph::Value();
    if (x->op != Op::kAdd && x->op != Op::kWhere && x->op != Op::kSoftmax) break;
    normalized |= x->op == Op::kSoftmax;
  }
  return {};
}

class CacheDetacher {
 public:
  CacheDetacher(const graph::Graph& graph, const DecoderPorts& ports, TraitsByName& traits)
      : from_(graph), ports_(ports), traits_(traits), copies_(graph.nodes().size()) {
    for (const graph::Value node : graph.nodes()) {
      const bool is_tokens = node->op == Op::kInput && node->name == ports.token_ids;
      if (is_tokens)
        std::tie(batch_, tokens_) = std::pair(node.size(0).value(), node.size(1).value());
      follows_tokens_.push_back(is_tokens || is_past(node) || is_position_input(node, ports) ||
                                std::ranges::any_of(node->operands, [&](graph::Value x) {
                                  return follows_tokens_[x->id];
                                }));
    }
    if (tokens_ == 1) return;
    for (const graph::Value lookup : position_lookups(graph, ports)) lookups_.insert(lookup->id);
  }

  graph::Graph run() && {
    const graph::Output& logits = find_logits();
    last_ = into_.add_input(kLastIndexPort, {DType::kInt64, {1}});
    must_find_last_ =
        tokens_ > 1 && graph::product(logits.value.shape()) == logits.value.size(-1) * batch_;
    for (const graph::Value node : from_.nodes()) copy(node);
    if (must_find_last_ && !found_last_) {
      fail<UnsupportedError>(
          "the decoder gives the logits of one token, picked in a way that padding would upset: "
          "compile it with --prefill 1");
    }
    for (const auto& [name, traits] : traits_) {
      if (attentions_[name] > 1)
        fail<UnsupportedError>("several attention nodes are named '{}': give each its own name",
                               name);
      if (attentions_[name] == 0)
        fail<UnsupportedError>("the capped scores before node '{}' make no plain attention", name);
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
    if (node->op == Op::kAttention) ++attentions_[node->name];
    if (node->op == Op::kInput) {
      copies_[node->id] = into_.add_input(node->name, node.type());
    } else if (node->op == Op::kAttention && attends_to_tokens(node)) {
      const graph::Value keys = new_tokens(node, 1), values = new_tokens(node, 2);
      if (const int64_t window = causal_window(node)) traits_[node->name].window = window;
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

  bool attends_to_tokens(graph::Value attention) const {
    return follows_tokens_[attention->operands[1]->id] ||
           follows_tokens_[attention->operands[2]->id] || attention->get<graph::Attending>().causal;
  }

  // How many keys a query sees, or 0 for all up to its own. The graph has the longest past that the
  // cache allows, so any window shows.
  int64_t causal_window(graph::Value attention) {
    const int64_t queries = attention.size(2).value(),
                  keys = attention->operands[1].size(2).value();
    std::optional<int64_t> window;
    if (attention->operands.size() > 3) {
      const auto [known, is_new] = windows_.try_emplace(attention->operands[3]->id);
      if (is_new) known->second = window_of_mask(attention->operands[3], queries, keys);
      window = known->second;
    } else if (queries == 1) {
      window = keys;
    }
    if (!window || attention->get<graph::Attending>().causal) {
      fail<UnsupportedError>(
          "attention '{}' is not causal over {} tokens, with or without a sliding window: its mask "
          "hides others, or adds a bias to the scores",
          attention->name, keys);
    }
    return *window < keys ? *window : 0;
  }

  std::optional<int64_t> window_of_mask(graph::Value node, int64_t queries, int64_t keys) {
    const int64_t past = keys - queries;
    bind_positions(past);
    const Tensor mask = evaluate_(node);
    const std::vector<float> values = mask.to_vector<float>();
    const Ints shape{mask.shape()[0], mask.shape()[1], queries, keys};
    const View view = broadcast_view(View::dense(mask.shape()), shape);
    const bool is_bool = mask.dtype() == DType::kBool;
    int64_t window = 0;
    for (int64_t key = 0; key < keys; ++key)
      window += (values[view.locate((queries - 1) * keys + key)] != 0) == is_bool;
    for (int64_t row = 0; row < view.numel() / keys; ++row) {
      const float* first = values.data() + view.locate(row * keys);
      for (int64_t key = 0, own = past + row % queries; key < keys; ++key) {
        const float value = first[key * view.strides[3]];
        const bool visible = key <= own && key > own - window;
        const bool agrees = is_bool   ? visible == (value != 0)
                            : visible ? value == 0
                                      : value <= kHiddenScore;
        if (!agrees || window == 0) return std::nullopt;
      }
    }
    return window;
  }

  void bind_positions(int64_t past) {
    for (const graph::Value input : from_.inputs()) {
      if (!is_position_input(input, ports_)) continue;
      evaluate_.bind(input, positions_from(past, input));
    }
  }

  // Picks the token before the last product if it can, since that is the largest in the model.
  graph::Value of_one_token(graph::Value logits, graph::Value last) {
    graph::Value source = logits;
    while (source->op == Op::kReshape || source->op == Op::kCast) source = source->operands[0];
    const graph::Size& vocabulary = logits.size(-1);
    const auto row_of = [&](graph::Value x) {
      const int64_t width = x.size(-1).value(),
                    tokens = graph::product(x.shape()).value() / width / batch_;
      const graph::Value rows = x.rank() == 3 ? x : graph::reshape(x, {batch_, tokens, width});
      return tokens == 1 ? rows : graph::take(rows, last, 1);
    };
    const auto varies = [](graph::Value x) { return !graph::uniform_value(x); };
    if (graph::is_elementwise(source->op) && source.size(-1) == vocabulary &&
        std::ranges::count_if(source->operands, varies) == 1) {  // Such as a cap on the logits.
      const graph::Value row = of_one_token(*std::ranges::find_if(source->operands, varies), last);
      into_.set_scope(source->name);
      std::vector<graph::Value> operands;
      for (const graph::Value x : source->operands)
        operands.push_back(
            varies(x) ? row
                      : graph::full(into_, {x.dtype(), row.shape()}, *graph::uniform_value(x)));
      return graph::elementwise(source->op, operands);
    }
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
  TraitsByName& traits_;
  graph::Graph into_;
  std::vector<graph::Value> copies_;
  NodeEvaluator evaluate_;
  std::vector<bool> follows_tokens_;               // By node id.
  std::map<int, std::optional<int64_t>> windows_;  // By the id of a mask.
  std::map<std::string, int> attentions_;          // How many have each name.
  std::set<int> lookups_;
  int64_t batch_ = 1, tokens_ = 1;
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

graph::Graph lift_score_caps(const graph::Graph& graph, TraitsByName& traits) {
  const std::vector<std::vector<graph::Value>> users = graph::find_users(graph);
  return graph::rebuild(
      graph,
      [&](graph::Graph&, const graph::Node& node,
          std::span<const graph::Value> in) -> graph::Value {
        if (node.op != Op::kTanh || node.type.shape.size() < 4 || users[node.id].size() != 1)
          return {};
        const graph::Value scaled = users[node.id][0];
        const std::optional<double> cap = scaled->op == Op::kMul ? factor_of(scaled) : std::nullopt;
        const graph::Value product = cap ? product_after_softmax(scaled, users) : graph::Value();
        if (!product) return {};
        traits[product->name].cap = static_cast<float>(*cap);
        return in[0];
      });
}

graph::Graph spell_out_traits(const graph::Graph& graph, const TraitsByName& traits) {
  const auto spell = [&](graph::Graph& into, const graph::Node& node,
                         std::span<const graph::Value> in) -> graph::Value {
    const auto found = node.op == Op::kAttention ? traits.find(node.name) : traits.end();
    if (found == traits.end()) return {};
    const auto [cap, window] = found->second;
    const auto [scale, causal] = node.get<graph::Attending>();
    const graph::Size& heads = in[0].size(1);
    const graph::Value own = iota(into, {heads}, 0) / floor_div(heads, in[1].size(1));
    graph::Value scores = matmul(in[0], transpose(take(in[1], own, 1), 2, 3)) * scale;
    if (cap != 0) scores = elementwise(Op::kTanh, {scores / double{cap}}) * double{cap};
    if (in.size() > 3) scores = scores + in[3];
    const graph::Value age = iota(into, scores.shape(), 2) - iota(into, scores.shape(), 3);
    const graph::Value hidden = full_like(scores, -std::numeric_limits<double>::infinity());
    if (causal) scores = where(lt(age, 0), hidden, scores);
    if (window > 0) scores = where(lt(age, window), scores, hidden);
    return matmul(softmax(scores, 3), take(in[2], own, 1));
  };
  return graph::rebuild(graph, spell);
}

graph::Graph detach_cache(const graph::Graph& graph, const DecoderPorts& ports,
                          TraitsByName& traits) {
  return CacheDetacher(graph, ports, traits).run();
}

}  // namespace sluice::npu
