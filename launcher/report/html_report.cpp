#include "launcher/report/html_report.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/report/html.hpp"
#include "launcher/report/pictures.hpp"
#include "launcher/report/text_report.hpp"

namespace gpulaunch {
namespace {

// Any plugin's details may have these fields, so nothing in them is trusted.
std::string measured_links(const Json& details) {
  if (!details.is_object() || !details.contains("hosts") || !details.contains("links") || !details["hosts"].is_array())
    return "";
  const auto hosts =
      collect(details["hosts"], [](const Json& name) { return name.is_string() ? name.get<std::string>() : ""; });
  std::vector<MeasuredLink> links;
  for (const auto& link : details["links"]) {
    const auto is_host = [&](const Json& place) {
      return place.is_number_integer() && place >= 0 && place < hosts.size();
    };
    if (link.is_array() && link.size() == 3 && is_host(link[0]) && is_host(link[1]) && link[2].is_number() &&
        link[2] >= 0)
      links.push_back({link[0], link[1], link[2]});
  }
  const auto picture = heat_map(hosts, links);
  std::ranges::stable_sort(links, {}, &MeasuredLink::bits_per_second);
  Rows slowest{{"The slowest pairs", "", "Rate"}};
  for (std::size_t place = 0; place < std::min<std::size_t>(links.size(), 10); ++place) {
    const auto& [from, to, rate] = links[place];
    slowest.push_back({hosts[from], hosts[to], rate == 0 ? "failed" : describe_rate(rate)});
  }
  return picture + html_table(slowest);
}

Rows sweep_rows(const Json& details) {
  Rows rows{{"Collective", "Bytes", "Bus bandwidth, GB/s"}};
  for (const auto& point : details.is_object() ? details.value("sweep", Json::array()) : Json::array())
    rows.push_back({point.value("operation", ""), point.value("bytes", Json()).dump(),
                    text("{:.3g}", point.value("bus_gigabytes_per_second", 0.0))});
  return rows;
}

}  // namespace

std::string html_report(const LaunchState& state) {
  auto page = page_head("gpulaunch doctor");
  page += text("<h1>{}</h1>\n", escape_html(doctor_verdict(state)));
  for (const auto& line : describe_ending(state.ending.value_or(message::End())))
    page += text("<p>{}</p>\n", escape_html(line));
  page += titled("Findings", html_table(finding_rows(state.findings)));
  page += titled("Checks", html_table(check_rows(state)));
  for (const auto& check : state.summaries) {
    page +=
        titled("Bandwidth between hosts", measured_links(check.details),
               "Point at a cell for its pair. Grey pairs were not measured; <code>--check full</code> measures more.");
    if (check.plugin == "health") page += titled("Collectives", html_table(sweep_rows(check.details)));
  }
  page += titled("GPUs and NICs of " + state.host, topology_picture(state.inventory),
                 "A line leads from each GPU to its nearest NICs. It is solid under one PCI switch or several, where "
                 "GPUDirect RDMA works.");
  Rows variables{{"Variable", "Value", "Why"}};
  for (const auto& [name, entry] : state.variables)
    variables.push_back({name, entry.value.value_or("unset"), entry.why});
  return page + titled("Variables on " + state.host, html_table(variables)) + "</html>\n";
}

}  // namespace gpulaunch
