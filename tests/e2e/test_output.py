"""Workers' output, with readers that are slow, gone or a terminal."""

import os
import pty
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest

from harness import children, is_alive, unsanitized, wait_until

FLOOD = "ready()\nwhile True: os.write(1, b'x' * 65536)"


def read_until(descriptor, words):
    seen = b""
    while words not in seen:
        assert select.select([descriptor], [], [], 120)[0], seen
        seen += os.read(descriptor, 4096)
    return seen.decode()


def test_lines_of_different_ranks_and_nodes_never_mix(box):
    worker = box.script("""
        for length in [10, 5000, 30000] * 60:
            for stream in (1, 2):
                os.write(stream, str(rank).encode() * length + b"\\n")
    """)
    job = box.start(
        "--quiet", "--nodes=2", "--nproc-per-node=2", worker, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    lines = job.process.communicate()[0].decode().splitlines()
    assert {len(set(line)) for line in lines} == {1}
    assert [sum(map(len, (line for line in lines if line[0] == rank))) for rank in "0123"] == [2 * 60 * 35010] * 4


def test_separately_started_nodes_can_share_a_pipe(box):
    reading, writing = os.pipe()
    box.static_job(2, box.script("os.write(1, (str(rank) * 999 + '\\n').encode() * 5000)"), stdout=writing)
    os.close(writing)
    with open(reading) as lines:
        assert sorted(lines) == ["0" * 999 + "\n"] * 5000 + ["1" * 999 + "\n"] * 5000


def test_a_partial_line_shows_while_the_worker_waits_and_is_not_run_into(box):
    worker = box.script("""
        if rank == 0:
            print("10%\\r20%", end="")
            wait_for("go")
            print(" done")
        else:
            wait_for("next")
            print("other")
    """)
    job = box.start(
        "--nproc-per-node=2", "--tee=1", "--log-line-prefix-template=${rank}@${hostname}|", worker
    ).wait_for("20%")
    box.write("next", "")
    job.wait_for("other")
    box.write("go", "")
    assert job.ends_with(0).out.replace(os.uname().nodename, "h") == "0@h|10%\r0@h|20%\n1@h|other\n0@h| done\n"


def test_one_workers_bytes_pass_unchanged(box):
    job = box.run(box.script("sys.stdout.buffer.write(bytes(range(256)) * 9999)"))
    assert job.out_path.read_bytes() == bytes(range(256)) * 9999


def test_the_console_can_be_held_to_global_ranks(box):
    assert (
        box.run("--nodes=2", "--nproc-per-node=2", "--ranks-filter=2", "--no-python", "printenv", "RANK").out == "2\n"
    )


def test_a_slow_reader_loses_nothing(box):
    job = box.start(box.script("os.write(1, b'x' * 100_000); ready()"), stdout=subprocess.PIPE)
    worker = box.pid("rank0")
    wait_until(lambda: not is_alive(worker))
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(2)
    assert len(job.process.communicate()[0]) == 100_000
    job.ends_with(0)


@pytest.mark.parametrize("stderr", [{}, {"stderr": subprocess.STDOUT}])
def test_a_reader_that_never_reads_blocks_the_worker_but_not_the_agent(box, stderr):
    worker = box.script("ready()\nfor _ in range(999): print('x' * 9999)\nready('finished')")
    job = box.start(worker, stdout=subprocess.PIPE, **stderr)
    box.pid("rank0")
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(1)
    assert not box.exists("finished.pid")
    job.send(signal.SIGTERM)
    job.ends_with(143)


@pytest.mark.parametrize("sink", ["closed pipe", "full disk"])
def test_output_that_cannot_be_written_is_dropped_with_one_warning(box, sink):
    reading, writing = (
        os.pipe() if sink == "closed pipe" else (os.open("/dev/null", 0), os.open("/dev/full", os.O_WRONLY))
    )
    os.close(reading)
    job = box.run("--nodes=2", "--no-python", "seq", 200_000, stdout=writing)
    os.close(writing)
    assert job.err.count("warning: cannot write to stdout") == 1


def test_a_full_log_disk_leaves_the_console_whole(box, lab):
    host = lab.host("a")
    host.sh(f"mkdir {box.directory}/logs; mount -t tmpfs -o size=64k tmpfs {box.directory}/logs")
    job = box.run(
        "--log-dir", box.directory / "logs", "--tee=3", "--nproc-per-node=2", "--no-python", "seq", 100_000, on=host
    )
    assert job.err.count("No space left on device") == 1
    assert len(job.out.splitlines()) == 200_000


@unsanitized
def test_a_flood_without_newlines_is_passed_on_and_not_held(box):
    job = box.start("--tee=1", "--duplicate-stdout-filters=y", box.script(FLOOD), stdout=subprocess.PIPE)
    for _ in range(200):
        assert len(job.process.stdout.read(2**20)) == 2**20
    (agent,) = children(job.pid)
    peak_kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{agent}/status").read_text())[1])
    job.process.stdout.close()
    job.send(signal.SIGTERM)
    job.ends_with(143)
    assert peak_kilobytes < 200 * 1024 / 4


def test_a_lone_worker_has_the_terminal_so_pdb_works(box):
    ours, theirs = pty.openpty()
    worker = box.script("answer = 21\nprint(os.ttyname(1), os.ttyname(2))\nbreakpoint()")
    job = box.start(
        worker, on=["setsid", "--ctty"], start_new_session=False, stdin=theirs, stdout=theirs, stderr=theirs
    )
    assert f"{os.ttyname(theirs)} {os.ttyname(theirs)}" in read_until(ours, b"(Pdb)")
    os.write(ours, b"p answer * 2\n")
    read_until(ours, b"42")
    os.write(ours, b"c\n")
    job.ends_with(0)


def test_several_workers_still_see_a_terminal_and_get_one_ctrl_c(box):
    ours, theirs = pty.openpty()
    worker = box.script("""
        signal.signal(signal.SIGINT, lambda *_: print(f"interrupted {rank}", sys.stdout.isatty()))
        ready()
        wait_for("go")
        ready(f"saved{rank}")
    """)
    job = box.start(
        "--nodes=2",
        worker,
        on=["setsid", "--ctty"],
        start_new_session=False,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    box.pid("rank0"), box.pid("rank1")
    os.write(ours, b"\x03")
    read_until(ours, b"interrupted 1 True")
    box.write("go", "")
    job.ends_with(130)
    assert box.exists("saved0.pid")
    assert box.exists("saved1.pid")
