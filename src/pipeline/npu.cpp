#include "sluice/npu.h"

#include "cmdq/checker/checker.h"
#include "npu/accuracy/lost_slices.h"
#include "npu/accuracy/mixed_precision.h"
#include "npu/dump.h"
#include "pipeline/npu_workload.h"
#include "stablehlo/writer.h"
#include "support/error.h"
#include "support/json.h"
#include "support/log.h"

namespace sluice::npu {
namespace {

Json rows_json(const std::vector<Comparison::Row>& rows) {
  Json list = Json::array();
  for (const auto& [port, layer, deviation] : rows) {
    Json& item = list.emplace_back(Json{{"name", layer ? layer->name : port.name},
                                        {"cosine", deviation.cosine()},
                                        {"relative_error", deviation.relative_error()},
                                        {"largest_error", deviation.largest_error()},
                                        {"dtype", cmdq::name_of(port.data.type)}});
    if (!layer) continue;
    item.update({{"op_type", layer->op_type},
                 {"qbits_weight", layer->weight_error ? Json(layer->qbits_weight) : Json()},
                 {"qbits_activation", layer->qbits_activation}});
  }
  return list;
}

// The options that give the model the sizes of the program.
CompileOptions sized_like(const cmdq::Program& program, const CompileOptions& given) {
  CompileOptions options{.dims = given.dims, .constants = given.constants};
  for (const cmdq::Port& port : program.main.inputs) options.shapes[port.name] = port.shape;
  if (const auto& decoder = program.decoder) {
    options.shapes.erase(decoder->position_ids);
    options.shapes.erase(decoder->last_index);
    options.context = decoder->max_tokens;
    options.prefill = program.main.queue.tokens;
  }
  return options;
}

}  // namespace

CmdqArtifact OfflineCompiler::compile(const Source& model, const Source& hw_config,
                                      const Source& qconfig, const CompileOptions& options) {
  const cmdq::Hardware hardware = hw_config.is_in_memory()
                                      ? cmdq::parse_hardware(hw_config.text(), "hw_config")
                                      : cmdq::load_hardware(hw_config.text());
  QConfig widths = qconfig.is_in_memory() ? parse_qconfig(qconfig.text(), "qconfig")
                                          : load_qconfig(qconfig.text());
  Effort effort = effort_of(options);
  effort.probes = true;
  Workload workload = load_workload(model, options, widths.has_narrow_weights());
  if (options.min_cosine)
    widths = widen_until(*options.min_cosine, workload, hardware, widths, options.calibration);

  const auto result =
      std::make_shared<Compilation>(npu::compile(workload, hardware, widths, effort));
  if (options.min_cosine) result->found_qconfig = to_json(widths);
  for (const std::string& message : find_lost_slices(workload, result->program))
    log::warn("{}", message);
  workload.calibration = {};
  result->workload = std::make_shared<Workload>(std::move(workload));
  return CmdqArtifact(result);
}

std::string OfflineCompiler::compare(const std::filesystem::path& folder, const Source& model,
                                     const Samples& inputs, const CompileOptions& options) {
  cmdq::Program program = cmdq::load_program(folder, cmdq::Constants::kLoadWithProbe);
  if (!program.why_no_values.empty()) fail("{}", program.why_no_values);
  cmdq::check(program);
  if (!program.probe)
    log::warn("{} has no probe.json: compile it again to see its layers", folder.string());
  Samples samples = inputs;
  for (auto& [name, given] : samples) {
    if (given.rank() == 0) given = given.reshape({1});
    if (!std::ranges::count(program.main.inputs, name, &cmdq::Port::name))
      fail("{} has no input '{}'", folder.string(), name);
  }
  const Workload workload = load_workload(model, sized_like(program, options));
  const Comparison comparison = npu::compare(std::move(program), workload, samples);
  return json_text(
      Json{{"layers", rows_json(comparison.layers)}, {"outputs", rows_json(comparison.outputs)}});
}

std::string CmdqArtifact::found_qconfig() const { return compilation_->found_qconfig; }

std::string CmdqArtifact::cmdq() const { return cmdq::to_json(compilation_->program.main.queue); }

std::string CmdqArtifact::ir() const { return dump_ir(compilation_->stages[0].ir); }

std::string CmdqArtifact::tile_graph() const {
  return dump_tile_graph(compilation_->stages[0].ir, compilation_->stages[0].plan.tiles);
}

std::string CmdqArtifact::spm_allocation() const {
  return dump_allocation(compilation_->stages[0].ir, compilation_->stages[0].plan);
}

std::string CmdqArtifact::schedule() const {
  return dump_schedule(compilation_->stages[0].ir, compilation_->stages[0].plan);
}

bool CmdqArtifact::computes_values() const { return compilation_->program.why_no_values.empty(); }

void CmdqArtifact::save(const std::filesystem::path& folder, bool dump) const {
  auto extra = dump ? compilation_->dumps() : std::map<std::string, std::string>();
  if (const Workload* workload = compilation_->workload.get(); dump && workload) {
    const TraitsByName traits = workload->decoding ? workload->decoding->traits : TraitsByName();
    extra["graph.mlir"] = stablehlo::write(spell_out_traits(workload->graph, traits));
  }
  if (!found_qconfig().empty()) extra["qconfig.json"] = found_qconfig();
  cmdq::save_program(compilation_->program, folder, extra);
}

}  // namespace sluice::npu
