#include "launcher/node/gpu_share.hpp"

#include <map>
#include <numeric>

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

std::vector<int> run_of(int first, int count) {
  std::vector<int> places(count);
  std::iota(places.begin(), places.end(), first);
  return places;
}

GpuShare all_of_them(int gpus) { return {.own = run_of(0, gpus)}; }

GpuShare borrow_one(int gpus, LocalNode node) {
  return {.own = {node.index % gpus}, .hides_others = true, .other_users = std::max((node.count - 1) / gpus, 1)};
}

GpuShare share_one_view(int gpus, LocalNode task, std::optional<int> workers) {
  GpuShare share{.neighbours = task};
  if (gpus == 0) return share;
  if (workers.value_or(1) * task.count > gpus) return workers ? all_of_them(gpus) : borrow_one(gpus, task);
  const int each = workers.value_or(gpus / task.count);
  const int larger_shares = workers ? 0 : gpus % task.count;
  share.first_gpu = task.index * each + std::min(task.index, larger_shares);
  share.own = run_of(share.first_gpu, task.index < larger_shares ? each + 1 : each);
  const int claimed = task.count * each + larger_shares;
  if (task.index == 0) share.unclaimed = run_of(claimed, gpus - claimed);
  return share;
}

// Each GPU goes to the task that sees it and has the fewest so far. Those that few tasks see go first.
std::vector<int> deal_out(const std::vector<Strings>& views, int task) {
  std::map<std::string, std::vector<int>> viewers;
  for (int viewer = 0; viewer < std::ssize(views); ++viewer) {
    for (const auto& id : views[viewer]) viewers[id].push_back(viewer);
  }
  auto ids = collect(viewers, [](const auto& entry) { return entry.first; });
  std::ranges::stable_sort(ids, {}, [&](const std::string& id) { return viewers[id].size(); });
  std::vector<Strings> hands(views.size());
  for (const auto& id : ids)
    hands[std::ranges::min(viewers[id], {}, [&](int viewer) { return hands[viewer].size(); })].push_back(id);
  auto own = run_of(0, static_cast<int>(views[task].size()));
  std::erase_if(own, [&](int place) { return !has(hands[task], views[task][place]); });
  return own;
}

}  // namespace

GpuShare share_among_nodes(int gpus, LocalNode node) {
  if (gpus == 0 || node.count == 1) return all_of_them(gpus);
  const int each = gpus / node.count;
  if (each == 0) return borrow_one(gpus, node);
  return {.own = run_of(node.index * each, each),
          .unclaimed = run_of(node.count * each, node.index == 0 ? gpus % node.count : 0),
          .hides_others = true};
}

GpuShare share_among_tasks(const std::vector<Strings>& views, int task, std::optional<int> workers, bool keep_apart) {
  const int gpus = static_cast<int>(views.at(task).size());
  if (std::ranges::count(views, views[task]) == std::ssize(views)) {
    auto share = share_one_view(gpus, {task, static_cast<int>(views.size())}, workers);
    if (!keep_apart || gpus == 0 || share.neighbours.count == 1) return share;
    return {.own = share.own, .unclaimed = share.unclaimed, .hides_others = true};
  }
  const auto own = deal_out(views, task);
  if (gpus == 0 || std::ssize(own) < workers) return all_of_them(gpus);
  if (own.empty()) return borrow_one(gpus, {task, static_cast<int>(views.size())});
  return {.own = own, .hides_others = std::ssize(own) < gpus};
}

}  // namespace gpulaunch
