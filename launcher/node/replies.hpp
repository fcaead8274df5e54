// Checks what the types of plugins' replies cannot. All throw with the reason.
#pragma once

#include "launcher/sdk/hooks.hpp"

namespace gpulaunch {

// Also completes the ids, and names `node` in those that name none.
void validate_findings(Findings& findings, const std::string& plugin, const std::string& node);
void validate_protocols(const std::vector<int>& protocols);
void validate_changes(std::vector<Change>& changes);
void validate_decision(DecideReply& reply, std::size_t nodes);

}  // namespace gpulaunch
