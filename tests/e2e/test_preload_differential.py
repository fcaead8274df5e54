"""Each script sees and does the same by default, with --preload off, and under torchrun."""

import shutil

import pytest

from harness import BINARY, BUILD, free_port
from preload_scripts import FILES, SCRIPTS

pytestmark = pytest.mark.slow

PYTHON = BUILD / "frameworks" / "bin" / "python"
LAUNCHERS = {
    "default": [BINARY],
    "off": [BINARY, "--preload=off"],
    "torchrun": [PYTHON, "-m", "torch.distributed.run"],
}
# Each launch has its own, or docs/torchrun.md lists them as ours.
INCOMPARABLE = {"RESULTS", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "JAX_MEETS_AT"}
INCOMPARABLE |= {"JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"}


def seen_under(box, name, script):
    (results := box.directory / name).mkdir()
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    entrypoint = ["-m", "app.main"] if script.is_module else ["main.py"]
    env = {"RESULTS": results, "JAX_MEETS_AT": f"127.0.0.1:{free_port()}"}
    box.spawn([*LAUNCHERS[name], *flags, *entrypoint, "--flag"], env).ends_with(0)
    shutil.rmtree(box.directory / ".cache", ignore_errors=True)
    ranks = [box.read_json(f"{name}/{rank}.json") for rank in range(2)]
    for seen in ranks:
        seen["env"] = {variable: value for variable, value in seen["env"].items() if variable not in INCOMPARABLE}
    return ranks


@pytest.mark.parametrize("title", SCRIPTS)
def test_a_script_cannot_tell(box, title):
    if not PYTHON.exists():
        pytest.skip("needs ./dev test-all")
    script = SCRIPTS[title]
    for name, content in FILES.items():
        box.write(name, content)
    box.write("app/main.py" if script.is_module else "main.py", script.text)
    box.env |= {"PATH": f"{PYTHON.parent}:{box.env['PATH']}", "PYTHONPATH": box.directory / "site-packages"}
    box.env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": 1, "MKL_DYNAMIC": "false"}

    runs = {name: seen_under(box, name, script) for name in LAUNCHERS}
    assert [seen.pop("forked") for ranks in runs.values() for seen in ranks] == [script.is_forked] * 2 + [False] * 4
    draws = [draw for ranks in runs.values() for seen in ranks for draw in seen.pop("draws")]
    assert len(set(draws)) == len(draws) >= 6
    for ours, unforked, theirs in zip(*runs.values(), strict=True):
        for what in theirs:
            assert ours[what] == unforked[what] == theirs[what], what
