#include "launcher/report/table.hpp"

#include <algorithm>

namespace gpulaunch {

std::string table_of(Rows rows) {
  if (rows.size() < 2) return "";
  std::vector<std::size_t> widths(rows.front().size());
  for (auto& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      row[column] = row[column].empty() ? "-" : printable(row[column]);
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::string out;
  for (const auto& row : rows) {
    for (std::size_t column = 0; column + 1 < row.size(); ++column)
      out += text("{:<{}}  ", row[column], widths[column]);
    out += row.back() + '\n';
  }
  return out;
}

}  // namespace gpulaunch
