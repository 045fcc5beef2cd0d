#include "cmdq/simulator/timing.h"

#include "cmdq/simulator/cost.h"
#include "cmdq/simulator/simulation.h"
#include "queues.h"

namespace sluice::cmdq {
namespace {

int64_t price(const Entry& entry, const Hardware& hardware) {
  return cost_of(entry, hardware).cycles;
}

Entry gemm(int32_t m, int32_t n, int32_t k, Type weights = Type::kInt8,
           std::vector<EntryId> deps = {}, int32_t te = 0) {
  return entry_of(Opcode::kGemm, Product{m, n, k, in_bank(0), in_bank(1, 0, weights), in_bank(2)},
                  std::move(deps), te);
}

Entry vector_op(Opcode opcode, Dims shape, Type type = Type::kInt16) {
  return entry_of(opcode,
                  Vector{.shape = shape, .in = in_bank(0, 0, type), .out = in_bank(1, 0, type)});
}

Hardware reference_with(const std::string& keys) {
  return parse_hardware("{base: reference, " + keys + "}", "test");
}

TEST(Cost, GivesTheFormatsCheckCases) {
  const Entry tile = load(0, in_bank(0), 2048);
  EXPECT_EQ(
      price(tile, reference_with(
                      "bus_width_bytes: 64, dram_burst_cycles: 4, peak_bw_bytes_per_cycle: 128")),
      128);
  EXPECT_EQ(price(tile, reference_with("bus_width_bytes: 16")), 1024);
  EXPECT_EQ(price(gemm(64, 128, 256, Type::kInt4), reference_hardware()), 354);
  EXPECT_EQ(price(gemm(256, 256, 256), reference_with("macs_per_cycle_base: 16384")), 1036);
  EXPECT_EQ(price(gemm(16, 16, 16), reference_with("macs_per_cycle_base: 16384")), 13);
  EXPECT_EQ(price(vector_op(Opcode::kLayerNorm, {4096}), reference_hardware()), 96);
  EXPECT_EQ(price(vector_op(Opcode::kSoftmax, {4096}), reference_hardware()), 180);
}

TEST(Cost, OffersEachDmaRule) {
  const Entry tile = load(0, in_bank(0), 2048);
  EXPECT_EQ(price(tile, reference_with("rule: sum")), 512 + 32);
  EXPECT_EQ(price(tile, reference_with("rule: bus, t_setup: 50")), 32 + 50);
  EXPECT_EQ(price(tile, reference_with("rule: bus, hops: 3, hop_latency_cycles: 10")), 30 + 64);
}

TEST(Cost, ChargesAlignedBlocksForEachRun) {
  const auto aligned = [](int64_t address, Dims shape, Dims dram, Dims spm = {}) {
    const Transfer transfer{.shape = shape,
                            .dram = in_bank(kDram, address, Type::kInt8, dram),
                            .spm = in_bank(0, 0, Type::kInt8, spm)};
    return cost_of(entry_of(Opcode::kLoad, transfer), edge_hardware()).aligned_bytes;
  };
  EXPECT_EQ(aligned(31, {2}, {}), 64);
  EXPECT_EQ(aligned(0, {8, 8}, {8, 1}), 64);
  EXPECT_EQ(aligned(0, {8, 8}, {64, 1}), 8 * 32);
  EXPECT_EQ(aligned(0, {3, 20}, {50, 1}), 32 + 64 + 32);
  EXPECT_EQ(aligned(0, {8, 8}, {8, 1}, {1, 8}), 64 * 32) << "a transposing transfer is not free";
}

TEST(Cost, HasEdgesPrices) {
  const Hardware edge = edge_hardware();
  EXPECT_EQ(price(load(0, in_bank(0), 6400), edge), 40 + 100);
  EXPECT_EQ(price(gemm(10, 65, 1), edge), 8 + 10 * 2 + 4);
  EXPECT_EQ(price(entry_of(Opcode::kCopy, Move{{10, 256}, in_bank(0), in_bank(1)}), edge), 10);
  EXPECT_EQ(price(vector_op(Opcode::kLayerNorm, {10, 256}), edge), 8 + 16 + 8 + 10 * 4 + 4);
  EXPECT_EQ(price(vector_op(Opcode::kLayerNorm, {10, 256}), reference_hardware()),
            10 * (8 + 16 + 4 + 4));
  EXPECT_EQ(price(vector_op(Opcode::kGelu, {704}, Type::kInt8), edge), 8 + 10 + 8 + 4);
}

TEST(Cost, ChargesAClampUnlessSaturationDoesIt) {
  Vector add{.shape = {704}, .in = in_bank(0), .out = in_bank(1), .clamp = {.low = 0}};
  EXPECT_EQ(price(entry_of(Opcode::kAdd, add), edge_hardware()), 12 + 20);
  add.out.zero_point = -128;
  EXPECT_EQ(price(entry_of(Opcode::kAdd, add), edge_hardware()), 12 + 10);
}

// SCALE-Sim 3.0's figures for a 64 x 64 array. It numbers the last cycle, where we count it.
TEST(Cost, ChargesAnArrayWhatScaleSimDoes) {
  const Hardware weights = load_hardware("systolic-ws"), outputs = load_hardware("systolic-os");
  for (const auto& [m, n, k, by_weights, by_outputs] : {std::tuple(1, 512, 512, 12223, 5103),
                                                        {49, 512, 512, 15295, 5103},
                                                        {196, 256, 256, 6175, 6111},
                                                        {1024, 128, 128, 4855, 8127}}) {
    EXPECT_EQ(price(gemm(m, n, k), weights), by_weights + 1);
    EXPECT_EQ(price(gemm(m, n, k), outputs), by_outputs + 1);
  }
}

TEST(Cost, HidesDoubleBufferedWeightsBehindLongStreamsOnly) {
  const Hardware twice =
      parse_hardware("{base: systolic-ws, double_buffered_weights: true}", "test");
  EXPECT_EQ(price(gemm(1000, 128, 128), twice), 64 + 4 * 1000 + 126);
  EXPECT_EQ(price(gemm(1, 128, 128), twice), 4 * 64 + 1 + 126);
}

TEST(Cost, TakesRatesThatAreFractions) {
  const Hardware slow = parse_hardware("{peak_bw_bytes_per_cycle: 3.75, t_setup: 0}", "test");
  EXPECT_EQ(price(load(0, in_bank(0), 480), slow), 128);
  EXPECT_EQ(price(load(0, in_bank(0), 320), reference_with("dram_burst_cycles: 2.5")), 25);
}

std::vector<int64_t> ends(const Queue& queue, const Hardware& hardware) {
  std::vector<int64_t> cycles;
  for (const Interval& when : time_queue(queue, hardware).entries) cycles.push_back(when.end);
  return cycles;
}

TEST(Timing, SharesDramFromMomentToMoment) {
  const Queue queue =
      queue_of({load(0, in_bank(0), 6400), load(0, in_bank(1), 3200), load(0, in_bank(2), 3200)});
  EXPECT_THAT(ends(queue, edge_hardware()), ElementsAre(240, 190, 190));
  EXPECT_THAT(ends(queue, parse_hardware("contention: fifo", "test")), ElementsAre(140, 190, 240));
  EXPECT_THAT(ends(queue, parse_hardware("max_in_flight: 2", "test")), ElementsAre(200, 140, 240));
}

TEST(Timing, ChargesTransfersThatMeetInABank) {
  const Hardware two = reference_with("num_dma: 2");
  EXPECT_EQ(time_queue(queue_of({load(0, in_bank(0), 32), load(0, in_bank(0, 32), 32)}), two)
                .entries[0]
                .end,
            12);
  EXPECT_EQ(
      time_queue(queue_of({load(0, in_bank(0), 32), load(0, in_bank(1), 32)}), two).entries[0].end,
      16);
}

TEST(Timing, KeepsWeightsInTheArrayUntilOthersEnter) {
  Entry more = gemm(10, 64, 64);
  std::get<Product>(more.command).same_weights = true;
  const Queue queue = queue_of({gemm(10, 64, 64), more, gemm(15, 64, 64, Type::kInt4), more});
  EXPECT_THAT(ends(queue, load_hardware("systolic-ws")), ElementsAre(200, 210, 410, 610));
}

TEST(Timing, MakesCommandsThatShareABankWait) {
  const auto relu = [](int32_t from, int32_t to, int32_t ve) {
    return entry_of(Opcode::kRelu, Vector{.shape = {7040}, .in = in_bank(from), .out = in_bank(to)},
                    {}, ve);
  };
  const Hardware narrow = parse_hardware("bank_bytes_per_cycle: 64", "test");
  EXPECT_THAT(ends(queue_of({relu(0, 1, 0), relu(2, 3, 1)}), narrow), ElementsAre(112, 112));
  const Timeline shared = time_queue(queue_of({relu(0, 1, 0), relu(0, 3, 1)}), narrow);
  EXPECT_EQ(shared.cycles, 220);
  EXPECT_EQ(shared.bank_conflict_cycles, 220 - 112);
}

TEST(Timing, TakesFileOrderAsAPriorityOnly) {
  const Queue queue =
      queue_of({load(0, in_bank(0), 64), gemm(1, 64, 64, Type::kInt8, {0}), gemm(8, 64, 64),
                gemm(2, 64, 64), gemm(1, 64, 64, Type::kInt8, {}, 1)});
  EXPECT_THAT(ends(queue, edge_hardware()), ElementsAre(41, 54, 20, 34, 13));
}

TEST(Timing, TracesTheCriticalPathThroughDependenciesAndEngines) {
  const Queue queue =
      queue_of({gemm(29, 64, 64, Type::kInt8, {}, 1), load(0, in_bank(0), 64),
                gemm(1, 64, 64, Type::kInt8, {1}), gemm(1, 64, 64, Type::kInt8, {1})});
  EXPECT_THAT(critical_path(queue, time_queue(queue, edge_hardware())), ElementsAre(3, 2, 1));
}

TEST(Timing, HoldsEverythingBehindABarrier) {
  const Queue queue = queue_of({load(0, in_bank(0), 64), load(0, in_bank(1), 6400), barrier({0}),
                                barrier({}), gemm(1, 64, 64)});
  EXPECT_THAT(ends(queue, edge_hardware()), ElementsAre(42, 141, 42, 42, 55));
}

TEST(Timing, CutsChunksToTheContext) {
  Queue queue;
  for (const int32_t start : {0, 16}) {
    const CacheTransfer chunk{.t_max = 32,
                              .head_dim = 64,
                              .t_start = start,
                              .t_len = 16,
                              .d_len = 64,
                              .spm = in_bank(start / 16)};
    queue.entries.push_back(
        {.opcode = Opcode::kKvLoad, .command = chunk, .head = 0, .chunk_start = start});
  }
  EXPECT_EQ(time_queue(queue, edge_hardware(), {4, 1}).cycles, 40 + 5);
  EXPECT_EQ(time_queue(queue, edge_hardware(), {15, 1}).entries[1].end, 0);
  EXPECT_EQ(time_queue(queue, edge_hardware(), {19, 1}).cycles, 40 + 20);
}

}  // namespace
}  // namespace sluice::cmdq
