"""What ./dev release makes, and pip's own build, installed outside the checkout."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

from harness import ROOT

pytestmark = pytest.mark.slow

MACHINE = platform.machine()
API = """
import os
from gpulaunch import LaunchConfig, elastic_launch
print(elastic_launch(LaunchConfig(1, 1, 2), lambda base: base + int(os.environ["RANK"]))(10))
"""


def released(pattern):
    return next((ROOT / "build/dist").glob(pattern), None) or pytest.skip("needs ./dev release")


def install_and_train(box, source):
    """Into a new environment that borrows this one's torch."""
    home = box.directory / "venv"
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    # The tests' own network leads nowhere, and pip needs its index.
    outside = ["nsenter", f"--net=/proc/{os.getppid()}/ns/net"] if os.geteuid() == 0 else []
    subprocess.run([*outside, home / "bin/pip", "install", "-q", source], check=True)
    (next(home.glob("lib/*/site-packages")) / "torch.pth").write_text(sysconfig.get_path("purelib"))
    train = home / "share/gpulaunch/examples/train.py"
    job = box.spawn(["gpulaunch", "--nodes=3", train, "--steps=5"], env={"PATH": f"{home}/bin:/usr/bin"}).ends_with(0)
    assert f"under {home}/bin/python" in job.err
    assert "finished at step 5" in job.out
    bare = {"PATH": "/usr/bin"}
    job = box.spawn([home / "bin/python", "-m", "gpulaunch", "--nodes=2", train, "--steps=5"], env=bare).ends_with(0)
    assert f"under {home}/bin/python" in job.err
    assert "finished at step 5" in job.out
    assert box.spawn([home / "bin/python", box.write("api.py", API)], env=bare).ends_with(0).out == "{0: 10, 1: 11}\n"
    assert next(home.glob("lib/*/site-packages/gpulaunch/py.typed")).exists()
    assert "--hostfile" in (home / "share/bash-completion/completions/gpulaunch").read_text()


def test_the_wheel(box):
    install_and_train(box, released(f"*-py3-none-manylinux_2_28_{MACHINE}.whl"))


def test_a_git_url(box):
    install_and_train(box, f"git+file://{ROOT}")


def test_the_tarballs_one_small_binary_runs_a_job_on_glibc_2_28(box, lab):
    with tarfile.open(released(f"*-{MACHINE}.tar.gz")) as archive:
        archive.extractall(box.directory, filter="data")
    (binary,) = box.directory.glob("gpulaunch-*/bin/gpulaunch")
    assert binary.stat().st_size < 10_000_000
    dynamic = subprocess.check_output(["readelf", "-d", binary], text=True)
    assert all(re.match(r"lib(c|m|dl|pthread|rt)\.|ld-linux", n) for n in re.findall(r"NEEDED.*\[(.*)\]", dynamic))
    assert "PATH)" not in dynamic

    # Nothing else is in this root, so the probes, which are the binary run again, get that glibc too.
    root = box.directory / "root"
    (sysroot,) = (ROOT / f"build/toolchain-{MACHINE}").glob("*/sysroot")
    shutil.copytree(sysroot / "lib64", root / "lib64", ignore=shutil.ignore_patterns("*.a", "gconv", "locale"))
    for program in (binary, Path("/bin/busybox")):
        shutil.copy(program, root)
    host = lab.host("old")
    host.sh(f"cd {root}; mkdir proc sys dev tmp; for d in proc sys dev; do mount --rbind /$d $d; done")
    command = ["/gpulaunch", "--nodes=3", "--no-python", "/busybox", "sh", "-c", "/busybox grep /libc /proc/$PPID/maps"]
    job = box.spawn([*host, "chroot", root, *command]).ends_with(0)
    assert "TCP exchange around 3 nodes, every byte right" in job.err
    assert b"release version 2.28" in (root / job.out.split()[-1].lstrip("/")).read_bytes()
