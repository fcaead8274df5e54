#include "plugins/cuda_compat/compare.hpp"

#include <set>

#include "launcher/sdk/values.hpp"
#include "plugins/libs/stack.hpp"

namespace gpulaunch::cuda_compat {
namespace {

struct NodeStack {
  const std::string& host;
  const Stack& stack;
};

// `value_of` gives nothing for a node that has no say. Of two equal groups, the first node's counts as the rule.
template <class Value>
void name_the_odd(const std::vector<NodeStack>& nodes, Value value_of, const Finding& pattern, Findings& findings) {
  const auto values =
      collect(nodes, [&](const NodeStack& node) { return std::optional<std::string>(value_of(node.stack)); });
  std::map<std::string, Strings> groups;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    if (values[i]) groups[*values[i]].push_back(nodes[i].host);
  }
  if (groups.size() < 2) return;
  const auto usual =
      *std::ranges::max(values, {}, [&](const auto& value) { return value ? groups.at(*value).size() : 0; });
  const auto& others = groups.at(usual);
  for (const auto& [value, hosts] : groups) {
    for (const auto& host : value != usual ? hosts : Strings()) {
      auto& finding = findings.emplace_back(pattern);
      finding.message = text("this node has {}, and {} {} {}{}", value, abbreviate(others, 3),
                             others.size() == 1 ? "has" : "have", usual, pattern.message);
      finding.node = host;
    }
  }
}

std::optional<std::string> named(const std::string& name, const std::string& version) {
  return version.empty() ? std::nullopt : std::optional(text("{} {}", name, version));
}

std::vector<NodeStack> stacks_of(const std::vector<NodeInfo>& nodes) {
  std::vector<NodeStack> stacks;
  const auto found = collect_in_parallel(nodes, find_stack);
  for (std::size_t node = 0; node < nodes.size(); ++node) {
    if (found[node] != nullptr) stacks.push_back({nodes[node].host, *found[node]});
  }
  return stacks;
}

Finding software_differs() {
  return {"cuda_compat.software_differs", Severity::warning, "", "run one image or environment on every node"};
}

}  // namespace

Findings compare_stacks(const std::vector<NodeInfo>& nodes) {
  const auto stacks = stacks_of(nodes);
  Findings findings;
  const auto compare = [&](auto value_of, const Finding& pattern) {
    name_the_odd(stacks, value_of, pattern, findings);
  };
  const auto software = software_differs();
  const bool all_need_cuda = std::ranges::all_of(stacks, [](const NodeStack& node) { return node.stack.needs_cuda; });

  compare([](const Stack& stack) { return stack.has_gpu ? "a GPU" : "no GPU"; },
          {"cuda_compat.gpu_not_everywhere", Severity::warning, ", so NCCL cannot span the job",
           "check nvidia-smi there, and that the container was given GPUs"});
  compare(
      [](const Stack& stack) {
        return stack.has_gpu ? named("driver", text("{}{}for CUDA {}", stack.driver, stack.driver.empty() ? "" : " ",
                                                    stack.driver_cuda))
                             : std::nullopt;
      },
      {"cuda_compat.driver_differs", Severity::warning, "", "install one driver on every node"});
  compare(
      [](const Stack& stack) {
        return stack.is_read ? named("torch", stack.torch).value_or("no torch") : std::optional<std::string>();
      },
      software);
  compare([](const Stack& stack) { return named("JAX", stack.jax); }, software);
  compare([](const Stack& stack) { return named("cuDNN", stack.cudnn); }, software);
  compare([](const Stack& stack) { return named("NCCL", stack.nccl_version); },
          {"cuda_compat.nccl_differs", all_need_cuda ? Severity::error : Severity::warning,
           ". NCCL does not work across versions", software.fix});
  return findings;
}

Findings compare_extensions(const std::vector<NodeInfo>& nodes) {
  const auto stacks = stacks_of(nodes);
  std::set<std::string> packages;
  for (const auto& node : stacks) {
    for (const auto& [name, version] : node.stack.extensions) packages.insert(name);
  }
  Findings findings;
  for (const auto& package : packages) {
    name_the_odd(
        stacks,
        [&](const Stack& stack) -> std::optional<std::string> {
          if (!stack.is_checked) return std::nullopt;
          return stack.extensions.contains(package) ? named(package, stack.extensions.at(package)).value_or(package)
                                                    : "no " + package;
        },
        software_differs(), findings);
  }
  return findings;
}

}  // namespace gpulaunch::cuda_compat
