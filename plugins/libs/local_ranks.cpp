#include "plugins/libs/local_ranks.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>

#include "launcher/sdk/values.hpp"

namespace gpulaunch {
namespace {

using kernels::RankResult;
using kernels::RankStatus;

// Once a rank has failed, the others here get this long to report an error of their own.
constexpr auto after_a_failure = 1s;
constexpr auto looking_interval = 250ms;
// Idle threads touch a new page now and then.
constexpr std::int64_t pages_of_real_work = 256;

// In memory that a forked rank shares with us, so it can be read when the rank says nothing.
std::shared_ptr<std::atomic<int>> shared_counter() {
  void* page = ::mmap(nullptr, sizeof(std::atomic<int>), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  checked(page == MAP_FAILED ? -1 : 0, "mmap");
  return {new (page) std::atomic<int>(0), [](void* start) { ::munmap(start, sizeof(std::atomic<int>)); }};
}

// Loading libraries and kernels touches new memory. Processor time would say nothing, as NCCL spins while it waits.
std::int64_t page_faults_of(pid_t pid) {
  const auto stat = read_attribute(text("/proc/{}/stat", pid));
  const auto fields = split_list(stat.substr(stat.rfind(')') + 1), ' ');
  constexpr std::size_t minor = 7;
  constexpr std::size_t major = 9;
  if (fields.size() <= major) return 0;
  return parse_integer(fields[minor]).value_or(0) + parse_integer(fields[major]).value_or(0);
}

}  // namespace

struct LocalRanks::Rank {
  Rank(int rank, const std::function<void(const RankLink&)>& work)
      : number(rank), process([&](JsonLines& parent) {
          // They change what NCCL says, and not its choices.
          const Environment variables{{"NCCL_DEBUG", "INFO"},
                                      {"NCCL_DEBUG_SUBSYS", "INIT,BOOTSTRAP,ENV,NET,P2P,SHM"},
                                      {"NCCL_DEBUG_FILE", log_path()}};
          ::fcntl(log.get(), F_SETFD, 0);
          work({parent, *progress, variables, output});
        }) {}

  [[nodiscard]] std::string log_path() const { return text("/proc/self/fd/{}", log.get()); }
  [[nodiscard]] bool is_starting() const { return !result && *progress < kernels::under_way; }

  [[nodiscard]] const char* stage() const {
    if (!id) return "while starting on its GPU";
    return *progress == kernels::joining ? "in ncclCommInitRank" : "in the collective";
  }

  int number;
  Fd log{checked(::memfd_create("nccl-log", MFD_CLOEXEC), "memfd_create")};
  CapturedOutput output;
  std::shared_ptr<std::atomic<int>> progress = shared_counter();
  Subprobe process;
  std::optional<std::string> id;
  std::optional<RankResult> result;

  // At the last sign of progress
  int seen_progress = 0;
  off_t seen_log = 0;
  std::int64_t seen_faults = 0;
};

LocalRanks::LocalRanks(Timeouts timeouts)
    : timeouts_(timeouts), limit_(Clock::now() + from_seconds(timeouts.at_most)) {}

// All at once, since each takes a moment to let go of its GPU.
LocalRanks::~LocalRanks() {
  for (const auto& rank : ranks_) rank.process.kill();
}

void LocalRanks::add(int number, const std::function<void(const RankLink&)>& work) {
  ranks_.emplace_back(number, work);
}

CollectiveResult LocalRanks::run(const Exchange& exchange) {
  listen_while([](const Rank& rank) { return !rank.id; });
  // A node that makes no offer calls the collective off for its whole group, so nobody waits for it.
  const bool is_ready = std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.id.has_value(); });
  const auto exchanged = is_ready ? exchange(*ranks_.front().id) : Exchanged();
  if (!exchanged.complete) return results(false);
  for (auto& rank : ranks_) rank.process.lines().send(exchanged.first);
  last_progress_ = Clock::now();
  listen_while([](const Rank& /*rank*/) { return true; });
  return results(true);
}

bool LocalRanks::are_lost() const {
  return failed_ || std::ranges::any_of(ranks_, [](const Rank& rank) { return rank.process.is_stopped(); });
}

Instant LocalRanks::deadline() const {
  const bool is_starting = std::ranges::any_of(ranks_, &Rank::is_starting) && !are_lost();
  return std::min(limit_, last_progress_ + from_seconds(is_starting ? timeouts_.starting : timeouts_.running));
}

void LocalRanks::look_for_progress() {
  for (auto& rank : ranks_) {
    const auto log = ::lseek(rank.log.get(), 0, SEEK_END);
    const auto faults = page_faults_of(rank.process.pid());
    const bool is_working = log != rank.seen_log || faults >= rank.seen_faults + pages_of_real_work;
    if (*rank.progress == rank.seen_progress && !(rank.is_starting() && is_working)) continue;
    std::tie(rank.seen_progress, rank.seen_log, rank.seen_faults) = std::tuple(rank.progress->load(), log, faults);
    last_progress_ = Clock::now();
  }
}

void LocalRanks::listen_while(bool (*is_awaited)(const Rank&)) {
  for (; Clock::now() < deadline(); look_for_progress()) {
    std::vector<Rank*> awaited;
    for (auto& rank : ranks_) {
      if (!rank.result && is_awaited(rank)) awaited.push_back(&rank);
    }
    if (awaited.empty()) return;
    auto watched = collect(awaited, [](Rank* rank) { return pollfd{rank->process.lines().descriptor(), POLLIN, 0}; });
    ::poll(watched.data(), watched.size(), poll_timeout(std::min(deadline(), Clock::now() + looking_interval)));
    for (std::size_t i = 0; i < awaited.size(); ++i) {
      if (watched[i].revents != 0) hear(*awaited[i]);
    }
  }
}

void LocalRanks::hear(Rank& rank) {
  const auto said = rank.process.lines().receive(limit_);
  if (said && said->contains("ready")) {
    rank.id = said->at("ready").get<std::string>();
    return;
  }
  if (said && said->size() == 1 && said->contains("progress")) {
    *rank.progress = said->at("progress").get<int>();
    // The rank waits for this, so that the reader never holds a line which poll cannot see.
    rank.process.lines().send(true);
    return;
  }
  RankResult result{RankStatus::gpu_failed};
  if (said) {
    result = said->get<RankResult>();
  } else {
    const auto end = rank.process.end();
    const auto words = rank.output.text();
    result.problem = text("its process {}{}{}", end, words.empty() ? "" : ": ", words);
  }
  result.rank = rank.number;
  rank.result = result;
  if (result.status == RankStatus::ok || result.status == RankStatus::wrong_values) return;
  failed_ = true;
  limit_ = std::min(limit_, Clock::now() + after_a_failure);
}

CollectiveResult LocalRanks::results(bool collective_ran) const {
  CollectiveResult all;
  for (const auto& rank : ranks_) {
    const bool held_up = failed_ || (rank.id && !collective_ran);
    RankResult unfinished{held_up ? RankStatus::abandoned : RankStatus::timed_out, rank.number, rank.stage()};
    unfinished.progress = *rank.progress;
    unfinished.frozen = rank.process.is_stopped();
    unfinished.idle_seconds = to_seconds(Clock::now() - last_progress_);
    auto& result = all.ranks.emplace_back(rank.result.value_or(unfinished));
    const auto log = read_file(rank.log_path()).value_or("");
    read_nccl_log(log, all.choices);
    if (result.status != RankStatus::ok) result.nccl_warnings = read_nccl_warnings(log);
    all.were_ready = all.were_ready && (rank.id || result.status == RankStatus::ok);
  }
  return all;
}

}  // namespace gpulaunch
