#include "plugins/health/collective.hpp"

#include <poll.h>
#include <sys/mman.h>

#include <cstdlib>
#include <list>

#include "launcher/base/files.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/process/probe.hpp"
#include "plugins/libraries/frameworks.hpp"
#include "plugins/libraries/nccl.hpp"

namespace gpulaunch::health {
namespace {

using kernels::RankResult;
using kernels::RankStatus;

// Once a rank has failed, the others here get this long to report an error of their own.
constexpr auto after_a_failure = 1s;

std::string path_of(const Fd& file) { return text("/proc/self/fd/{}", file.get()); }

// In memory that a forked rank shares with us, so it can be read when the rank says nothing.
std::shared_ptr<std::atomic<int>> shared_counter() {
  void* page = ::mmap(nullptr, sizeof(std::atomic<int>), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  checked(page == MAP_FAILED ? -1 : 0, "mmap");
  return {new (page) std::atomic<int>(0), [](void* start) { ::munmap(start, sizeof(std::atomic<int>)); }};
}

// The one that the framework would load, or else any. Its companion comes first, or another copy of that might.
Strings find_cublas(const Request& request) {
  libraries::Loader loader;
  auto map = libraries::load_framework(loader, request.inventory.python, request.env);
  const auto* cublas = map.find_stem("libcublas.so.");
  for (int major = request.inventory.driver.cuda_version / 1000; cublas == nullptr && major >= 11; --major)
    cublas = map.open(text("libcublas.so.{}", major));
  const auto* companion = map.find_stem("libcublasLt.so.");
  return cublas != nullptr && companion != nullptr ? Strings{companion->path, cublas->path} : Strings();
}

void be_rank(const kernels::RankTask& task, const Fd& log, std::atomic<int>& progress, JsonLines& parent) {
  // The only differences from the workers' environment. They change what NCCL says and when it returns, not its
  // choices.
  ::setenv("NCCL_COMM_BLOCKING", "1", 1);
  ::setenv("NCCL_DEBUG", "INFO", 1);
  ::setenv("NCCL_DEBUG_SUBSYS", "INIT,BOOTSTRAP,ENV,NET,P2P,SHM", 1);
  ::setenv("NCCL_DEBUG_FILE", path_of(log).c_str(), 1);
  const auto result = kernels::run_rank(
      task,
      [&](const std::string& own_id) {
        parent.send({{"ready", own_id}});
        const auto id = parent.receive().value_or(Json());
        return id.is_string() ? std::optional(id.get<std::string>()) : std::nullopt;
      },
      progress);
  parent.send(result);
  // Leaving now could cut a connection that a slower rank is still reading. The parent ends us.
  parent.receive();
}

class LocalRanks {
 public:
  LocalRanks(const CollectiveTask& task, Instant deadline) : deadline_(deadline) {
    for (auto own = task.first; own.device < task.gpus; ++own.device, ++own.rank) ranks_.emplace_back(own);
  }
  LocalRanks(const LocalRanks&) = delete;
  LocalRanks& operator=(const LocalRanks&) = delete;
  // All at once, since each takes a moment to let go of its GPU.
  ~LocalRanks() {
    for (const auto& rank : ranks_) rank.process.kill();
  }

  // The first local rank's NCCL id, or nothing when any rank did not get ready.
  std::optional<std::string> wait_until_ready() {
    listen_while([](const Rank& rank) { return !rank.id; });
    return std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.id.has_value(); }) ? ranks_.front().id
                                                                                             : std::nullopt;
  }

  void run(const Json& id) {
    for (auto& rank : ranks_) rank.process.lines().send(id);
    listen_while([](const Rank& /*rank*/) { return true; });
  }

  [[nodiscard]] CollectiveResult results(bool collective_ran) const {
    CollectiveResult all;
    for (const auto& rank : ranks_) {
      const bool held_up = failed_ || (rank.id && !collective_ran);
      RankResult unfinished{held_up ? RankStatus::abandoned : RankStatus::timed_out, rank.number,
                            rank.id ? "in the collective" : "while testing its GPU"};
      unfinished.progress = *rank.progress;
      unfinished.frozen = rank.process.is_stopped();
      all.ranks.push_back(rank.result.value_or(unfinished));
      read_nccl_log(read_file(path_of(rank.log)).value_or(""), all.choices);
    }
    return all;
  }

  [[nodiscard]] bool failed() const { return failed_; }

 private:
  struct Rank {
    explicit Rank(const kernels::RankTask& task)
        : number(task.rank),
          log(checked(::memfd_create("nccl-log", MFD_CLOEXEC), "memfd_create")),
          process([&](JsonLines& parent) { be_rank(task, log, *progress, parent); }) {}

    int number;
    Fd log;
    std::shared_ptr<std::atomic<int>> progress = shared_counter();
    Subprobe process;
    std::optional<std::string> id;
    std::optional<RankResult> result;
  };

  void listen_while(bool (*is_awaited)(const Rank&)) {
    while (true) {
      std::vector<Rank*> awaited;
      for (auto& rank : ranks_) {
        if (!rank.result && is_awaited(rank)) awaited.push_back(&rank);
      }
      auto watched = collect(awaited, [](Rank* rank) { return pollfd{rank->process.lines().descriptor(), POLLIN, 0}; });
      if (awaited.empty() || ::poll(watched.data(), watched.size(), poll_timeout(deadline_)) <= 0) return;
      for (std::size_t i = 0; i < awaited.size(); ++i) {
        if (watched[i].revents != 0) hear(*awaited[i]);
      }
    }
  }

  void hear(Rank& rank) {
    const auto said = rank.process.lines().receive(deadline_);
    if (said && said->contains("ready")) {
      rank.id = said->at("ready").get<std::string>();
      return;
    }
    const auto result = said ? said->get<RankResult>()
                             : RankResult{RankStatus::gpu_failed, rank.number, "the probe " + rank.process.end()};
    rank.result = result;
    if (result.status == RankStatus::ok || result.status == RankStatus::wrong_values) return;
    failed_ = true;
    deadline_ = std::min(deadline_, Clock::now() + after_a_failure);
  }

  std::list<Rank> ranks_;
  Instant deadline_;
  bool failed_ = false;
};

}  // namespace

Reply run_collective(CollectiveTask task, const Request& request, const Exchange& exchange) {
  // A repair or a platform may have put another NCCL first since the node was inspected.
  if (const auto nccl = libraries::find_nccl(request.inventory.python, request.env);
      !task.first.nccl.empty() && !nccl.built_in && !nccl.path.empty())
    task.first.nccl = nccl.path;
  if (task.first.local.burn_seconds > 0) task.first.local.cublas = find_cublas(request);
  LocalRanks ranks(task, Clock::now() + from_seconds(request.timeout));
  // A node that makes no offer calls the collective off for its whole group, so nobody waits for it.
  const auto own_id = ranks.wait_until_ready();
  const auto exchanged = own_id ? exchange(*own_id) : Exchanged();
  if (exchanged.complete) ranks.run(exchanged.first);
  return {.result = ranks.results(exchanged.complete), .halt = ranks.failed() && !task.first.nccl.empty()};
}

}  // namespace gpulaunch::health
