// What the doctor's page and the job's share. Neither has scripts, or needs another file.
#pragma once

#include "launcher/model/finding.hpp"
#include "launcher/report/table.hpp"

namespace gpulaunch {

std::string page_head(const std::string& title, int refresh_seconds = 0);
// The first row is the heading. Empty when there is no other.
std::string html_table(const Rows& rows);
// Empty without markup. The explanation is markup too.
std::string titled(const std::string& title, const std::string& markup, const std::string& explanation = "");
Rows finding_rows(const Findings& findings);

}  // namespace gpulaunch
