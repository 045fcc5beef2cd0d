#include "cmdq/format/entry.h"

#include <algorithm>
#include <utility>

#include "sluice/tensor.h"

namespace sluice::cmdq {
namespace {

// Fixes an operand's strides before its shape shrinks.
void pin_strides(Operand& operand, const Dims& shape) {
  if (operand && operand.strides.empty()) operand.strides = dense_strides(shape);
}

// Each of these moves a command to the step's position and cuts it to `live` tokens of its chunk.

void resolve_command(CacheTransfer& cache, Opcode, Step step, int64_t live) {
  if (std::exchange(cache.at_position, false)) {
    live = step.tokens - cache.t_start;
    cache.t_start += step.position;
  }
  cache.t_len = std::min<int64_t>(cache.t_len, live);
}

void resolve_command(Product& product, Opcode opcode, Step, int64_t live) {
  if (opcode == Opcode::kGemm) return;
  product.wgt.strides = weight_strides(product, opcode);
  pin_strides(product.ifm, {product.m, product.k});
  for (Operand* operand : {&product.ofm, &product.partial, &product.scales, &product.zero_points})
    pin_strides(*operand, {1, product.n});
  int32_t& tokens = opcode == Opcode::kQkt ? product.n : product.k;
  tokens = std::min<int64_t>(tokens, live);
}

void resolve_command(Vector& vector, Opcode opcode, Step step, int64_t live) {
  if (std::exchange(vector.at_position, false) && vector.causal_offset)
    *vector.causal_offset += step.position;
  if (opcode != Opcode::kSoftmax) return;
  for (Operand* operand : {&vector.in, &vector.in2, &vector.out})
    pin_strides(*operand, vector.shape);
  vector.shape.set(vector.shape.size() - 1, std::min(vector.shape.back(), live));
}

void resolve_command(auto&, Opcode, Step, int64_t) {}

}  // namespace

Command blank_command(Opcode opcode) {
  switch (info(opcode).form) {
    case Form::kControl: return Control{};
    case Form::kTransfer: return Transfer{};
    case Form::kCache: return CacheTransfer{};
    case Form::kProduct: return Product{};
    case Form::kMove: return Move{};
    case Form::kHost: return HostCall{};
    default: return Vector{};
  }
}

Dims layout_of(const Port& port) {
  if (!port.data.strides.empty()) return Dims(port.shape);
  return {checked_numel(port.shape)};
}

Dims weight_strides(const Product& product, Opcode opcode) {
  if (!product.wgt.strides.empty()) return product.wgt.strides;
  return opcode == Opcode::kQkt ? Dims{1, product.k} : Dims{product.n, 1};
}

bool follows_position(const Entry& entry) {
  const auto* cache = std::get_if<CacheTransfer>(&entry.command);
  const auto* vector = std::get_if<Vector>(&entry.command);
  return entry.chunk_start >= 0 || (cache && cache->at_position) || (vector && vector->at_position);
}

bool is_skipped(const Entry& entry, Step step) {
  const auto* cache = std::get_if<CacheTransfer>(&entry.command);
  return (entry.chunk_start >= 0 && entry.chunk_start >= step.context()) ||
         (cache && cache->at_position && cache->t_start >= step.tokens);
}

Entry resolve(const Entry& entry, Step step) {
  Entry resolved{.layer = entry.layer, .unit = entry.unit, .tile = entry.tile, .head = entry.head};
  if (is_skipped(entry, step)) return resolved;
  resolved.opcode = entry.opcode;
  resolved.command = entry.command;
  const int64_t live = entry.chunk_start < 0 ? std::numeric_limits<int32_t>::max()
                                             : step.context() - entry.chunk_start;
  std::visit([&](auto& command) { resolve_command(command, entry.opcode, step, live); },
             resolved.command);
  return resolved;
}

Transfer as_transfer(const Entry& entry) {
  const auto& cache = entry.as<CacheTransfer>();
  const int64_t width = cache.head_dim ? cache.head_dim : cache.d_start + cache.d_len;
  const int64_t token = int64_t{entry.head} * cache.t_max + cache.t_start;
  const Operand whole{
      .bank = kDram, .offset = cache.base, .type = cache.spm.type, .strides = {width, 1}};
  return {.role = Role::kKv,
          .shape = {cache.t_len, cache.d_len},
          .dram = whole.advanced(token * width + cache.d_start),
          .spm = cache.spm};
}

}  // namespace sluice::cmdq
