#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "cmdq/format/program.h"
#include "npu/back_end.h"
#include "npu/import/decoder.h"
#include "npu/qconfig.h"
#include "npu/quantize/calibration.h"

// The NPU passes in order, from a graph to a program.
namespace sluice::npu {

// A model as the passes take it. Its graphs are legalized.
struct Workload {
  struct Decoding {
    graph::Graph step;  // For one token.
    DecoderPorts ports;
    int64_t cache_tokens;
    TraitsByName traits;
  };

  std::string name;
  graph::Graph graph;  // Of a decoder, the prefill.
  std::optional<Decoding> decoding;
  Calibration calibration;
  std::optional<cmdq::Epilogue> epilogue;
  std::vector<std::string> epilogue_inputs;
};

struct Effort {
  int level = 1;  // As in -O1.
  uint64_t seed = 0;
  double search_seconds = 24;
  std::filesystem::path profile;  // A trace of an earlier run, or nothing.
  bool probes = false;            // Whether a program that computes values gets a probe.
};

struct Compilation {
  struct Stages {
    Ir ir;
    Plan plan;
  };

  cmdq::Program program;
  std::vector<Stages> stages;  // Of the main queue, and then of a decoder's decode queue.
  std::shared_ptr<const Workload> workload;  // What it was made from, if that is kept.
  std::string found_qconfig;                 // The file, if a search chose the widths.

  // The JSON of every stage, by file name.
  std::map<std::string, std::string> dumps() const;
};

Compilation compile(const Workload& workload, const cmdq::Hardware& hardware,
                    const QConfig& qconfig, const Effort& effort = {});

}  // namespace sluice::npu
