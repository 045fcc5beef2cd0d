#include "cmdq/simulator/energy.h"

#include <cmath>

namespace sluice::cmdq {
namespace {

constexpr double kMicrojoulesPerPicojoule = 1e-6, kMm2PerUm2 = 1e-6;
constexpr double kListedBankBytes = 8192;

double mac_pj(const Product& product, const Hardware::Energy& table) {
  if (is_float(product.ifm.type) || is_float(product.wgt.type)) return table.float_mac_pj;
  const double widths = bits_of(product.ifm.type) * bits_of(product.wgt.type) / 64.;
  return table.multiply_pj * widths + table.accumulate_pj;
}

}  // namespace

Energy& Energy::operator+=(const Energy& other) {
  for (const auto part : {&Energy::te, &Energy::ve, &Energy::spm, &Energy::dram, &Energy::leakage})
    this->*part += other.*part;
  return *this;
}

Energy energy_of(const Entry& entry, const Cost& cost, const Hardware& hardware) {
  const Hardware::Energy& table = hardware.energy;
  const auto* product = std::get_if<Product>(&entry.command);
  double spm_bytes = 0;
  for_each_bank_use(entry, hardware, [&](int32_t, int64_t bytes) { spm_bytes += bytes; });
  // Bit lines and wires grow with a bank's side.
  const double side = std::sqrt(hardware.spm.bank_size_bytes / kListedBankBytes);
  const double te = product ? cost.macs * mac_pj(*product, table) : 0;
  const double ve = cost.vector_ops ? cost.vector_ops * table.vector_op_pj.at(cost.vector_bits) : 0;
  return {.te = te * kMicrojoulesPerPicojoule,
          .ve = ve * kMicrojoulesPerPicojoule,
          .spm = spm_bytes * table.spm_pj_per_byte * side * kMicrojoulesPerPicojoule,
          .dram = cost.aligned_bytes * table.dram_pj_per_byte * kMicrojoulesPerPicojoule};
}

double leakage_over(int64_t cycles, const Hardware& hardware) {
  return hardware.energy.leakage_mw_per_mm2 * area_of(hardware).total() *
         hardware.milliseconds(cycles);
}

Area area_of(const Hardware& hardware) {
  const Hardware::Area& table = hardware.area;
  const double lanes = hardware.num_ve * hardware.ve.lanes * hardware.ve.ops_per_lane_factor;
  return {.te = hardware.num_te * hardware.te.macs_per_cycle_base * table.mac_um2 * kMm2PerUm2,
          .ve = lanes * table.lane_um2 * kMm2PerUm2,
          .spm = hardware.spm_bytes() * table.spm_um2_per_byte * kMm2PerUm2};
}

}  // namespace sluice::cmdq
