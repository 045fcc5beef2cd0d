#include "cli/compile_flags.h"
#include "cli/tensor_files.h"
#include "support/error.h"
#include "support/json.h"

namespace sluice::cli {
namespace {

struct CompareFlags : CompileFlags {
  std::string folder;
  std::vector<std::string> inputs;
  bool json = false;
};

void print_deviations(const Json& rows, std::string_view heading) {
  fmt::print("{:>9} {:>9} {:>9}  {:<6} {:<7} {}\n", "cosine", "error", "largest", "type", "widths",
             heading);
  for (const Json& row : rows) {
    const auto number = [&](const char* key) {
      return row[key].is_number() ? row[key].get<double>() : NAN;
    };
    std::string widths;
    if (row.value("qbits_weight", Json()).is_number())
      widths = fmt::format("W{}A{}", number("qbits_weight"), number("qbits_activation"));
    fmt::print("{:9.6f} {:8.3f}% {:9.3g}  {:<6} {:<7} {}\n", number("cosine"),
               100 * number("relative_error"), number("largest_error"),
               row["dtype"].get<std::string>(), widths, row["name"].get<std::string>());
  }
}

int compare_with_floats(const CompareFlags& flags) {
  const std::string text = npu::OfflineCompiler::compare(
      flags.folder, flags.model, read_tensors("--input", flags.inputs), flags.options());
  if (flags.json) {
    fmt::print("{}\n", text);
    return 0;
  }
  const Json result = Json::parse(text);
  print_deviations(result["layers"], "layer");
  fmt::print("\n");
  print_deviations(result["outputs"], "output");
  return 0;
}

const Command kCompare(
    "compare", "Measure a compiled NPU model's error against the float model, layer by layer",
    [](Flags& flags) -> Action {
      const auto given = std::make_shared<CompareFlags>();
      flags.required("DIR", given->folder, "A folder from `sluice compile --target npu`");
      flags.required("MODEL", given->model, "The model that it was compiled from");
      flags.repeated("--input", given->inputs,
                     "NAME=x.npy, for each input: one value, or samples along the first axis");
      flags.repeated("--const", given->constants, "As it was given to `sluice compile`");
      flags.repeated("--dim", given->dims, "A size that the folder's inputs don't show");
      flags.toggle("--json", given->json, "Print the figures as one JSON object");
      return [given] { return compare_with_floats(*given); };
    });

}  // namespace
}  // namespace sluice::cli
