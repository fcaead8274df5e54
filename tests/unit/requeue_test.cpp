#include <doctest/doctest.h>

#include "launcher/base/durations.hpp"
#include "launcher/diagnosis/bad_hosts.hpp"
#include "launcher/model/planned_stop.hpp"
#include "launcher/slurm/job_record.hpp"

using namespace gpulaunch;

namespace {

// A field that is given twice counts the first time.
SlurmJob slurm_job(const std::string& fields) {
  const Strings lines{"JobId=70 JobState=PENDING",
                      text("JobId=7 {} JobState=RUNNING Reason=None Requeue=1 Restarts=0 BatchFlag=1 RunTime=00:01:05 "
                           "TimeLimit=1-02:00:00 EndTime=1000 ReqNodeList=(null) ExcNodeList=(null) NumNodes=2-2",
                           fields)};
  return read_slurm_job(lines, "7").value_or(SlurmJob());
}

}  // namespace

TEST_CASE("durations") {
  const std::map<std::string, double> good{{"90", 90},       {"1.5", 1.5},       {"90m", 5400},        {"1H30m", 5400},
                                           {"2d", 172800},   {"45s", 45},        {"4:00:00", 14400},   {"2:30", 150},
                                           {"1-12", 129600}, {"1-00:30", 88200}, {"1-00:00:05", 86405}};
  for (const auto& [words, seconds] : good) CHECK(parse_duration(words) == seconds);
  for (const auto* words :
       {"", "m", "5ms", "30m1h", "1h30", "1:2:3:4", "1:", ":5", "1:2-3", "-5m", "1--2", "UNLIMITED"})
    CHECK_MESSAGE(!parse_duration(words), words);
}

TEST_CASE("a stop comes 120 s before the limit, or halfway to a short one") {
  CHECK(StopPlan().seconds_before(3600) == 120);
  CHECK(StopPlan().seconds_before(200) == 100);
  CHECK(StopPlan{.before_seconds = 50}.seconds_before(60) == 50);
  CHECK(StopPlan{.before_seconds = 300}.seconds_before(60) == 30);
}

TEST_CASE("a job's record") {
  CHECK(slurm_job("").limit_seconds == 93600);
  CHECK(slurm_job("").run_seconds == 65);
  CHECK(!slurm_job("TimeLimit=UNLIMITED").limit_seconds);
  CHECK(slurm_job("ArrayJobId=7 ArrayTaskId=3").id == "7_3");
  CHECK(slurm_job("HetJobId=6 HetJobOffset=1").id == "6");
}

TEST_CASE("what Slurm says of a job decides its requeue") {
  const auto requeues = [](Setback setback, const std::string& fields) {
    return rule_on_requeue(setback, slurm_job(fields), 0, 1).requeues;
  };
  CHECK(requeues(Setback::planned_stop, ""));
  CHECK(requeues(Setback::hardware, ""));
  CHECK(!requeues(Setback::signal, ""));
  CHECK(requeues(Setback::signal, "PreemptTime=940"));
  CHECK(requeues(Setback::signal, "JobState=COMPLETING PreemptTime=1000"));
  CHECK(requeues(Setback::signal, "JobState=COMPLETING Reason=TimeLimit"));
  for (const auto* fields :
       {"JobState=COMPLETING", "JobState=COMPLETING PreemptTime=940", "Restarts=1", "Requeue=0", "BatchFlag=0"})
    CHECK_MESSAGE(!requeues(Setback::planned_stop, fields), fields);
  CHECK(!rule_on_requeue(Setback::planned_stop, slurm_job("Restarts=1"), 1, 1).requeues);
}

TEST_CASE("exclusions leave a job enough nodes") {
  const Strings nodes{"a1 gpu1", "a2 gpu2", "a3 gpu3", "a4 gpu4"};
  const Strings hosts{"elsewhere", "gpu3.example.org", "gpu1", "gpu2"};
  CHECK(choose_exclusions(slurm_job(""), hosts, {}, nodes) == Strings{"a3", "a1"});
  CHECK(choose_exclusions(slurm_job(""), hosts, {"a4"}, nodes) == Strings{"a3"});
  CHECK(choose_exclusions(slurm_job("ReqNodeList=a[1-2]"), hosts, {}, nodes).empty());
}

TEST_CASE("hardware is behind a failure only where it can explain it") {
  const Findings xid{{"health.xid", Severity::warning, "Xid 79", "", "b"}};
  const auto blamed = [](const std::optional<Failure>& failure, const Findings& findings) {
    const auto faults = hardware_behind(failure, findings);
    return faults.empty() ? "" : faults.front().host;
  };
  const auto error = [](const char* id) { return Failure{.host = "a", .diagnosis = Diagnosis{id}}; };
  CHECK(blamed(error("cuda.hardware"), {}) == "a");
  CHECK(blamed(error("cuda.launch_failure"), xid) == "b");
  CHECK(blamed(error("cuda.launch_failure"), {}).empty());
  CHECK(blamed(error("cuda.out_of_memory"), xid).empty());
  CHECK(blamed(Failure{.kind = FailureKind::hang}, xid) == "b");
  CHECK(blamed(Failure{.kind = FailureKind::hang}, {}).empty());
  CHECK(blamed(std::nullopt, xid).empty());
  CHECK(blamed(std::nullopt, {{"health.bad_memory", Severity::error, "", "", "c"}}) == "c");
}

TEST_CASE("a fault that is no proof counts from its second occasion") {
  BadHosts hosts;
  const HostFaults fault{{"a", "health.xid", "Xid 79"}};
  hosts.record(fault, "one", 100);
  hosts.record(fault, "one", 101);
  CHECK(hosts.names().empty());
  hosts.record(fault, "two", 102);
  CHECK(hosts.names() == Strings{"a"});
}
