"""Holds today's output against what a release gave: all of that must still be there, and more may be."""

import json
import os
import subprocess

from harness import ROOT

RELEASE = ROOT / "tests" / "releases" / "0.1.0"
JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}


def recorded(name):
    return (RELEASE / "recorded" / f"{name}.txt").read_text().splitlines()


def assert_holds(name, lines):
    """Only ever records a list that is not there yet, so a break cannot be recorded away."""
    path = RELEASE / "recorded" / f"{name}.txt"
    if os.environ.get("GPULAUNCH_TESTS_RECORD") and not path.exists():
        path.write_text("".join(f"{line}\n" for line in sorted(lines)))
    # A null only promised that the field is there, and a reader of numbers takes whole ones.
    offered = {*lines, *(f"{line.rpartition(' ')[0]} null" for line in lines)}
    offered |= {line.removesuffix("integer") + "number" for line in lines if line.endswith(" integer")}
    lost = [line for line in recorded(name) if line not in offered]
    assert recorded(name)
    assert not lost, f"{name} of 0.1.0 had: " + "; ".join(lost)


def leaves(value, path=""):
    """Every (path, value), of containers too. The items of a list share a path."""
    yield path, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, f"{path}[]")


def fields(value, name):
    return {f"{path} {JSON_TYPES.get(type(item), 'null')}" for path, item in leaves(value, name)}


def values(value, name):
    return {f"{path} = {json.dumps(item)}" for path, item in leaves(value, name) if not isinstance(item, dict | list)}


def without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}


def unpack_snapshot(box):
    subprocess.run(["tar", "-xf", RELEASE / "snapshot.tar.gz", "--no-same-owner"], cwd=box.directory, check=True)
    return box.directory / "snapshot"


def use_plugin(box, does="", keys=""):
    table = f'[plugin.site]\ncommand = "{RELEASE / "plugin.py"}"\n{keys}'
    box.env |= {"GPULAUNCH_CONFIG": box.write("site.toml", table), "PLUGIN_DOES": does}


def requests(box, hook=None):
    every = [json.loads(line) for line in (box.directory / "requests.jsonl").read_text().splitlines()]
    return [request for request in every if hook in (None, request["hook"])]
