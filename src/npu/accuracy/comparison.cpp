#include "npu/accuracy/comparison.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "cmdq/checker/checker.h"
#include "npu/import/positions.h"
#include "support/error.h"
#include "support/progress.h"

namespace sluice::npu {
namespace {

constexpr std::string_view kInputData = "input data";

cmdq::Program with_probe_as_main(cmdq::Program program) {
  program.main = std::move(program.probe->phase);
  program.dram_bytes = program.probe->dram_bytes;
  program.hardware.dma.dram_capacity_bytes = 0;
  program.decoder.reset();
  return program;
}

bool has_output_like(const cmdq::Phase& phase, const cmdq::Port& port) {
  const auto found = std::ranges::find(phase.outputs, port.name, &cmdq::Port::name);
  return found != phase.outputs.end() && found->shape == port.shape;
}

std::vector<cmdq::NamedTensors> prefills_of(const Workload& workload, const Samples& samples) {
  const DecoderPorts& ports = workload.decoding->ports;
  if (samples.at(ports.token_ids).rank() < 2)
    fail("a decoder is compared on '{}', as samples of some tokens each", ports.token_ids);
  const Ints ids = samples.at(ports.token_ids).to_vector<int64_t>();
  const int64_t length = samples.at(ports.token_ids).shape().back(),
                count = std::ssize(ids) / length;
  const auto tokens = std::ranges::find(workload.graph.inputs(), ports.token_ids,
                                        [](graph::Value x) { return x->name; });
  const Ints shape = graph::evaluate(tokens->shape());
  std::vector<cmdq::NamedTensors> runs(ceil_div(count, shape[0]));
  for (int64_t run = 0; run < std::ssize(runs); ++run) {
    Ints text(product(shape));
    for (int64_t at = 0; at < std::ssize(text); ++at)
      text[at] = ids[(run * shape[0] + at / shape[1]) % count * length + at % shape[1] % length];
    for (const graph::Value input : workload.graph.inputs()) {
      runs[run][input->name] = input == *tokens ? Tensor::of(shape, text)
                               : input->name == kLastIndexPort
                                   ? Tensor::of({1}, Ints{std::min(length, shape[1]) - 1})
                               : is_position_input(input, ports) ? positions_from(0, input)
                                                                 : sample_for(input, samples, run);
    }
  }
  return runs;
}

}  // namespace

void Deviation::add(const Tensor& expected, const Tensor& actual) {
  const Tensor wanted = expected.cast(DType::kFloat32), got = actual.cast(DType::kFloat32);
  const float* next = got.values<float>().data();
  for (const double a : wanted.values<float>()) {
    const double b = *next++;
    if (!std::isfinite(a)) continue;  // A mask, say.
    expected_ += a * a;
    actual_ += b * b;
    both_ += a * b;
    error_ += (a - b) * (a - b);
    largest_ = std::max(largest_, std::abs(a - b));
  }
}

double Deviation::cosine() const {
  if (error_ == 0) return 1;
  const double cosine = both_ / std::sqrt(expected_) / std::sqrt(actual_);
  return std::isfinite(cosine) ? std::min(cosine, 1.) : 0;
}

double Deviation::relative_error() const { return error_ == 0 ? 0 : std::sqrt(error_ / expected_); }

std::vector<cmdq::NamedTensors> inputs_by_run(const Workload& workload, const Samples& samples) {
  for (const graph::Value input : workload.graph.inputs()) {
    const std::string& name = input->name;
    if (workload.decoding &&
        (name == kLastIndexPort || is_position_input(input, workload.decoding->ports)))
      continue;
    if (!samples.contains(name))
      fail("input '{0}' is missing: give --input {0}=x.npy, or the --const that fixed it", name);
    check_samples(name, samples.at(name), input.dtype(), kInputData);
  }
  if (workload.decoding) return prefills_of(workload, samples);
  std::vector<cmdq::NamedTensors> runs(count_runs(workload.graph, samples, kInputData));
  for (int64_t run = 0; run < std::ssize(runs); ++run)
    for (const graph::Value input : workload.graph.inputs())
      runs[run][input->name] = sample_for(input, samples, run);
  return runs;
}

Compilation compile_exactly(const Workload& workload, cmdq::Hardware hardware, bool probes) {
  hardware.dma.dram_capacity_bytes = 0;
  return compile(workload, hardware, load_qconfig("fp32"), {.level = 0, .probes = probes});
}

Comparison compare(cmdq::Program program, const Workload& workload, const Samples& samples) {
  const std::vector<cmdq::NamedTensors> runs = inputs_by_run(workload, samples);
  const cmdq::Program exact =
      with_probe_as_main(compile_exactly(workload, program.hardware, true).program);
  Comparison result;
  for (const cmdq::Port& port : program.main.outputs) {
    if (!has_output_like(exact.main, port))
      fail("the folder was compiled from another model: this one has no output '{}' of shape [{}]",
           port.name, fmt::join(port.shape, ", "));
    result.outputs.push_back({port});
  }

  cmdq::Machine machine(program), exact_machine(exact);
  std::optional<cmdq::Program> probe;
  std::optional<cmdq::Machine> probe_machine;
  if (program.probe) {
    cmdq::check(probe.emplace(with_probe_as_main(program)));
    probe_machine.emplace(*probe);
    const std::vector<cmdq::Layer>& layers = probe->main.queue.layers;
    if (probe->main.outputs.size() != result.outputs.size() + layers.size())
      fail("the folder's probe does not have an output for each of its layers");
    for (size_t i = 0; i < layers.size(); ++i) {
      const cmdq::Port& port = probe->main.outputs[result.outputs.size() + i];
      if (layers[i].op_type != "QUANTIZE" && has_output_like(exact.main, port))
        result.layers.push_back({port, layers[i]});
    }
  }

  Progress progress("comparing", runs.size());
  for (const cmdq::NamedTensors& inputs : runs) {
    const cmdq::NamedTensors expected = exact_machine.run(inputs);
    const auto add = [&](std::vector<Comparison::Row>& rows, const cmdq::NamedTensors& actual) {
      for (Comparison::Row& row : rows)
        row.deviation.add(expected.at(row.port.name), actual.at(row.port.name));
    };
    add(result.outputs, machine.run(inputs));
    if (probe_machine) add(result.layers, probe_machine->run(inputs));
    progress.advance();
  }
  return result;
}

}  // namespace sluice::npu
