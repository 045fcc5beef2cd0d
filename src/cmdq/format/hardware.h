#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::cmdq {

// A figure, such as a factor on an engine's rate, at 2, 4, 8, 16 and 32 bits.
struct WidthFactors {
  std::array<double, 5> values;
  double at(int bits) const { return values.at(std::countr_zero(unsigned(bits)) - 1); }
  bool operator==(const WidthFactors&) const = default;
};

// The longer of the burst and bandwidth terms, their sum, or the longer of bandwidth and route.
enum class DmaRule : uint8_t { kMax, kSum, kBus };
enum class Contention : uint8_t { kShared, kFifo };
inline constexpr std::string_view kContentionNames[] = {"shared_bw_v1", "fifo"};

// An ideal array takes its weights for free, and needs no time to fill or drain.
enum class Dataflow : uint8_t { kIdeal, kWeightStationary, kOutputStationary };

// An NPU. Members have the names of the keys of a hardware file, and the values of `reference`.
struct Hardware {
  std::string name = "reference";
  int64_t num_te = 2, num_ve = 2, num_dma = 1;
  double clock_mhz = 2000;

  struct Spm {
    int64_t num_banks = 8;
    int64_t bank_size_bytes = 262144;
    int64_t spm_alignment_bytes = 1;  // Of every operand's offset, beyond that of its elements.
    double move_bytes_per_cycle = 256;
    double bank_bytes_per_cycle = 0;  // What one bank serves, to all engines. 0 for no limit.
    bool operator==(const Spm&) const = default;
  } spm;

  struct Dma {
    int64_t bus_width_bytes = 32;
    double dram_burst_cycles = 8;
    int64_t dram_burst_length = 16;  // The format names it, but no formula uses it.
    double peak_bw_bytes_per_cycle = 64;
    int64_t dram_capacity_bytes = 0;  // 0 for no limit.
    int64_t alignment_bytes = 32;
    int64_t spm_conflict_cycles = 4;  // For each transfer in flight on the same bank.
    int64_t t_setup = 0;              // Overlaps the data of other transfers.
    int64_t max_in_flight = 1;        // For each DMA engine.
    int64_t hops = 0, hop_latency_cycles = 0;
    DmaRule rule = DmaRule::kMax;
    Contention contention = Contention::kShared;
    bool operator==(const Dma&) const = default;
  } dma;

  struct Te {
    double macs_per_cycle_base = 4096;
    int64_t init_latency_cycles = 8, finalize_latency_cycles = 4;
    int64_t array_k = 1, array_n = 1;  // Its rows and columns.
    Dataflow dataflow = Dataflow::kIdeal;
    bool double_buffered_weights = false;  // The next ones load while rows stream past.
    WidthFactors weight_factor{{2, 1.5, 1, 0.5, 0.25}};
    WidthFactors activation_factor{{1.1, 1.1, 1, 0.5, 0.25}};
    bool operator==(const Te&) const = default;
  } te;

  struct Ve {
    int64_t lanes = 64;
    double ops_per_lane_factor = 1;
    int64_t init_cycles = 8, finalize_cycles = 4, reduction_pipeline_latency = 8;
    int64_t sfu_latency_exp = 0, sfu_latency_rsqrt = 0, sfu_latency_gelu = 0;
    bool pipelined_rows = false;  // A command pays its latencies once, not for each row.
    WidthFactors width_factor{{1.2, 1.2, 1.1, 1, 0.5}};
    bool operator==(const Ve&) const = default;
  } ve;

  // The integer widths that a TE multiplies and the cache holds. Floats run on any NPU.
  struct Widths {
    std::vector<int> weight{2, 4, 8, 16}, activation{4, 8, 16}, kv{2, 4, 8};
    bool operator==(const Widths&) const = default;
  } widths;

  // What a host call takes. Its arithmetic is not timed.
  struct Host {
    int64_t host_latency_cycles = 20000;
    double host_bytes_per_cycle = 8;
    bool operator==(const Host&) const = default;
  } host;

  // At 45 nm. docs/cmdq-hardware.md gives the sources.
  struct Energy {
    double multiply_pj = 0.2;  // Of 8 by 8 bits. It grows with the product of the widths.
    double accumulate_pj = 0.1;
    double float_mac_pj = 4.6;
    WidthFactors vector_op_pj{{0.3, 0.3, 0.3, 1.5, 4.6}};
    double spm_pj_per_byte = 1.25;  // Of a bank of 8 KiB. It grows with the root of the size.
    double dram_pj_per_byte = 160;
    double leakage_mw_per_mm2 = 0;
    bool operator==(const Energy&) const = default;
  } energy;

  struct Area {
    double mac_um2 = 419, lane_um2 = 11884, spm_um2_per_byte = 2.768;
    bool operator==(const Area&) const = default;
  } area;

  int64_t spm_bytes() const { return spm.num_banks * spm.bank_size_bytes; }
  int64_t transfers_in_flight() const { return num_dma * dma.max_in_flight; }
  double milliseconds(double cycles) const { return cycles / (1e3 * clock_mhz); }
  // An InputError if a program of this size does not fit.
  void check_dram_holds(int64_t bytes) const;
  bool operator==(const Hardware&) const = default;
};

Hardware reference_hardware();
Hardware edge_hardware();

// A preset's name, or the path of a JSON or YAML file.
Hardware load_hardware(const std::string& preset_or_path);
// The text of such a file. `origin` names it in errors.
Hardware parse_hardware(std::string_view text, const std::string& origin);
nlohmann::ordered_json hardware_json(const Hardware& hardware);

// A key is "section.name", or a bare name. The value is YAML, as in a file. A peak rate that
// is the array's size goes on being so.
void set_hardware_key(Hardware& hardware, std::string_view key, std::string_view value);

}  // namespace sluice::cmdq
