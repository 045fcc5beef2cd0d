#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "cmdq/reports/sweep.h"

namespace sluice::cmdq {
namespace {

constexpr int kPlotLeft = 80, kPlotWidth = 620, kPlotHeight = 280, kPanelHeight = 370,
              kLegendRow = 20;
constexpr const char* kLineColors[] = {"#2f6fd0", "#d9791a", "#17966b", "#9a5bd0",
                                       "#cf3f55", "#1b8ea3", "#8a6d1f", "#5d6878"};

const char* line_color(size_t line) { return kLineColors[line % std::size(kLineColors)]; }

std::string xml_escaped(std::string_view text) {
  std::string escaped;
  for (const unsigned char letter : text) {
    if (letter == '<' || letter == '>' || letter == '&') {
      escaped += fmt::format("&#{};", int(letter));
    } else {
      escaped += letter < ' ' ? ' ' : char(letter);
    }
  }
  return escaped;
}

std::string svg_text(double x, double y, std::string_view anchor, std::string_view text,
                     int size = 12) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" font-size="{}">{}</text>)"
                     "\n",
                     x, y, anchor, size, xml_escaped(text));
}

// Round steps that cover some values.
struct Scale {
  Scale(double least, double most) {
    const double span = most > least ? most - least : most > 0 ? most / 10 : 1;
    tick = std::pow(10, std::floor(std::log10(span / 5)));
    tick *= span <= 6 * tick ? 1 : span <= 12 * tick ? 2 : span <= 30 * tick ? 5 : 10;
    start = tick * std::floor(least / tick);
    ticks = std::max(1, int(std::ceil((most - start) / tick)));
  }

  double at(int step) const { return start + step * tick; }
  double share(double value) const { return (value - start) / (tick * ticks); }

  double start, tick;
  int ticks;
};

double plot_y(int top, const Scale& scale, double value) {
  return top + kPlotHeight * (1 - scale.share(value));
}

std::string abbreviated(double cycles) {
  const int thousands = std::clamp(int(std::log10(std::max(cycles, 1.0)) / 3), 0, 4);
  constexpr const char* kSuffixes[] = {"", "K", "M", "G", "T"};
  return fmt::format("{:g}{}", cycles / std::pow(1000, thousands), kSuffixes[thousands]);
}

std::string grid_lines(int top, const Scale& scale) {
  std::string svg;
  for (int i = 0; i <= scale.ticks; ++i) {
    const double y = plot_y(top, scale, scale.at(i));
    svg += fmt::format(R"(<path d="M{} {:.1f}h{}" stroke="#dfe3e9"/>)", kPlotLeft, y, kPlotWidth);
    svg += svg_text(kPlotLeft - 8, y + 4, "end", abbreviated(scale.at(i)));
  }
  return svg;
}

// Energy against latency. Each design is a square as large as its area.
std::string frontier_panel(const Sweep& sweep, int top) {
  constexpr double kLargestSide = 26, kMargin = 0.02;
  constexpr int64_t kMostLabels = 12;
  std::vector<double> times, energies;
  double largest = 1e-9;
  for (const SweepPoint& point : sweep.points) {
    if (!point.run) continue;
    times.push_back(point.milliseconds);
    energies.push_back(point.run->energy.total());
    largest = std::max(largest, point.area_mm2);
  }
  if (times.empty()) return {};
  const auto around = [&](const std::vector<double>& values) {
    return Scale(std::ranges::min(values) * (1 - kMargin),
                 std::ranges::max(values) * (1 + kMargin));
  };
  const Scale across = around(times), up = around(energies);
  const auto x_of = [&](double time) { return kPlotLeft + kPlotWidth * across.share(time); };
  std::string svg = svg_text(kPlotLeft, top - 14, "start",
                             "Energy in uJ (size: area; filled: on the frontier)", 15);
  svg += grid_lines(top, up);
  for (int i = 0; i <= across.ticks; ++i)
    svg +=
        svg_text(x_of(across.at(i)), top + kPlotHeight + 18, "middle", abbreviated(across.at(i)));
  svg +=
      svg_text(kPlotLeft + kPlotWidth / 2.0, top + kPlotHeight + 38, "middle", "latency in ms", 13);

  const std::vector<bool> on_frontier = sweep.frontier();
  const bool labels = std::count(on_frontier.begin(), on_frontier.end(), true) <= kMostLabels;
  for (size_t i = 0; i < sweep.points.size(); ++i) {
    const SweepPoint& point = sweep.points[i];
    if (!point.run) continue;
    const double x = x_of(point.milliseconds), y = plot_y(top, up, point.run->energy.total());
    const double side = std::max(3., kLargestSide * std::sqrt(point.area_mm2 / largest));
    svg +=
        fmt::format(
            R"(<rect x="{0:.1f}" y="{1:.1f}" width="{2:.1f}" height="{2:.1f}" stroke="{3}" fill="{3}" )",
            x - side / 2, y - side / 2, side, line_color(0)) +
        fmt::format(
            R"(fill-opacity="{}"><title>{}: {:.4g} ms, {:.5g} uJ, {:.4g} mm2</title></rect>)",
            on_frontier[i] ? 0.6 : 0, xml_escaped(sweep.label(point)), point.milliseconds,
            point.run->energy.total(), point.area_mm2);
    const char* anchor = across.share(point.milliseconds) < 0.5 ? "start" : "end";
    if (labels && on_frontier[i])
      svg += svg_text(x, y - side / 2 - 4, anchor, sweep.label(point), 10);
  }
  return svg;
}

// One measure of every point, against the first axis.
class Panel {
 public:
  Panel(const Sweep& sweep, std::optional<Totals> SweepPoint::* measure, int top)
      : sweep_(sweep),
        measure_(measure),
        top_(top),
        steps_(sweep.axes[0].values.size()),
        lines_(sweep.points.size() / steps_) {
    double most = 5;
    for (const SweepPoint& point : sweep.points)
      if (const auto& totals = point.*measure)
        most = std::max({most, double(totals->cycles), totals->roofline_cycles.value_or(0)});
    scale_ = Scale(0, most);
  }

  std::string draw(std::string_view heading) const {
    std::string svg = svg_text(kPlotLeft, top_ - 14, "start", heading, 15) + axes();
    for (size_t line = 0; line < lines_; ++line) svg += series(line);
    return svg;
  }

 private:
  double x(size_t step) const { return kPlotLeft + kPlotWidth * (step + 0.5) / steps_; }
  double y(double cycles) const { return plot_y(top_, scale_, cycles); }

  std::string axes() const {
    std::string svg = grid_lines(top_, scale_);
    const SweepAxis& axis = sweep_.axes[0];
    for (size_t step = 0; step < steps_; step += ceil_div(steps_, 12))
      svg += svg_text(x(step), y(0) + 18, "middle", axis.values[step]);
    return svg + svg_text(kPlotLeft + kPlotWidth / 2.0, y(0) + 38, "middle", axis.key, 13);
  }

  std::string series(size_t line) const {
    std::string cycles, roofline, dots;
    char pen = 'M';  // A point that failed leaves a gap.
    for (size_t step = 0; step < steps_; ++step) {
      const auto& totals = sweep_.points[step * lines_ + line].*measure_;
      const char move = std::exchange(pen, totals ? 'L' : 'M');
      if (!totals) continue;
      cycles += fmt::format("{}{:.1f} {:.1f}", move, x(step), y(totals->cycles));
      roofline +=
          fmt::format("{}{:.1f} {:.1f}", move, x(step), y(totals->roofline_cycles.value_or(0)));
      dots += fmt::format(
          R"(<circle cx="{:.1f}" cy="{:.1f}" r="3.5"><title>{} cycles</title></circle>)", x(step),
          y(totals->cycles), totals->cycles);
    }
    return fmt::format(R"(<g stroke="{0}" fill="{0}"><path d="{1}" fill="none" stroke-width="2"/>)"
                       R"(<path d="{2}" fill="none" stroke-dasharray="4 4" opacity=".6"/>{3}</g>)"
                       "\n",
                       line_color(line), cycles, roofline, dots);
  }

  const Sweep& sweep_;
  std::optional<Totals> SweepPoint::* measure_;
  int top_;
  size_t steps_, lines_;
  Scale scale_{0, 1};
};

}  // namespace

std::string Sweep::svg(const std::string& title) const {
  int top = 44;
  std::string body =
      Panel(*this, &SweepPoint::run, top)
          .draw(fmt::format("{}: {}cycles (dashed: roofline)", title, decodes() ? "prefill " : ""));
  if (decodes())
    body += Panel(*this, &SweepPoint::decode, top += kPanelHeight).draw("Cycles of a decode step");
  top += kPanelHeight - 30;
  for (size_t line = 0; axes.size() > 1 && line < points.size() / axes[0].values.size(); ++line) {
    body += fmt::format(R"(<circle cx="{}" cy="{}" r="5" fill="{}"/>)", kPlotLeft + 5, top,
                        line_color(line));
    body += svg_text(kPlotLeft + 18, top + 4, "start", label(points[line], 1));
    top += kLegendRow;
  }
  body += frontier_panel(*this, top + 44);
  top += kPanelHeight + 14;
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
      R"(font-family="sans-serif" fill="#1c2330"><rect width="100%" height="100%" fill="#fff"/>)"
      "\n{2}</svg>\n",
      kPlotLeft + kPlotWidth + 30, top, body);
}

}  // namespace sluice::cmdq
