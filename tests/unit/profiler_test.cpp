// Calls the NCCL profiler plugin as NCCL does. Descriptors are laid out here byte by byte, at the offsets of NCCL's
// src/include/plugin/profiler/profiler_v4.h and profiler_v5.h.

#include <doctest/doctest.h>
#include <sys/wait.h>

#include <cstring>

#include "launcher/profiler/nccl_interface.hpp"
#include "launcher/profiler/shared_ring.hpp"
#include "plugins/libs/profiler_trial.hpp"

using namespace gpulaunch;

namespace gpulaunch::profiler {
// NOLINTBEGIN(readability-identifier-naming)
extern "C" const InterfaceV4 ncclProfiler_v4;
extern "C" const InterfaceV5 ncclProfiler_v5;
// NOLINTEND(readability-identifier-naming)
}  // namespace gpulaunch::profiler

namespace {

class Communicator {
 public:
  explicit Communicator(int version = 5, int nodes = 2) : is_old_(version == 4) {
    if (is_old_) {
      profiler::ncclProfiler_v4.init(&context_, &mask(), "", 0x10, nodes, 4, 1, nullptr);
    } else {
      profiler::ncclProfiler_v5.init(&context_, 0x10, &mask(), "", nodes, 4, 1, nullptr);
    }
  }

  static int& mask() {
    static int one_for_the_process = 0;
    return one_for_the_process;
  }

  void* all_reduce(std::uint64_t sequence) { return launch(is_old_ ? start(1, {}) : call(false), sequence); }
  // A captured call is launched at each replay.
  void* call(bool is_captured) {
    return start(512, {{8, address(start(256, {{24, is_captured}}))}, {64, is_captured}});
  }
  void* launch(void* call, std::uint64_t sequence) {
    return start(
        2, {{8, address(call)}, {24, sequence}, {32, address("AllReduce")}, {56, 1000}, {72, address("ncclBfloat16")}});
  }
  void* receive_from(std::uint64_t peer) {
    return start(4, {{24, address("Recv")}, {40, address("ncclFloat32")}, {48, 10}, {56, peer}});
  }
  void* start_channel(void* call, std::uint64_t time) { return start(64, {{8, address(call)}, {32, time}}); }
  void run(void* call, std::uint64_t nanoseconds) {
    const std::uint64_t end = 5000 + nanoseconds;
    for (void* channel : {start_channel(call, 5000), start_channel(call, 5001)}) {
      if (channel != nullptr) profiler::ncclProfiler_v5.record_state(channel, 22, &end);
    }
  }
  void destroy() { profiler::ncclProfiler_v5.finalize(context_); }

 private:
  static std::uint64_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

  void* start(std::uint64_t type, const std::map<int, std::uint64_t>& fields) {
    // In version 4 the type is one byte, and the next seven are junk.
    std::array<std::uint64_t, 16> words{type | (is_old_ ? 0xabcdef00 : 0)};
    for (const auto& [offset, value] : fields) words.at(offset / 8) = value;
    void* handle = nullptr;
    const auto send = [&]<class Type, class Init>(const profiler::Interface<Type, Init>& plugin) {
      profiler::Descriptor<Type> descriptor{};
      std::memcpy(&descriptor, words.data(), sizeof descriptor);
      plugin.start_event(context_, &handle, &descriptor);
    };
    is_old_ ? send(profiler::ncclProfiler_v4) : send(profiler::ncclProfiler_v5);
    return handle;
  }

  bool is_old_;
  void* context_ = nullptr;
};

class ProfiledWorker {
 public:
  explicit ProfiledWorker(const ProfilerTrial& trial = {.most_communicators = 2}, bool is_forced = false)
      : link_(fs::temp_directory_path() / text("gpulaunch-test-{}.ring", ::getpid())), ring(link_, trial, is_forced) {}
  ProfiledWorker(const ProfiledWorker&) = delete;
  ProfiledWorker& operator=(const ProfiledWorker&) = delete;
  ~ProfiledWorker() { ::unlink(link_.c_str()); }

  // In a process of its own, since the plugin maps one ring for good. Returns the event mask that it left.
  int run(const std::function<void()>& nccl) const {
    const pid_t child = ::fork();
    if (child == 0) {
      for (const auto& [name, value] : ring.variables()) ::setenv(name.c_str(), value.c_str(), 1);
      nccl();
      ::_exit(Communicator::mask());
    }
    int status = 0;
    ::waitpid(child, &status, 0);
    REQUIRE(WIFEXITED(status));
    return WEXITSTATUS(status);
  }

 private:
  fs::path link_;

 public:
  SharedRing ring;  // NOLINT(misc-non-private-member-variables-in-classes)
};

}  // namespace

TEST_CASE("the profiler records each call's number, kind, size and time, under both interfaces") {
  for (const int version : {4, 5}) {
    ProfiledWorker worker;
    const int mask = worker.run([&] {
      Communicator nccl(version);
      nccl.run(nccl.all_reduce(0), 700);
      nccl.run(nccl.receive_from(3), 900);
      nccl.start_channel(nccl.all_reduce(1), 8000);
      nccl.all_reduce(2);
    });
    CHECK(mask == 70);
    CHECK(worker.ring.calls() == 4);
    const auto [calls, follow_a_gap] = worker.ring.take_calls();
    REQUIRE(calls.size() == 2);
    CHECK(!follow_a_gap);
    CHECK(calls[0].ended - calls[0].enqueued == std::clamp<std::int64_t>(calls[0].ended - calls[0].enqueued, 0, 60e9));
    CHECK(std::tuple(calls[0].operation, calls[0].number, calls[0].bytes, calls[0].ended - calls[0].started) ==
          std::tuple(profiler::Operation::all_reduce, 1, 2000, 700));
    CHECK(std::tuple(calls[1].operation, calls[1].peer_offset, calls[1].bytes, calls[1].group.size) ==
          std::tuple(profiler::Operation::recv, 2, 40, 4));
    CHECK(worker.ring.running_call().value_or(TimedCall()).number == 2);
    CHECK(worker.ring.take_calls().calls.empty());
  }
}

TEST_CASE("a full ring loses its oldest calls, and a late event does not touch the call that took its place") {
  ProfiledWorker worker;
  worker.run([] {
    Communicator nccl;
    void* overtaken = nccl.all_reduce(0);
    for (std::uint64_t call = 1; call < profiler::Ring::capacity; ++call) nccl.run(nccl.all_reduce(call), 100);
    nccl.all_reduce(profiler::Ring::capacity);
    nccl.run(overtaken, 100);
  });
  const auto [calls, follow_a_gap] = worker.ring.take_calls();
  CHECK(follow_a_gap);
  CHECK(calls.size() == profiler::Ring::capacity - 1);
}

TEST_CASE("nobody waits in a communicator that was aborted") {
  ProfiledWorker worker;
  worker.run([] {
    Communicator nccl;
    nccl.start_channel(nccl.all_reduce(0), 8000);
    nccl.destroy();
  });
  CHECK(!worker.ring.running_call());
}

TEST_CASE("the profiler turns NCCL's events off where they could do harm") {
  using enum profiler::Withdrawal;
  const auto outcome = [](const ProfiledWorker& worker, const std::function<void()>& nccl) {
    const int mask = worker.run(nccl);
    CHECK((mask == 0) == (worker.ring.withdrawal() != none));
    return worker.ring.withdrawal();
  };
  const auto open = [](int count, bool destroys) {
    return [=] {
      for (int made = 0; made < count; ++made) {
        if (Communicator nccl; destroys) nccl.destroy();
      }
    };
  };
  const auto capture = [](int nodes) { return [=] { Communicator(5, nodes).call(true); }; };
  CHECK(outcome(ProfiledWorker({.nccl_version = 22809, .most_communicators = 2}), open(1, false)) == other_nccl);
  CHECK(outcome(ProfiledWorker(), open(3, false)) == communicators);
  CHECK(outcome(ProfiledWorker(), open(3, true)) == none);
  CHECK(outcome(ProfiledWorker(), capture(1)) == cuda_graph);
  CHECK(outcome(ProfiledWorker(), capture(2)) == none);
  CHECK(outcome(ProfiledWorker({.most_communicators = 2}, true), capture(1)) == none);
}

TEST_CASE("times are known to be wrong once a graph is replayed after an ordinary call on its communicator") {
  // c captures a graph and r replays it. e is an ordinary call on its communicator, and o one on another.
  const auto has_wrong_times = [](std::string_view steps) {
    const ProfiledWorker worker;
    worker.run([&] {
      Communicator nccl;
      Communicator other;
      void* graph = nullptr;
      for (const char step : steps) {
        if (step == 'c') {
          graph = nccl.call(true);
        } else {
          nccl.run(step == 'r' ? nccl.launch(graph, 0) : (step == 'e' ? nccl : other).all_reduce(0), 100);
        }
      }
    });
    CHECK(std::cmp_equal(worker.ring.calls(), std::ssize(steps) - std::ranges::count(steps, 'c')));
    return worker.ring.has_wrong_times();
  };
  for (const std::string_view steps : {"eee", "ecrrr", "ecroror", "ececrr", "ecrree"}) CHECK(!has_wrong_times(steps));
  for (const std::string_view steps : {"ecer", "ecrer", "ecrercr"}) CHECK(has_wrong_times(steps));
}

TEST_CASE("without its ring the profiler asks for nothing, and takes every event") {
  ProfiledWorker worker;
  CHECK(worker.run([] {
    ::setenv(profiler::ring_variable, "/dev/null", 1);
    Communicator nccl;
    nccl.run(nccl.all_reduce(0), 100);
    nccl.destroy();
  }) == 0);
}

TEST_CASE("--watch full overrides what is untested, and never what is known to break") {
  const ProfilerSetting usual{WatchLevel::on, 22809, "", 10, 8};
  const auto verdicts = [&](auto field, auto value) {
    auto setting = usual;
    setting.*field = value;
    const bool by_default = obstacle_to_profiler(setting).empty();
    setting.level = WatchLevel::full;
    return std::pair(by_default, obstacle_to_profiler(setting).empty());
  };
  CHECK(obstacle_to_profiler(usual).empty());
  for (const int untested : {22707, 23102, 29900})
    CHECK(verdicts(&ProfilerSetting::nccl_version, untested) == std::pair(false, true));
  CHECK(verdicts(&ProfilerSetting::cpus_for_each_worker, 2) == std::pair(false, true));
  CHECK(verdicts(&ProfilerSetting::nccl_version, 22605) == std::pair(false, false));
  CHECK(verdicts(&ProfilerSetting::most_communicators, 0) == std::pair(false, false));
  CHECK(verdicts(&ProfilerSetting::other_profiler, "theirs") == std::pair(false, false));
}
