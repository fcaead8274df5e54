#include "launcher/report/html.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/report/pictures.hpp"
#include "launcher/report/text_report.hpp"

namespace gpulaunch {
namespace {

constexpr std::string_view page_style = R"(<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 1220px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .35em .8em .35em 0; border-bottom: 1px solid #d8dee4 }
td { overflow-wrap: break-word } td:last-child { overflow-wrap: anywhere }
svg { max-width: 100%; height: auto; font-size: 12px }
pre { background: #f6f8fa; padding: 1em; white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px }
header { border-left: 6px solid; padding: .1em 1em; background: #f6f8fa } header h1 { margin: .4em 0 .2em }
header p { color: #1f2328; font-weight: normal; margin: .4em 0; overflow-wrap: anywhere }
small { color: #59636e; font-size: 13px }
.error, .failed { color: #d1242f; font-weight: bold } .warning, .slow { color: #9a6700; font-weight: bold } .ok { color: #1a7f37 }
</style>
)";

}  // namespace

std::string page_head(const std::string& title, int refresh_seconds) {
  return text(R"(<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
{}<title>{}</title>
{})",
              refresh_seconds > 0 ? text(R"(<meta http-equiv="refresh" content="{}">)", refresh_seconds) : "",
              escape_html(title), page_style);
}

std::string html_table(const Rows& rows) {
  if (rows.size() < 2) return "";
  std::string markup = "<table>\n";
  for (const auto& row : rows) {
    markup += "<tr>";
    for (const auto& cell : row) {
      const bool is_status = has(Strings{"error", "failed", "warning", "slow", "ok"}, cell);
      markup += text("<{0}{1}>{2}</{0}>", &row == rows.data() ? "th" : "td",
                     is_status ? text(" class=\"{}\"", cell) : "", escape_html(cell));
    }
    markup += "</tr>\n";
  }
  return markup + "</table>\n";
}

std::string titled(const std::string& title, const std::string& markup, const std::string& explanation) {
  if (markup.empty()) return "";
  return text("<h2>{}</h2>\n{}{}\n", escape_html(title), explanation.empty() ? "" : "<p>" + explanation + "</p>\n",
              markup);
}

Rows finding_rows(const Findings& findings) {
  Rows rows{{"Severity", "Node", "Id", "What, and the cure"}};
  for (const auto& [finding, nodes] : merge_by_node(findings)) {
    rows.push_back({finding->ignored ? "ignored" : std::string(name_of(finding->severity)),
                    nodes.empty() ? "the job" : abbreviate(nodes, 4), finding->id,
                    finding->fix.empty() ? finding->message : text("{}. Fix: {}", finding->message, finding->fix)});
  }
  return rows;
}

}  // namespace gpulaunch
