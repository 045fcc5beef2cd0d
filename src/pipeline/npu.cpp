#include "sluice/npu.h"

#include "npu/dump.h"
#include "npu/lost_slices.h"
#include "pipeline/npu_workload.h"
#include "support/log.h"

namespace sluice::npu {

CmdqArtifact OfflineCompiler::compile(const Source& model, const Source& hw_config,
                                      const Source& qconfig, const CompileOptions& options) {
  const cmdq::Hardware hardware = hw_config.is_in_memory()
                                      ? cmdq::parse_hardware(hw_config.text(), "hw_config")
                                      : cmdq::load_hardware(hw_config.text());
  const QConfig widths = qconfig.is_in_memory() ? parse_qconfig(qconfig.text(), "qconfig")
                                                : load_qconfig(qconfig.text());
  const Effort effort = effort_of(options);
  const Workload workload = load_workload(model, options);
  const auto result =
      std::make_shared<Compilation>(npu::compile(workload, hardware, widths, effort));
  for (const std::string& message : find_lost_slices(workload, result->program))
    log::warn("{}", message);
  return CmdqArtifact(result);
}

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
  cmdq::save_program(compilation_->program, folder,
                     dump ? compilation_->dumps() : std::map<std::string, std::string>());
}

}  // namespace sluice::npu
