#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cmdq/simulator/summary.h"

// The grid of a design sweep, and its results as a table and a picture.
namespace sluice::cmdq {

struct SweepAxis {
  std::string key;
  std::vector<std::string> values;
};

struct SweepPoint {
  std::vector<std::string> values;  // One for each axis.
  std::optional<Totals> run;        // Of the main queue.
  std::optional<Totals> decode;     // Of a decoder's first step after a full prefill.
  double te_utilization = 0, ve_utilization = 0;
  double milliseconds = 0, area_mm2 = 0;
  std::string bound;
  std::string error;  // Why there is no run.

  void measure(const Program& program);
};

struct Sweep {
  // From flags such as "num_te=1,2,4": every combination, the last axis changing fastest.
  explicit Sweep(const std::vector<std::string>& assignments);

  std::string label(const SweepPoint& point, size_t first_axis = 0) const;  // "a=1, b=2".
  bool decodes() const;
  // By point: whether no other is as good in latency, energy and area, and better in one.
  std::vector<bool> frontier() const;
  // Both leave out the points that have neither a run nor an error yet.
  std::string csv() const;
  // Cycles against the first axis, with a line for each combination of the others, and
  // then the frontier.
  std::string svg(const std::string& title) const;

  std::vector<SweepAxis> axes;
  std::vector<SweepPoint> points;
};

}  // namespace sluice::cmdq
