"""The check that keeps the folders in their layers."""

import shutil
import subprocess
import sys

import pytest

from harness import ROOT


def check(root):
    return subprocess.run([sys.executable, "cmake/check_layers.py"], cwd=root, capture_output=True, text=True)


def test_the_sources_keep_to_their_layers():
    assert check(ROOT).returncode == 0


@pytest.mark.parametrize(
    ("folder", "header", "words"),
    [
        ("launcher/base", '"launcher/model/finding.hpp"', "is above launcher/base"),
        ("launcher/workers", "<launcher/server/job.hpp>", "is beside launcher/workers"),
        ("launcher/agent", '"launcher/cli/read_settings.hpp"', "is beside launcher/agent"),
        ("launcher/base", '"../agent/agent.hpp"', "is in no layer"),
        ("launcher/new", '"launcher/base/text.hpp"', "its folder is not in"),
        ("plugins/health", '"plugins/network/rails.hpp"', "is not for a plugin"),
        ("plugins/health", '"launcher/cli/options.hpp"', "is not for a plugin"),
        ("plugins/network", '"launcher/agent/agent.hpp"', "is not for a plugin"),
        ("plugins/libs", '"launcher/base/text.hpp"', "is not for a plugin"),
    ],
)
def test_a_planted_include_is_found(tmp_path, folder, header, words):
    shutil.copytree(ROOT / "cmake", tmp_path / "cmake")
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "planted.cpp").write_text(f"#include <string>\n#include {header}\n")
    result = check(tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.startswith(f"{folder}/planted.cpp:")
    assert words in result.stderr
