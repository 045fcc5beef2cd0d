#include <memory>

#include "cli/command.h"
#include "cli/tensor_files.h"
#include "cmdq/checker/checker.h"
#include "cmdq/reports/report.h"
#include "cmdq/reports/summary_text.h"
#include "cmdq/reports/trace.h"
#include "cmdq/simulator/machine.h"
#include "pipeline/npu_host.h"
#include "support/error.h"
#include "support/files.h"
#include "support/log.h"
#include "support/text.h"

namespace sluice::cli {
namespace {

struct SimulateOptions {
  std::string path, hardware, output, trace, trace_format = "both", prompt, report;
  std::vector<std::string> inputs;
  std::optional<int64_t> shuffle, new_tokens;
  bool json = false;

  bool wants_values() const { return !inputs.empty() || !output.empty(); }
};

constexpr int64_t kDefaultNewTokens = 20;

// Ids apart by commas or spaces, perhaps in brackets as Python prints them. A semicolon or a
// closing bracket ends a prompt.
std::vector<cmdq::Tokens> parse_prompts(std::string_view text) {
  std::vector<cmdq::Tokens> prompts;
  for (const std::string_view prompt : split_words(text, ";]")) {
    cmdq::Tokens ids;
    for (const std::string_view word : split_words(prompt, ", \t\r\n[")) {
      const std::optional<int64_t> id = parse_number<int64_t>(word);
      if (!id) fail("--prompt takes token ids such as 464,2068,7586, not '{:.40}'", word);
      ids.push_back(*id);
    }
    if (!ids.empty()) prompts.push_back(std::move(ids));
  }
  return prompts;
}

cmdq::Program load_simulated(const SimulateOptions& options) {
  const bool values = options.wants_values() || !options.prompt.empty();
  cmdq::Program program =
      cmdq::open_program(options.path, values ? cmdq::Constants::kLoad : cmdq::Constants::kSkip);
  if (!options.hardware.empty()) program.hardware = cmdq::load_hardware(options.hardware);
  cmdq::check(program);
  return program;
}

cmdq::TraceFormat trace_format_of(const SimulateOptions& options) {
  if (options.trace_format == "perfetto") return cmdq::TraceFormat::kPerfetto;
  if (options.trace.ends_with(".jsonl")) return cmdq::TraceFormat::kCmdqLines;
  return options.trace_format == "cmdq" ? cmdq::TraceFormat::kCmdq : cmdq::TraceFormat::kBoth;
}

// The tokens, if the program can compute them. With --output their logits are written too.
std::vector<cmdq::Tokens> generate_tokens(const cmdq::Program& program,
                                          const SimulateOptions& options,
                                          const std::vector<cmdq::Tokens>& prompts) {
  if (!program.why_no_values.empty() && options.output.empty()) {
    log::warn("timing only, with no tokens: {}", program.why_no_values);
    return {};
  }
  const int64_t count = options.new_tokens.value_or(kDefaultNewTokens);
  const cmdq::GenerateOptions wanted{.keep_logits = !options.output.empty(),
                                     .inputs = read_tensors("--input", options.inputs)};
  if (wanted.inputs.contains(program.decoder->token_ids))
    fail("--prompt takes the place of --input {}: give one of them", program.decoder->token_ids);
  std::vector<cmdq::Tokens> tokens;
  cmdq::Generation all;
  for (const cmdq::Generation& made :
       cmdq::Machine(program, options.shuffle).generate(prompts, count, wanted)) {
    tokens.push_back(made.tokens);
    all.tokens.insert(all.tokens.end(), made.tokens.begin(), made.tokens.end());
    all.logits.insert(all.logits.end(), made.logits.begin(), made.logits.end());
  }
  if (wanted.keep_logits) {
    Tensor::Dims shape{count};
    if (prompts.size() > 1) shape.insert(shape.begin(), std::ssize(prompts));
    const Tensor ids = Tensor::of(shape, all.tokens);
    shape.push_back(program.decoder->vocabulary);
    write_tensors(options.output, {{"tokens", ids}, {"logits", Tensor::of(shape, all.logits)}});
  }
  return tokens;
}

int simulate(const SimulateOptions& options) {
  const bool generates = !options.prompt.empty() || options.new_tokens;
  if (generates && options.prompt.empty()) fail("--max-new-tokens needs a --prompt of token ids");
  const std::vector<cmdq::Tokens> prompts = parse_prompts(options.prompt);
  const cmdq::Program program = load_simulated(options);

  const cmdq::Workload workload =
      generates ? cmdq::Workload(program, prompts, options.new_tokens.value_or(kDefaultNewTokens))
                : cmdq::Workload(program);
  std::vector<cmdq::Tokens> tokens;
  if (generates) {
    tokens = generate_tokens(program, options, prompts);
  } else if (options.wants_values()) {
    cmdq::Machine machine(program, options.shuffle);
    if (options.output.empty()) fail("--input needs --output, the folder for the results");
    write_tensors(options.output,
                  npu::run_model(program, machine, read_tensors("--input", options.inputs)));
  }

  const cmdq::Summary summary = cmdq::summarize(workload);
  if (!options.trace.empty()) {
    stream_file_atomically(options.trace, [&](const Sink& sink) {
      cmdq::write_trace(workload, summary, trace_format_of(options), options.path, sink);
    });
  }
  if (!options.report.empty())
    write_file_atomically(options.report, cmdq::report_html(workload, summary));
  fmt::print("{}", options.json ? cmdq::summary_json(summary, workload, tokens)
                                : cmdq::summary_text(summary, workload));
  for (const cmdq::Tokens& made : tokens)
    if (!options.json) fmt::print("{:<12} {}\n", "tokens", fmt::join(made, ","));
  return 0;
}

const Command kSimulate(
    "simulate", "Check, time and execute a command queue for an NPU", [](Flags& flags) -> Action {
      const auto options = std::make_shared<SimulateOptions>();
      flags.required("program", options->path, "A folder from `sluice compile`, or a CMDQ file");
      flags.optional("--hw", options->hardware,
                     "A preset or a hardware file; by default the folder's, else edge");
      flags.repeated("--input", options->inputs, "NAME=x.npy, for each input of the model");
      flags.optional("--output", options->output,
                     "Compute the outputs, and write each to this folder as NAME.npy");
      flags.toggle("--json", options->json, "Print the figures as one JSON object");
      flags.optional("--trace", options->trace,
                     "Write a trace, for Perfetto and for `compile --profile`");
      flags.choice("--trace-format", options->trace_format, {"both", "perfetto", "cmdq"},
                   "Perfetto's events, CMDQ's own trace (JSON Lines for a .jsonl file), or both in "
                   "one object");
      flags.optional("--shuffle", options->shuffle,
                     "Execute in a random order, from this seed, that the dependencies allow");
      flags.optional(
          "--prompt", options->prompt,
          "Token ids, apart by commas, for a decoder to continue; ';' starts the next of a batch");
      flags.optional("--max-new-tokens", options->new_tokens, "How many tokens to generate (20)");
      flags.optional("--report", options->report, "Write a self-contained HTML report");
      return [options] { return simulate(*options); };
    });

}  // namespace
}  // namespace sluice::cli
