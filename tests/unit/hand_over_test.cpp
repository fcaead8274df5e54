#include "launcher/other_launchers/hand_over.hpp"

#include <doctest/doctest.h>

using namespace gpulaunch;

TEST_CASE("DeepSpeed's hosts add up to this node's ranks, and its slots are this node's GPUs") {
  const WorkerSettings workers{.entrypoint = {"deepspeed", "t.py"}, .exec = true, .tells_launcher_its_place = true};
  const auto [words, hosts] = tell_place(workers, {4, 2, 2, 7, 17, "10.0.0.1", 5, "1,3", "hosts"});
  CHECK(hosts == "node0 slots=3\nnode1 slots=4\nnode2 slots=4\nnode3 slots=8\n");
  CHECK(join(words, " ") ==
        "deepspeed --hostfile=hosts --no_ssh --node_rank=2 --master_addr=10.0.0.1 --master_port=5 --exclude=node2:0,2 "
        "t.py");
}
