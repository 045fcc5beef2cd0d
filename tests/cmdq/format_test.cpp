#include <filesystem>
#include <random>

#include "cmdq/format/program.h"
#include "queues.h"
#include "support/files.h"
#include "support/json.h"

namespace sluice::cmdq {
namespace {

namespace fs = std::filesystem;

// Every kind of command, with every field away from its default.
Queue every_field() {
  int32_t count = 0;
  const auto some = [&](Type type = Type::kInt4) {
    ++count;
    return Operand{count, 8 * count, type, {count, 1}, 0.1f * count, -count, count};
  };
  const Window window{2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Operand dram = some();
  dram.bank = kDram;
  Product product{1, 2, 3, some(Type::kFloat16), some(), some(), some(), some(), some(), some()};
  std::tie(product.group_size, product.alpha, product.clamp) = std::tuple(4, 1e-20f, Clamp{-1, 6});
  product.same_weights = true;
  product.useful_k = 2;
  product.row_scales = some();
  Vector vector{{2, 3, 4}, some(), some(), some(), some(), some(), some(), 2, -INFINITY, 3, {0, 1}};
  vector.window = window;
  vector.causal_offset = 0;
  vector.causal_window = 5;
  vector.at_position = vector.first = vector.interleaved = true;
  const Transfer gather{Role::kEmbedding, {2, 3}, dram, some(), some(Type::kInt32), 9, 8};
  const CacheTransfer store{Role::kV, 1, 2, 3, 4, 5, 6, 7, some(), true, 8};
  Queue queue = queue_of({
      barrier({1, 2}),
      entry_of(Opcode::kGather, gather, {0}),
      {.opcode = Opcode::kKvStore, .command = store, .head = 3},
      {Opcode::kQkt, /*layer=*/1, /*unit=*/1, {}, product, /*tile=*/5, -1, /*chunk_start=*/0},
      entry_of(Opcode::kDepthwise, vector),
      entry_of(Opcode::kIm2col, Move{{1, 2, 3}, some(), some(), window, 0.3f}),
      entry_of(Opcode::kHostCall,
               HostCall{"scatter", "sum", {-1, 1}, {{"x", "int64", {2}}}, {{"y", "bool", {}}}}),
  });
  queue.graph_name = "a \"model\"\n";
  queue.layers = {{"unused"}, {"</script>é", "GEMM", 1, 2, 3, 0.5, 4, 16, 0.25, 0.125}};
  queue.tokens = queue.max_position = queue.qbits_kv = 4;
  return queue;
}

TEST(Format, RoundTripsEveryField) {
  EXPECT_EQ(parse_queue(to_json(every_field()), "test"), every_field());
}

TEST(Hardware, RoundTripsAndStartsFromAPreset) {
  EXPECT_EQ(parse_hardware(json_text(hardware_json(reference_hardware())), "test"),
            reference_hardware());
  Hardware expected = edge_hardware();
  expected.name = "custom";
  expected.num_te = 4;
  expected.spm.bank_size_bytes = 65536;
  expected.te.weight_factor.values[1] = 2;
  expected.widths.kv = {4, 8};
  EXPECT_EQ(parse_hardware("num_te: 4\nspm: {bank_size_bytes: 65_536}\nte:\n  weight_factor: {4: "
                           "2}\nwidths: {kv: [4, 8]}",
                           "test"),
            expected);
}

TEST(Hardware, NamesWhatIsWrong) {
  const auto complaint = [](const char* text) {
    return refusal([&] { parse_hardware(text, "hw.yaml"); });
  };
  EXPECT_EQ(complaint("spm: {num_bank: 4}"),
            "hw.yaml: spm: unknown key 'num_bank' (did you mean 'num_banks'?)");
  EXPECT_THAT(complaint("num_te: 0"), HasSubstr("num_te: expected a number from 1"));
  EXPECT_THAT(complaint("num_te:"), HasSubstr("num_te: expected a whole number, not nothing"));
  EXPECT_THAT(complaint("widths: {weight: [3]}"), HasSubstr("widths.weight[0]: 3 is not one of"));
  EXPECT_THAT(complaint("{lanes: 8, ve: {lanes: 16}}"), HasSubstr("under 've' too"));
  EXPECT_THAT(complaint("{version: 2, novelty: 1}"), HasSubstr("newer"));
}

TEST(Hardware, TakesItsPeakRateFromItsArrayUnlessOneIsGiven) {
  const auto rate = [](const char* text) {
    return parse_hardware(text, "test").te.macs_per_cycle_base;
  };
  EXPECT_EQ(rate("{array_k: 16, array_n: 16}"), 256);
  EXPECT_EQ(rate("{array_k: 16, te: {macs_per_cycle_base: 100.5}}"), 100.5);
  EXPECT_EQ(rate("{base: reference}"), 4096);
  Hardware hardware = edge_hardware();
  set_hardware_key(hardware, "array_n", "32");
  EXPECT_EQ(hardware.te.macs_per_cycle_base, 2048);
}

TEST(Hardware, SetsOneKey) {
  Hardware hardware;
  set_hardware_key(hardware, "dma.t_setup", "1e2");
  set_hardware_key(hardware, "rule", "SUM");
  EXPECT_EQ(hardware.dma.t_setup, 100);
  EXPECT_EQ(hardware.dma.rule, DmaRule::kSum);
  EXPECT_THAT(refusal([&] { set_hardware_key(hardware, "weight", "4"); }), HasSubstr("unknown"));
  EXPECT_THAT(refusal([&] { set_hardware_key(hardware, "lane", "1"); }), HasSubstr("'lanes'"));
}

class Folder : public testing::Test {
 protected:
  Folder() {
    program_.main = {every_field(), {{"x", "int64", {1, 2}}}, {{"y", "float32", {}}}};
    program_.decoder = Decoder{program_.main, 8, 100, "ids", "positions", "last", "y"};
    program_.constants = {std::byte{1}, std::byte{0}};
    program_.dram_bytes = int64_t{1} << 40;
    program_.why_no_values = "no calibration";
    program_.epilogue = Epilogue{"a model", {"y"}};
    program_.decoder->batch = 2;
    save_program(program_, folder_, {{"ir.json", "{}"}});
  }
  ~Folder() override { fs::remove_all(folder_); }

  Program program_;
  fs::path folder_ =
      fs::temp_directory_path() / ("sluice-folder-" + std::to_string(std::random_device()()));
};

TEST_F(Folder, RoundTrips) { EXPECT_EQ(load_program(folder_), program_); }

TEST_F(Folder, DropsAnEarlierProgramsFilesAndKeepsTheUsers) {
  write_file_atomically(folder_ / "notes.txt", "mine");
  program_.decoder.reset();
  program_.epilogue.reset();
  save_program(program_, folder_);
  std::vector<std::string> names;
  for (const auto& file : fs::directory_iterator(folder_)) names.push_back(file.path().filename());
  EXPECT_THAT(names, testing::UnorderedElementsAre("cmdq.json", "constants.bin", "hardware.json",
                                                   "notes.txt", "program.json"));
}

TEST_F(Folder, SurvivesAFailedSave) {
  EXPECT_NE(refusal([&] { save_program({}, folder_, {{"no/such/folder", ""}}); }), "");
  EXPECT_EQ(load_program(folder_), program_);
}

TEST_F(Folder, RefusesAnyFileOfAnotherProgram) {
  Program other = program_;
  other.main.queue.entries[3].unit = 0;
  other.decoder->decode.queue.tokens = 1;
  other.constants[1] = std::byte{2};
  other.hardware.num_te = 3;
  save_program(other, folder_ / "other");
  for (const std::string name :
       {"cmdq.json", "decode.json", "constants.bin", "hardware.json", "program.json"}) {
    fs::copy(folder_ / "other" / name, folder_ / name, fs::copy_options::overwrite_existing);
    EXPECT_THAT(refusal([&] { load_program(folder_); }), HasSubstr("mixes two programs")) << name;
    save_program(program_, folder_);
  }
}

TEST_F(Folder, TakesAFileThatIsEditedOnPurpose) {
  std::string queue = read_file(folder_ / "cmdq.json", 1 << 20);
  write_file_atomically(folder_ / "cmdq.json", queue.replace(queue.find("unused"), 6, "edited"));
  write_file_atomically(folder_ / "hardware.json", R"({"num_te": 7})");
  const Program edited = load_program(folder_);
  EXPECT_EQ(edited.main.queue.layers[0].name, "edited");
  EXPECT_EQ(edited.hardware.num_te, 7);
}

TEST_F(Folder, RefusesShortConstantsAndANewerVersion) {
  write_file_atomically(folder_ / "constants.bin", "x");
  EXPECT_THAT(refusal([&] { load_program(folder_); }), HasSubstr("constants.bin has 1 bytes"));
  write_file_atomically(folder_ / "program.json", R"({"version": 3})");
  EXPECT_THAT(refusal([&] { load_program(folder_); }), HasSubstr("newer"));
}

}  // namespace
}  // namespace sluice::cmdq
