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

std::string svg_text(double x, double y, std::string_view anchor, std::string_view text,
                     int size = 12) {
  std::string escaped;
  for (const unsigned char letter : text) {
    if (letter == '<' || letter == '>' || letter == '&') {
      escaped += fmt::format("&#{};", int(letter));
    } else {
      escaped += letter < ' ' ? ' ' : char(letter);
    }
  }
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" font-size="{}">{}</text>)"
                     "\n",
                     x, y, anchor, size, escaped);
}

std::string abbreviated(double cycles) {
  const int thousands = std::clamp(int(std::log10(std::max(cycles, 1.0)) / 3), 0, 4);
  constexpr const char* kSuffixes[] = {"", "K", "M", "G", "T"};
  return fmt::format("{:g}{}", cycles / std::pow(1000, thousands), kSuffixes[thousands]);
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
    tick_ = std::pow(10, std::floor(std::log10(most / 5)));
    tick_ *= most <= 6 * tick_ ? 1 : most <= 12 * tick_ ? 2 : most <= 30 * tick_ ? 5 : 10;
    ticks_ = int(std::ceil(most / tick_));
  }

  std::string draw(std::string_view heading) const {
    std::string svg = svg_text(kPlotLeft, top_ - 14, "start", heading, 15) + axes();
    for (size_t line = 0; line < lines_; ++line) svg += series(line);
    return svg;
  }

 private:
  double x(size_t step) const { return kPlotLeft + kPlotWidth * (step + 0.5) / steps_; }
  double y(double cycles) const { return top_ + kPlotHeight * (1 - cycles / (tick_ * ticks_)); }

  std::string axes() const {
    std::string svg;
    for (int i = 0; i <= ticks_; ++i) {
      svg += fmt::format(R"(<path d="M{} {:.1f}h{}" stroke="#dfe3e9"/>)", kPlotLeft, y(i * tick_),
                         kPlotWidth);
      svg += svg_text(kPlotLeft - 8, y(i * tick_) + 4, "end", abbreviated(i * tick_));
    }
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
  double tick_;
  int ticks_;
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
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
      R"(font-family="sans-serif" fill="#1c2330"><rect width="100%" height="100%" fill="#fff"/>)"
      "\n{2}</svg>\n",
      kPlotLeft + kPlotWidth + 30, top, body);
}

}  // namespace sluice::cmdq
