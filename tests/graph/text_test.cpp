// passes/NAME.txt holds the cases of one pass. A case is a line "== title", a graph, a line "--"
// and the graph that the pass must give.
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "graph/pass_manager.h"
#include "graph/transform.h"
#include "parser.h"
#include "support/error.h"

namespace sluice::graph {
namespace {

struct TextCase {
  std::string title, before, after;
};

std::vector<TextCase> cases_of(const std::string& pass) {
  std::ifstream file(std::filesystem::path(SLUICE_PASS_CASES) / (pass + ".txt"));
  std::vector<TextCase> cases;
  std::string* text = nullptr;
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("== ")) {
      text = &cases.emplace_back(TextCase{line.substr(3)}).before;
    } else if (line == "--") {
      text = &cases.back().after;
    } else if (text && !line.empty()) {
      *text += line + '\n';
    }
  }
  return cases;
}

Graph after_pass(const std::string& pass, Graph graph) {
  if (pass == "decompose") return decompose(graph);
  PassManager only{pass_names()};
  std::erase(only.disabled, pass);
  if (pass == "constant_folding") std::erase(only.disabled, "dce");  // Of what it has folded.
  optimize(graph, only);
  optimize_for_gpu(graph, only);
  return graph;
}

using PassText = testing::TestWithParam<std::string>;

TEST_P(PassText, GivesWhatItsCasesSay) {
  const std::vector<TextCase> cases = cases_of(GetParam());
  EXPECT_FALSE(cases.empty()) << "every pass needs a case";
  for (const auto& [title, before, after] : cases) {
    SCOPED_TRACE(title);
    EXPECT_EQ(to_string(parse_graph(before)), before);
    const Graph result = after_pass(GetParam(), parse_graph(before));
    verify(result);
    EXPECT_TRUE(to_string(result) == after) << "it gave:\n" << to_string(result);
  }
}

INSTANTIATE_TEST_SUITE_P(Named, PassText, testing::ValuesIn(pass_names()),
                         [](const auto& test) { return test.param; });
INSTANTIATE_TEST_SUITE_P(Always, PassText, testing::Values("decompose"),
                         [](const auto& test) { return test.param; });

TEST(GraphText, EveryKindOfAttributeIsReadBack) {
  const std::string text = R"(symbol s0  # batch
%0 = input(index=0, strides=[64, 16, 4, 1]) : float32[s0, 4, 4, 4]  # images, as (N, C, H, W)
%1 = slice(%0, starts=[floor_div(s0, 2), 0, 3, 0], steps=[1, 1, -1, 1]) : float32[min(s0, 3), 4, 4, 4]
%2 = unfold(%0, axis=3, step=2, dilation=1) : float32[s0, 4, 4, 2, 2]
%3 = pad(%0, before=[s0, 0, 0, 0], value=-inf) : float32[2*s0 + 1, 4, 4, 4]
%4 = scan(%0, prod, axes=[1]) : float32[s0, 4, 4, 4]
%5 = iota(axis=1) : int64[s0, 4, 4, 4]
%6 = scatter(%0, %4, %5, follows=[0, -1, 2, 3], max) : float32[s0, 4, 4, 4]
%7 = attention(%0, %4, %6, scale=0.5, causal) : float32[s0, 4, 4, 4]
%8 = avg_pool(%7, kernel=[2, 2], strides=[2, 2], dilations=[1, 1], padding=[0, 0][0, 0], groups=1, ceil_mode, count_padding) : float32[s0, 4, 2, 2]
%9 = constant([1, 0.5, -2, 3]) : float32[4]
%10 = rms_norm(%0, %9, axis=3, epsilon=1e-06) : float32[s0, 4, 4, 4]
%11 = full(s0 - 1) : int8[4]
%12 = quantize(%0, %9, %11, axis=1, block_size=0, bits=4) : int8[s0, 4, 4, 4]
%13 = call(%9, %0, lib.put.default, sizes=[s0*s0], has_effects, result 0 is operand 1)
%14 = result(%13, index=0, strides=[64, 16, 4, 1]) : float32[s0, 4, 4, 4]
output %14, strides=[64, 16, 4, 1], overwrites input 0  # images
)";
  EXPECT_EQ(to_string(parse_graph(text)), text);
}

TEST(GraphText, AMistakeNamesItsLine) {
  const auto parse = [] { parse_graph("%0 = full(1.0) : float32[]\n%1 = frob(%0) : float32[]"); };
  EXPECT_THAT(parse, testing::ThrowsMessage<InputError>(
                         testing::HasSubstr("line 2: expected an op at 'frob")));
}

}  // namespace
}  // namespace sluice::graph
