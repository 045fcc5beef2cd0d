#include "cmdq/checker/checker.h"

#include <bitset>
#include <random>

#include "cmdq/format/access.h"
#include "queues.h"

namespace sluice::cmdq {
namespace {

std::string verdict(const Queue& queue) {
  return refusal([&] { check(queue, edge_hardware()); });
}

TEST(Checker, NamesBothEntriesOfEachKindOfHazard) {
  EXPECT_THAT(verdict(queue_of({load(0, in_bank(3), 64), store(64, in_bank(3, 63), 8)})),
              AllOf(HasSubstr("read-after-write"), HasSubstr("entry 0 "), HasSubstr("entry 1 "),
                    HasSubstr("bank 3 at offset 63")));
  EXPECT_THAT(verdict(queue_of({load(0, in_bank(0), 64), store(8, in_bank(1), 8)})),
              AllOf(HasSubstr("write-after-read"), HasSubstr("DRAM address 8")));
  EXPECT_THAT(verdict(queue_of({load(0, in_bank(0), 64), load(0, in_bank(0), 1)})),
              HasSubstr("write-after-write"));
}

TEST(Checker, FollowsChainsBarriersAndLaterIds) {
  const Entry first = load(0, in_bank(0), 64);
  EXPECT_EQ(verdict(queue_of(
                {first, entry_of(Opcode::kNop, Control{}, {0}), store(64, in_bank(0), 8, {1})})),
            "");
  EXPECT_EQ(verdict(queue_of({first, barrier({0}), barrier({}), store(64, in_bank(0), 8)})), "");
  EXPECT_NE(verdict(queue_of({first, barrier({}), store(64, in_bank(0), 8)})), "");
  EXPECT_EQ(verdict(queue_of({store(64, in_bank(0), 8, {1}), first})), "");
}

TEST(Checker, RefusesDependenciesThatCannotBeMet) {
  EXPECT_THAT(verdict(queue_of({load(0, in_bank(0), 1, {7})})),
              HasSubstr("entry 7, which does not exist"));
  EXPECT_THAT(verdict(queue_of({load(0, in_bank(0), 1, {0})})), HasSubstr("itself"));
  EXPECT_THAT(verdict(queue_of({load(0, in_bank(0), 1, {1}), load(0, in_bank(1), 1, {0})})),
              HasSubstr("never start"));
  EXPECT_THAT(verdict(queue_of({barrier({1}), load(0, in_bank(1), 1)})),
              HasSubstr("behind a BARRIER"));
}

TEST(Checker, LetsViewsInterleave) {
  const auto columns = [](int64_t first) {
    return entry_of(Opcode::kStore, Transfer{.shape = {4, 8},
                                             .dram = in_bank(kDram, first, Type::kInt8, {16, 1}),
                                             .spm = in_bank(0)});
  };
  EXPECT_EQ(verdict(queue_of({columns(0), columns(8)})), "");
  EXPECT_THAT(verdict(queue_of({columns(0), columns(9)})), HasSubstr("DRAM address 16"));
}

TEST(Checker, OrdersAnAppendWithEveryLoadThatItMayReach) {
  CacheTransfer cache{
      .t_max = 32, .head_dim = 8, .t_len = 1, .d_len = 8, .spm = in_bank(0), .at_position = true};
  const Entry append{.opcode = Opcode::kKvStore, .command = cache, .head = 0};
  cache = {.t_max = 32, .head_dim = 8, .t_start = 16, .t_len = 16, .d_len = 8, .spm = in_bank(1)};
  Queue queue = queue_of(
      {append, {.opcode = Opcode::kKvLoad, .command = cache, .head = 0, .chunk_start = 16}});
  queue.max_position = 15;
  EXPECT_EQ(verdict(queue), "");
  queue.max_position = 31;
  EXPECT_THAT(verdict(queue), HasSubstr("read-after-write"));
  queue.entries[1].head = 1;
  EXPECT_EQ(verdict(queue), "");
}

TEST(Checker, AppliesTheRulesOfEachCommand) {
  const auto product = [](const auto& change, int32_t te = 0) {
    Product command{4, 4, 4, in_bank(0), in_bank(1), in_bank(2)};
    change(command);
    return verdict(queue_of({entry_of(Opcode::kGemm, command, {}, te)}));
  };
  EXPECT_EQ(product([](Product&) {}), "");
  EXPECT_THAT(product([](Product&) {}, 2), HasSubstr("te_id is 2"));
  EXPECT_THAT(product([](Product& p) { p.k = 0; }), HasSubstr("k is 0"));
  EXPECT_THAT(product([](Product& p) { p.wgt.bank = 8; }), HasSubstr("wgt_bank is 8"));
  EXPECT_THAT(product([](Product& p) { p.ofm.offset = 262144 - 15; }),
              HasSubstr("ofm takes bytes"));
  EXPECT_THAT(product([](Product& p) { p.ifm.offset = -1; }), HasSubstr("negative"));
  EXPECT_THAT(product([](Product& p) { p.ifm.type = Type::kInt2; }),
              HasSubstr("qbits_activation is 2"));
  EXPECT_THAT(product([](Product& p) { p.wgt.type = Type::kInt32; }),
              HasSubstr("qbits_weight is 32"));
  EXPECT_THAT(product([](Product& p) { p.ofm = in_bank(2, 2, Type::kInt32); }),
              HasSubstr("not aligned"));
  EXPECT_THAT(product([](Product& p) { p.ofm = in_bank(0, 15); }), HasSubstr("ofm overlaps ifm"));
  EXPECT_THAT(product([](Product& p) { p.ofm.strides = {0, 1}; }), HasSubstr("twice"));
  EXPECT_THAT(product([](Product& p) { p.ifm.strides = {1, 4}; }), HasSubstr("contiguous"));
  EXPECT_THAT(product([](Product& p) { p.ifm.strides = {4}; }), HasSubstr("1 strides for 2"));
}

// The definition, with no cleverness: every pair of entries, byte by byte.
bool has_race(const Queue& queue) {
  using Bytes = std::bitset<3 * 512>;
  std::vector<Bytes> reads, writes;
  std::vector<std::bitset<1024>> ancestors;
  for (const Entry& entry : queue.entries) {
    Bytes read, written;
    for (const Access& access : accesses_of(entry)) {
      const Operand& view = access.operand;
      for (int64_t i = 0; i < access.shape.product(); ++i) {
        const int64_t byte = view.offset + i / access.shape[1] * view.strides[0] +
                             i % access.shape[1] * view.strides[1];
        (access.writes ? written : read).set(512 * (view.bank == kDram ? 2 : view.bank) + byte);
      }
    }
    std::bitset<1024> before;
    for (const EntryId dep : entry.deps) (before |= ancestors[dep]).set(dep);
    for (size_t other = 0; other < reads.size(); ++other)
      if (!before[other] && (((read | written) & writes[other]) | (written & reads[other])).any())
        return true;
    reads.push_back(read);
    writes.push_back(written);
    ancestors.push_back(before);
  }
  return false;
}

TEST(Checker, AgreesWithBruteForceOnRandomQueues) {
  std::mt19937 random(1);
  const auto below = [&](int64_t limit) { return int64_t(random() % limit); };
  int races = 0;
  for (int round = 0; round < 400; ++round) {
    Queue queue;
    for (EntryId id = 0, count = 2 + below(14); id < count; ++id) {
      const Dims shape{1 + below(4), 1 + below(4)};
      const auto view = [&](int32_t bank) {
        return in_bank(bank, below(60), Type::kInt8, {4 + below(12), 1});
      };
      Entry entry = entry_of(below(2) ? Opcode::kLoad : Opcode::kStore,
                             Transfer{.shape = shape, .dram = view(kDram), .spm = view(below(2))});
      for (EntryId dep = 0; dep < id; ++dep)
        if (below(2)) entry.deps.push_back(dep);
      queue.entries.push_back(entry);
    }
    races += has_race(queue);
    ASSERT_EQ(!verdict(queue).empty(), has_race(queue)) << to_json(queue);
  }
  EXPECT_TRUE(races > 80 && races < 320) << races;
}

TEST(Checker, FindsOneMissingEdgeAmongManyIndependentChains) {
  // No spine serves these, and there are more sources than one sweep takes.
  constexpr int kChains = 700;
  Queue queue;
  for (int i = 0; i < kChains; ++i) queue.entries.push_back(load(0, in_bank(0, i), 1));
  for (int i = 0; i < kChains; ++i) queue.entries.push_back(entry_of(Opcode::kNop, Control{}, {i}));
  for (int i = 0; i < kChains; ++i)
    queue.entries.push_back(store(1 + i, in_bank(0, i), 1, {kChains + i}));
  EXPECT_EQ(verdict(queue), "");
  queue.entries[kChains + 600].deps = {599};
  EXPECT_THAT(verdict(queue), AllOf(HasSubstr("entry 600 "), HasSubstr("entry 2000 ")));
}

TEST(Checker, KeepsAProgramInsideItsDram) {
  Program program{.main = {queue_of({load(60, in_bank(0), 8)})}, .dram_bytes = 64};
  EXPECT_THAT(refusal([&] { check(program); }), HasSubstr("past the program's 64 bytes"));
  program.dram_bytes = 68;
  program.main.outputs.push_back({"y", "float32", {69}});
  EXPECT_THAT(refusal([&] { check(program); }), HasSubstr("'y' lies past"));
}

}  // namespace
}  // namespace sluice::cmdq
