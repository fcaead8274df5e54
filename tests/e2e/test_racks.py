"""Jobs across NVLink racks, whose links are of two very different speeds."""

import pytest

from harness import STANDINS, alarms, message, on_standins
from hosts import JOB
from machines import give_gpus
from stacks import library

pytestmark = [
    pytest.mark.slow,
    on_standins,
]

# In front of the stand-in NCCL. Each rank says where it is, and a transfer takes as long as its slowest link.
SLOW_LINKS = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
typedef struct { char text[128]; } Id;
static Id group;
static int own, size;
static char *place(int rank) { char *name; asprintf(&name, "place.%s.%d", group.text, rank); return name; }
static int delay_to(int peer) {
  char other[8] = "";
  while (readlink(place(peer), other, 7) < 0) usleep(1000);
  if (other[0] == '!' || *getenv("PLACE") == '!') return 1200000;
  return other[0] == *getenv("PLACE") ? 40000 : 240000;
}
int ncclCommInitRank(void *comm, int ranks, Id id, int rank) {
  group = id, own = rank, size = ranks;
  symlink(getenv("PLACE"), place(rank));
  return ((int (*)(void *, int, Id, int))dlsym(RTLD_NEXT, "ncclCommInitRank"))(comm, ranks, id, rank);
}
int ncclAllReduce(void *in, void *out, size_t count, int type, int op, void *comm, void *stream) {
  if (size == 2 && count > 16384) usleep(delay_to(1 - own));
  return ((int (*)())dlsym(RTLD_NEXT, "ncclAllReduce"))(in, out, count, type, op, comm, stream);
}
int ncclGroupEnd(void) {
  int next = delay_to((own + 1) % size), previous = delay_to((own + size - 1) % size);
  int result = ((int (*)())dlsym(RTLD_NEXT, "ncclGroupEnd"))();
  usleep(next > previous ? next : previous);
  return result;
}
"""


def examine(box, lab, racks, slow=None):
    """The first host's report, and how many times NCCL was started."""
    wheel = give_gpus(box, 1) / "nvidia/nccl/lib"
    wheel.unlink()
    real = box.directory / "libreal.so.2"
    real.write_bytes((STANDINS / "nccl/libnccl.so.2").read_bytes().replace(b"libnccl.so.2", b"libreal.so.2"))
    library(wheel / "libnccl.so.2", code=SLOW_LINKS, links=[real], runpath=box.directory)
    nodes = [
        box.start(
            *["doctor", "--json", f"--nodes={len(racks)}", f"--node-rank={n}", *JOB],
            on=host,
            env={"STANDIN_RACK": racks[n], "PLACE": "!" if n == slow else racks[n]},
        )
        for n, host in enumerate(lab.hosts(*(f"n{n}" for n in range(len(racks)))))
    ]
    reports = [node.ends_with(0).json for node in nodes]
    return reports[0], sum(path.name.endswith(".0") for path in box.directory.glob("place.*"))


@pytest.mark.parametrize("racks", ["111222", "111112"])
def test_a_healthy_job_across_racks_starts_nccl_once_and_blames_nobody(box, lab, racks):
    report, starts = examine(box, lab, racks)
    assert (alarms(report), starts) == ([], 1)


def test_a_slow_host_in_a_rack_is_still_named(box, lab):
    report, _ = examine(box, lab, "111222", slow=1)
    assert [(f["id"], f["node"], f["certainty"]) for f in report["findings"] if f["severity"] == "warning"] == [
        ("health.node_slow", "n1", None)
    ]
    assert "NVLink domain" in message(report, "health.node_slow")
