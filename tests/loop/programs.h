#pragma once

#include <memory>
#include <string>
#include <vector>

#include "pipeline/compile.h"

// Graphs that every code generator must get right, with the reference interpreter as the judge.
namespace sluice::testing {

struct TestProgram {
  std::string name;
  graph::Graph (*build)();
};

// Between them they have every form of kernel.
const std::vector<TestProgram>& test_programs();
// Views, broadcasts, arithmetic and reductions. Half of the seeds give it a symbolic size.
graph::Graph random_program(unsigned seed);

// On random inputs. A symbolic graph runs with its hints and then with larger sizes.
// `slack` multiplies the tolerance of the outputs' types.
void expect_matches_interpreter(graph::Graph graph, const std::shared_ptr<runtime::Device>& device,
                                const std::shared_ptr<runtime::Library>& library = nullptr,
                                Matmuls matmuls = Matmuls::kLibrary, double slack = 1);

}  // namespace sluice::testing
