#include "cli/compile_flags.h"

#include <algorithm>

#include "cli/tensor_files.h"
#include "support/error.h"
#include "support/npy.h"
#include "support/text.h"

namespace sluice::cli {
namespace {

// The numbers in text such as "1x3x224" or "[1, 2]", or nothing if it holds anything else.
template <class Number>
std::optional<std::vector<Number>> parse_number_list(std::string_view text,
                                                     std::string_view separators) {
  std::vector<Number> numbers;
  for (const std::string_view word : split_words(text, separators)) {
    const std::optional<Number> number = parse_number<Number>(word);
    if (!number) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

std::optional<std::vector<int64_t>> parse_sizes(std::string_view text) {
  const auto sizes = parse_number_list<int64_t>(text, "xX, []()");
  return sizes && std::ranges::all_of(*sizes, [](int64_t size) { return size >= 0; })
             ? sizes
             : std::nullopt;
}

std::optional<int64_t> parse_one_size(std::string_view text) {
  const auto sizes = parse_sizes(text);
  return sizes && sizes->size() == 1 ? std::optional(sizes->front()) : std::nullopt;
}

std::optional<Tensor> parse_constant_value(std::string_view text) {
  if (text.ends_with(".npy")) return read_npy(text);
  if (lowercase(text) == "true") text = "1";
  if (lowercase(text) == "false") text = "0";
  if (const auto whole = parse_number_list<int64_t>(text, ", []"); whole && !whole->empty()) {
    return Tensor::of({std::ssize(*whole)}, *whole);
  }
  const auto reals = parse_number_list<double>(text, ", []");
  return reals && !reals->empty() ? std::optional(Tensor::of({std::ssize(*reals)}, *reals))
                                  : std::nullopt;
}

// The values of a repeated NAME=VALUE flag. A name may hold '='.
template <class T>
std::map<std::string, T> parse_assignments(const char* flag, const char* example,
                                           const std::vector<std::string>& assignments,
                                           std::optional<T> (*parse)(std::string_view)) {
  std::map<std::string, T> values;
  for (const std::string& assignment : assignments) {
    const size_t split = assignment.rfind('=');
    const std::optional<T> value =
        split == assignment.npos ? std::nullopt : parse(assignment.substr(split + 1));
    if (!value) fail("{} takes {}, not '{}'", flag, example, assignment);
    const std::string name = assignment.substr(0, split);
    if (!values.emplace(name, *value).second) fail("{} gives '{}' twice", flag, name);
  }
  return values;
}

}  // namespace

void CompileFlags::declare(Flags& flags) {
  flags.required("MODEL", model, "An .onnx file, or StableHLO as text or bytecode");
  flags.optional("--hw", hardware, "edge, reference, systolic-ws, systolic-os, or a hardware file");
  flags.optional("--qconfig", qconfig, "w8a8, w4a8, fp32, or a QConfig file");
  flags.repeated("--calibrate", calibration,
                 "NAME=samples.npy, for each input; the first axis counts samples");
  flags.choice("--calibration-method", calibration_method, {"mse", "minmax", "percentile"},
               "Where the range of an activation ends");
  flags.repeated("--shape", shapes, "NAME=1x3x224x224: the shape of an input");
  flags.repeated("--dim", dims, "batch=1: a size that the model names");
  flags.repeated("--const", constants,
                 "NAME=VALUE: fix an input at a number, a list or a .npy file");
  flags.choice("-O", level, {"0", "1", "2"},
               "0 runs layer by layer, 1 uses a cost model, 2 also searches");
  flags.optional("--profile", profile, "Correct the cost model from this trace of an earlier run");
  flags.optional("--context", context, "The tokens that a decoder's KV cache holds (1024)");
  flags.optional("--prefill", prefill,
                 "The tokens that a run of a decoder's prefill queue takes (128)");
  flags.toggle("--no-host", no_host,
               "Refuse what the NPU can't run, in place of leaving it to the host");
  flags.optional("--seed", seed, "The seed of -O2's search (0)");
  flags.optional("--search-seconds", search_seconds, "The most time that -O2 searches for");
}

void CompileFlags::declare_min_cosine(Flags& flags) {
  flags.optional("--min-cosine", min_cosine,
                 "Widen layers until each output has this cosine with the float model's");
}

npu::CompileOptions CompileFlags::options() const {
  npu::CompileOptions options{
      .optimization = std::stoi(level),
      .shapes = parse_assignments("--shape", "NAME=1x3x224x224", shapes, parse_sizes),
      .dims = parse_assignments("--dim", "NAME=SIZE", dims, parse_one_size),
      .constants = parse_assignments("--const", "NAME=1, NAME=1,2,3 or NAME=x.npy", constants,
                                     parse_constant_value),
      .profile = profile,
      .context = context,
      .prefill = prefill,
      .seed = static_cast<uint64_t>(seed.value_or(0)),
      .search_seconds = search_seconds,
      .host = !no_host,
      .calibration_method = calibration_method};
  if (!min_cosine.empty()) {
    options.min_cosine = parse_number<double>(min_cosine);
    if (!options.min_cosine) fail("--min-cosine takes a number such as 0.99, not '{}'", min_cosine);
  }
  options.calibration = read_tensors("--calibrate", calibration);
  return options;
}

}  // namespace sluice::cli
