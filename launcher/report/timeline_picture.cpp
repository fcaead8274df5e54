#include "launcher/report/timeline_picture.hpp"

#include <numeric>

#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/ranks.hpp"
#include "launcher/report/pictures.hpp"

namespace gpulaunch {
namespace {

constexpr double axis_left = 130;
constexpr double axis_width = 1060;
// A larger job gets a row for each of its latest ranks, and as many bands for all of them.
constexpr int most_rows = 32;
constexpr int bands = 16;
constexpr std::size_t most_singled_out = 8;

struct Shade {
  int from_percent;
  const char* fill;
  const char* words;
};
constexpr auto shades = std::to_array<Shade>({{0, "#cfe8d5", "under 3%"},
                                              {3, "#fbe9a7", "3 to 6%"},
                                              {6, "#f7b457", "6 to 15%"},
                                              {15, "#e5672f", "15 to 40%"},
                                              {40, "#a3161f", "over 40%"},
                                              {Timeline::unknown, "#eef0f2", "not compared"}});

const Shade& shade_of(int percent) {
  return *std::ranges::find_if(shades.rbegin(), shades.rend(),
                               [&](auto shade) { return percent >= shade.from_percent; });
}

// Of the latest among those ranks.
int worst_in(const Timeline::Column& column, int first, int last) {
  int worst = -1;
  for (int rank = first; rank <= last && rank < std::ssize(column.late_percent); ++rank) {
    if (column.late_percent[rank] != Timeline::unknown) worst = std::max<int>(worst, column.late_percent[rank]);
  }
  return worst < 0 ? Timeline::unknown : worst;
}

// Those that cost the job most time.
std::vector<int> latest_ranks(const Timeline& timeline, int ranks) {
  std::vector<double> cost(ranks);
  for (const auto& column : timeline.columns) {
    for (std::size_t rank = 0; const int percent : column.late_percent) {
      if (percent != Timeline::unknown && percent >= shades[2].from_percent) cost[rank] += percent * column.samples;
      ++rank;
    }
  }
  std::vector<int> order(ranks);
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](int rank) { return cost[rank] == 0; });
  std::ranges::stable_sort(order, std::greater(), [&](int rank) { return cost[rank]; });
  order.resize(std::min(order.size(), most_singled_out));
  return order;
}

class TimelineCanvas {
 public:
  TimelineCanvas(const Timeline& timeline, double now)
      : timeline_(timeline), now_(now), seconds_(std::max(now - timeline.began, 1.0)) {}

  std::string draw() {
    draw_attempts();
    draw_events();
    draw_lateness();
    draw_axis();
    return text(
        R"(<svg role="img" aria-label="The job over time" viewBox="0 0 1220 {0:.0f}" width="1220" height="{0:.0f}">{1}</svg>)",
        y_, markup_);
  }

 private:
  [[nodiscard]] double x_of(double time) const {
    return axis_left + axis_width * std::clamp((time - timeline_.began) / seconds_, 0.0, 1.0);
  }

  void label(const std::string& words, double height, const std::string& attributes = "") {
    markup_ += caption(axis_left - 8, y_ + height / 2 + 4, "end", words, attributes);
  }

  void draw_attempts() {
    constexpr double height = 22;
    label("attempts", height);
    markup_ += block(axis_left, y_, axis_width, height, shades.back().fill, "forming, checking or restarting");
    for (const auto& [attempt, from, to, has_failed] : timeline_.attempts) {
      const double width = std::max(x_of(to.value_or(now_)) - x_of(from) - 1, 1.0);
      const auto words = text("attempt {}{}", attempt, has_failed ? ", failed" : "");
      markup_ += block(x_of(from), y_, width, height, has_failed ? "#b4474e" : "#3b6ea5", words);
      if (width > 8.0 * static_cast<double>(words.size()))
        markup_ += caption(x_of(from) + 6, y_ + 15, "start", words, R"(fill="#fff")");
    }
    y_ += height + 4;
  }

  void draw_events() {
    constexpr double height = 16;
    label("events", height);
    for (const auto& [time, kind, words] : timeline_.moments) {
      const std::map<std::string, const char*> fills{
          {"failed", "#d1242f"}, {"warning", "#d98e04"}, {"note", "#3b6ea5"}};
      if (fills.contains(kind)) markup_ += block(x_of(time) - 3, y_, 6, height, fills.at(kind), words);
    }
    y_ += height + 10;
  }

  void draw_row(int first, int last, double height, const std::string& attributes = "") {
    const auto name = first == last ? text("rank {}", first) : text("ranks {}-{}", first, last);
    label(name, height, attributes);
    markup_ += block(axis_left, y_, axis_width, height - 2, shades.back().fill, name + ": not compared");
    const auto& columns = timeline_.columns;
    const auto worst = collect(columns, [&](const auto& column) { return worst_in(column, first, last); });
    // Neighbours of one shade are one block.
    for (std::size_t start = 0, end = 1; start < columns.size(); start = end++) {
      const auto& shade = shade_of(worst[start]);
      int most = worst[start];
      for (; end < columns.size() && &shade_of(worst[end]) == &shade && columns[end].from == columns[end - 1].to; ++end)
        most = std::max(most, worst[end]);
      if (most == Timeline::unknown) continue;
      const double x = x_of(columns[start].from);
      markup_ += block(x, y_, x_of(columns[end - 1].to) - x, height - 2, shade.fill,
                       text("{}: late by up to {}% of a step", name, most));
    }
    y_ += height;
  }

  void draw_lateness() {
    int ranks = 0;
    for (const auto& column : timeline_.columns) ranks = std::max(ranks, static_cast<int>(column.late_percent.size()));
    if (ranks < 2) return;
    const bool is_large = ranks > most_rows;
    const auto singled_out = is_large ? latest_ranks(timeline_, ranks) : std::vector<int>();
    for (const int rank : singled_out) draw_row(rank, rank, 20, R"(font-weight="bold")");
    y_ += singled_out.empty() ? 0 : 8;
    const int each = is_large ? (ranks + bands - 1) / bands : 1;
    for (int first = 0; first < ranks; first += each)
      draw_row(first, std::min(first + each, ranks) - 1, ranks <= 8 ? 26 : 16);
    has_lateness_ = true;
  }

  void draw_axis() {
    constexpr std::array units{1, 2, 5, 10, 20, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 172800, 604800};
    const auto* fitting = std::ranges::find_if(units, [&](int unit) { return seconds_ / unit <= 10; });
    const int unit = fitting != units.end() ? *fitting : 4 * units.back();
    for (std::int64_t tick = 0; tick <= static_cast<std::int64_t>(seconds_); tick += unit) {
      const auto seconds = static_cast<double>(tick);
      const double x = x_of(timeline_.began + seconds);
      markup_ += block(x, y_, 1, 5, "#59636e", "") + caption(x, y_ + 18, "middle", describe_age(seconds));
    }
    y_ += 28;
    if (!has_lateness_) return;
    label("late by", 14);
    for (double x = axis_left; const auto& shade : shades) {
      markup_ += block(x, y_, 14, 14, shade.fill, "") + caption(x + 20, y_ + 11, "start", shade.words);
      x += 110;
    }
    y_ += 18;
  }

  const Timeline& timeline_;
  double now_;
  double seconds_;
  double y_ = 0;
  bool has_lateness_ = false;
  std::string markup_;
};

}  // namespace

std::string timeline_picture(const Timeline& timeline, double now) { return TimelineCanvas(timeline, now).draw(); }

}  // namespace gpulaunch
