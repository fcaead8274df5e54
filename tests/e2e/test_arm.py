"""The Arm release, in an emulated guest with 64 KiB pages. Emulation does not show Arm's weak order of memory."""

import re
import shutil
import subprocess
import tarfile
import zipfile

import pytest

from clusters import require
from harness import ROOT

pytestmark = pytest.mark.slow

BUILD = ROOT / "build"
SEEDS = ROOT / "tests/fuzz/seeds"
INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
mkdir /dev/shm; hostname guest; ip link set lo up; /sbin/ldconfig -f /dev/null /lib64
export PATH=/bin HOME=/tmp
grep -m 1 KernelPageSize /proc/self/smaps
{command}
echo "status $?"
poweroff -f
"""


def built(pattern):
    return next(BUILD.glob(pattern), None) or pytest.skip("needs ./dev test-all on x86-64, with micromamba")


def released_program(box):
    with tarfile.open(built("dist/*-aarch64.tar.gz")) as archive:
        archive.extractall(box.directory, filter="data")
    return next(box.directory.glob("gpulaunch-*/bin/gpulaunch"))


def run_in_guest(box, program, command):
    """Under glibc 2.28. Returns the console's text."""
    require("qemu-system-aarch64", "cpio")
    root, sysroot = box.directory / "root", built("toolchain-aarch64/aarch64-*/sysroot")
    for name in ("bin", "dev", "etc", "proc", "sbin", "sys", "tmp"):
        (root / name).mkdir(parents=True)
    shutil.copytree(sysroot / "lib64", root / "lib64", True, shutil.ignore_patterns("*.a", "gconv", "locale"))
    (root / "lib").symlink_to("lib64")
    shutil.copytree(SEEDS, root / SEEDS.relative_to("/"))
    shutil.copy(sysroot / "sbin/ldconfig", root / "sbin")
    for file in (program, built("arm-packages/**/bin/busybox")):
        shutil.copy(file, root / "bin")
    box.write("root/init", INIT.format(command=command))
    subprocess.run("find . | cpio -o -H newc --quiet >../initrd.cpio", shell=True, cwd=root, check=True)
    machine = ["-machine", "virt", "-cpu", "neoverse-n1", "-m", 2048, "-nodefaults", "-no-reboot", "-display", "none"]
    boot = ["-kernel", built("arm-kernel"), "-initrd", "initrd.cpio", "-append", "console=ttyAMA0 quiet panic=-1"]
    console = box.spawn(["qemu-system-aarch64", *machine, *boot, "-serial", "stdio"]).ends_with(0, patience=1800).out
    assert re.search(r"KernelPageSize: +64 kB", console), console
    assert "status 0" in console, console
    return console


def test_the_wheel_and_the_tarball_hold_one_program_with_a_profiler_for_64_kib_pages(box):
    program = released_program(box).read_bytes()
    with zipfile.ZipFile(built("dist/*-py3-none-manylinux_2_28_aarch64.whl")) as wheel:
        assert wheel.read(next(name for name in wheel.namelist() if name.endswith("scripts/gpulaunch"))) == program
        assert "gpulaunch/__main__.py" in wheel.namelist()
    profiler = built("release-aarch64/libnccl-profiler-gpulaunch.so")
    assert profiler.read_bytes() in program
    for file in (released_program(box), profiler):
        headers = subprocess.check_output(["readelf", "-hldW", file], text=True)
        assert "AArch64" in headers
        assert set(re.findall(r"LOAD .* (0x\w+)$", headers, re.MULTILINE)) == {"0x10000"}
        assert all(re.match(r"lib(c|m|dl|pthread|rt)\.|ld-linux", n) for n in re.findall(r"NEEDED.*\[(.*)\]", headers))


def test_the_unit_tests(box):
    assert re.search(
        r"\| 0 failed \| 0 skipped", run_in_guest(box, built("release-aarch64/tests/unit_tests"), "unit_tests -nc")
    )


def test_three_nodes_are_checked_and_restart(box):
    worker = 'n=$TORCHELASTIC_RESTART_COUNT; echo "rank $RANK of $WORLD_SIZE in attempt $n"; [ $RANK$n != 10 ]'
    console = run_in_guest(
        box, released_program(box), f"gpulaunch --nodes 3 --max-restarts 1 --no-python sh -c '{worker}'"
    )
    assert "TCP exchange around 3 nodes, every byte right" in console
    assert "restarting every worker (1 of 1)" in console
    assert all(f"rank {rank} of 3 in attempt 1" in console for rank in range(3))
