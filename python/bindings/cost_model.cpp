// The rules by which the scheduler cuts work, for sluice/slicing.py.

#include "gpu/cost_model.h"

#include "module.h"

namespace sluice::python {
namespace {

const Submodule kCostModelModule("cost_model", [](nb::module_& m) {
  m.attr("MATMUL_FLOPS") = gpu::kMatmulFlops;
  m.attr("ATTENTION_FLOPS") = gpu::kAttentionFlops;
  m.attr("SECONDS_PER_DEPTH") = gpu::kSecondsPerDepth;
  m.attr("SLICES_LEFT_WHOLE") = SLUICE_SLICES_LEFT_WHOLE;
  m.def("for_element_size", gpu::for_element_size);
  m.def("is_worth_cutting", gpu::is_worth_cutting);
  m.def("estimate", [](double flops, double bytes, double flops_per_sm, int sm_count) {
    return gpu::estimate({flops, bytes}, flops_per_sm, sm_count);
  });
});

}  // namespace
}  // namespace sluice::python
