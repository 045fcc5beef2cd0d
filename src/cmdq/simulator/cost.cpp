#include "cmdq/simulator/cost.h"

#include <cmath>
#include <utility>

#include "cmdq/format/access.h"
#include "cmdq/format/runs.h"

namespace sluice::cmdq {
namespace {

// Rates such as 64 * 1.1 are not exact in binary, and must not cost a cycle for that.
int64_t cycles_at_rate(double work, double rate) {
  return int64_t(std::min(std::ceil(work / rate * (1 - 1e-13)), 0x1p60));
}

// The bytes of the aligned DRAM blocks that a transfer's runs touch, run by run.
int64_t aligned_bytes_of(const Transfer& transfer, int64_t alignment) {
  const Dims& shape = transfer.shape;
  // A gather's rows are not known until it runs, so they are priced as the table's first rows.
  Operand spm = transfer.spm;
  if (transfer.index) {
    spm.strides = strides_of(spm, shape);
    spm.strides.set(0, 0);
  }
  const Runs runs(shape, transfer.dram, spm);
  const int bits = bits_of(transfer.dram.type);
  const int64_t block = alignment * 8;
  const auto span_from = [&](int64_t index) {
    const int64_t first = transfer.dram.offset * 8 + index * bits;
    return round_up(first % block + runs.length() * bits, block) / 8;
  };

  int64_t count = 1;
  bool alike = true;
  for (const Runs::Loop& loop : runs.loops()) {
    count *= loop.size;
    alike &= loop.stride_a * bits % block == 0;
  }
  if (alike) return count * span_from(transfer.dram.skip);
  int64_t total = 0;
  runs.for_each([&](int64_t index, int64_t) { total += span_from(index); });
  return total;
}

Cost transfer_cost(const Transfer& transfer, const Hardware& hardware) {
  const auto& dma = hardware.dma;
  const int64_t aligned = aligned_bytes_of(transfer, dma.alignment_bytes);
  const int64_t bytes = bytes_of(transfer.dram.type, transfer.shape.product());
  int64_t data = dram_cycles(aligned, hardware);
  int64_t setup = dma.t_setup;
  if (dma.rule == DmaRule::kBus) {
    const int64_t route = dma.hops * dma.hop_latency_cycles + ceil_div(bytes, dma.bus_width_bytes);
    setup = std::max(setup, route - data);
  }
  return {.cycles = setup + data, .setup_cycles = setup, .bytes = bytes, .aligned_bytes = aligned};
}

// Whether saturating to the type of `out` does all that the clamp would.
bool saturation_implies(const Clamp& clamp, const Operand& out) {
  if (is_float(out.type)) return clamp == Clamp{};
  const auto level = [&](float real) { return std::nearbyint(real / out.scale) + out.zero_point; };
  return level(clamp.low) <= lowest(out.type) && level(clamp.high) >= highest(out.type);
}

Cost vector_cost(Opcode opcode, const Vector& vector, const Hardware& hardware) {
  const Form form = info(opcode).form;
  int bits = std::max(bits_of(vector.in.type), bits_of(vector.out.type));
  if (form == Form::kBinary || form == Form::kTernary) {
    // An operand that is constant along the vector is read once, not by every lane.
    for (const Operand* other : {&vector.in2, &vector.in3})
      if (*other && (other->strides.empty() || other->strides.back() != 0))
        bits = std::max(bits, bits_of(other->type));
  }
  const int64_t count = vector.shape.product();
  const int64_t taps = form == Form::kWindow ? vector.window.taps() : 1;
  const int64_t passes = info(opcode).passes * taps + !saturation_implies(vector.clamp, vector.out);
  const int64_t length = vector.shape.back();
  return {.cycles = vector_cycles(opcode, count / length, length, bits, hardware, passes),
          .macs = opcode == Opcode::kDepthwise ? count * taps : 0,
          .vector_ops = count * passes,
          .vector_bits = bits};
}

Cost host_cost(const Entry& entry, const Hardware::Host& host) {
  int64_t bytes = 0;
  for (const Access& access : accesses_of(entry))
    bytes += bytes_of(access.operand.type, access.shape.product());
  return {.cycles = host.host_latency_cycles + cycles_at_rate(bytes, host.host_bytes_per_cycle),
          .bytes = bytes,
          .aligned_bytes = bytes};
}

int64_t sfu_latency(Sfu sfu, const Hardware::Ve& ve) {
  switch (sfu) {
    case Sfu::kExp: return ve.sfu_latency_exp;
    case Sfu::kRsqrt: return ve.sfu_latency_rsqrt;
    case Sfu::kGelu: return ve.sfu_latency_gelu;
    default: return 0;
  }
}

double product_rate(int weight_bits, int activation_bits, const Hardware::Te& te) {
  return te.macs_per_cycle_base * te.weight_factor.at(weight_bits) *
         te.activation_factor.at(activation_bits);
}

// An array works on one block of the product at a time, a fold. Data enters each row and column a
// cycle after the one before, so a fold takes rows + columns - 2 cycles beyond its own steps.
int64_t array_cycles(int64_t m, int64_t n, int64_t k, double rate, bool same_weights,
                     const Hardware::Te& te) {
  const int64_t rows = te.array_k, cols = te.array_n, skew = rows + cols - 2;
  const auto streaming = [&](int64_t steps) {
    return cycles_at_rate(double(steps) * rows * cols, rate);
  };
  switch (te.dataflow) {
    case Dataflow::kIdeal:
      return cycles_at_rate(double(m) * round_up(n, cols) * round_up(k, rows), rate);
    case Dataflow::kOutputStationary:
      return ceil_div(m, rows) * ceil_div(n, cols) * (streaming(k) + skew);
    case Dataflow::kWeightStationary: break;
  }
  const int64_t folds = ceil_div(k, rows) * ceil_div(n, cols);
  if (same_weights && folds == 1) return streaming(m);
  const int64_t alone = rows + streaming(m) + skew;  // Weights enter a row a cycle.
  return alone + (folds - 1) * (te.double_buffered_weights ? std::max(rows, streaming(m)) : alone);
}

// How often an array reads an operand of a product: once for each fold that it is not kept for.
int64_t passes_over(std::string_view operand, const Product& product, const Hardware::Te& te) {
  if (operand == "ifm" && te.array_n > 1) return ceil_div(product.n, te.array_n);
  if (operand != "wgt") return 1;
  if (te.dataflow == Dataflow::kOutputStationary) return ceil_div(product.m, te.array_k);
  return 1;
}

}  // namespace

void for_each_bank_use(const Entry& entry, const Hardware& hardware,
                       const std::function<void(int32_t, int64_t)>& visit) {
  const auto* product = std::get_if<Product>(&entry.command);
  for (const Access& access : accesses_of(entry)) {
    if (access.operand.bank == kDram) continue;
    int64_t elements = product ? passes_over(access.name, *product, hardware.te) : 1;
    for (int axis = 0; axis < access.shape.size(); ++axis)
      if (access.operand.strides[axis] > 0) elements *= access.shape[axis];
    visit(access.operand.bank, bytes_of(access.operand.type, elements));
  }
}

int64_t dram_cycles(int64_t aligned_bytes, const Hardware& hardware) {
  const auto& dma = hardware.dma;
  const int64_t bursts =
      cycles_at_rate(ceil_div(aligned_bytes, dma.bus_width_bytes) * dma.dram_burst_cycles, 1);
  const int64_t stream = cycles_at_rate(aligned_bytes, dma.peak_bw_bytes_per_cycle);
  if (dma.rule == DmaRule::kBus) return stream;
  return dma.rule == DmaRule::kSum ? bursts + stream : std::max(bursts, stream);
}

double dram_bytes_per_cycle(const Hardware& hardware) {
  const auto& dma = hardware.dma;
  const double burst = dma.dram_burst_cycles / dma.bus_width_bytes;
  const double stream = 1.0 / dma.peak_bw_bytes_per_cycle;
  if (dma.rule == DmaRule::kBus) return 1 / stream;
  return 1 / (dma.rule == DmaRule::kSum ? burst + stream : std::max(burst, stream));
}

int64_t product_cycles(int64_t m, int64_t n, int64_t k, int weight_bits, int activation_bits,
                       const Hardware& hardware, bool same_weights) {
  const auto& te = hardware.te;
  return te.init_latency_cycles + te.finalize_latency_cycles +
         array_cycles(m, n, k, product_rate(weight_bits, activation_bits, te), same_weights, te);
}

double peak_macs_per_cycle(int weight_bits, int activation_bits, const Hardware& hardware) {
  return hardware.num_te * product_rate(weight_bits, activation_bits, hardware.te);
}

int64_t vector_cycles(Opcode opcode, int64_t rows, int64_t length, int bits,
                      const Hardware& hardware, int64_t passes) {
  const auto& ve = hardware.ve;
  const OpcodeInfo& row = info(opcode);
  if (passes == 0) passes = row.passes;
  // With nothing to reduce, rows don't matter: the data is one long vector.
  if (row.reductions == 0) length *= std::exchange(rows, 1);
  const double rate = ve.lanes * ve.ops_per_lane_factor * ve.width_factor.at(bits);
  const int64_t work = passes * cycles_at_rate(length, rate);
  const int64_t reduction = ve.reduction_pipeline_latency + std::bit_width(uint64_t(length - 1));
  const int64_t latency =
      ve.init_cycles + row.reductions * reduction + sfu_latency(row.sfu, ve) + ve.finalize_cycles;
  return rows * work + (ve.pipelined_rows ? 1 : rows) * latency;
}

int64_t move_cycles(int64_t bytes, const Hardware& hardware) {
  return cycles_at_rate(bytes, hardware.spm.move_bytes_per_cycle);
}

Cost cost_of(const Entry& entry, const Hardware& hardware) {
  switch (info(entry.opcode).form) {
    case Form::kControl: return {};
    case Form::kTransfer: return transfer_cost(entry.as<Transfer>(), hardware);
    case Form::kCache: return transfer_cost(as_transfer(entry), hardware);
    case Form::kProduct: {
      const auto& product = entry.as<Product>();
      return {.cycles = product_cycles(product.m, product.n, product.k, bits_of(product.wgt.type),
                                       bits_of(product.ifm.type), hardware, product.same_weights),
              .macs = int64_t{product.m} * product.n *
                      (product.useful_k > 0 ? std::min(product.useful_k, product.k) : product.k)};
    }
    case Form::kMove: {
      const auto& move = entry.as<Move>();
      const int64_t taps = entry.opcode == Opcode::kIm2col ? move.window.taps() : 1;
      const int64_t bytes = bytes_of(move.out.type, move.shape.product() * taps);
      return {.cycles = move_cycles(bytes, hardware), .bytes = bytes};
    }
    case Form::kHost: return host_cost(entry, hardware.host);
    default: return vector_cost(entry.opcode, entry.as<Vector>(), hardware);
  }
}

double roofline_cycles(const Layer& layer, Step step, const Hardware& hardware) {
  return std::max(layer.macs_at(step) /
                      peak_macs_per_cycle(layer.qbits_weight, layer.qbits_activation, hardware),
                  layer.bytes_at(step) / dram_bytes_per_cycle(hardware));
}

}  // namespace sluice::cmdq
