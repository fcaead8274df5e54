#!/usr/bin/env python3
"""A gpulaunch plugin: refuses a node whose scratch disk is nearly full, and keeps Triton's cache on that disk."""

import json
import shutil
import sys

request = json.load(sys.stdin)
path = request["settings"].get("path", "/tmp")
wanted = request["settings"].get("gigabytes", 1)
reply: dict[str, object] = {}

if request["hook"] == "describe":
    reply = {"protocols": [1], "hooks": ["inspect", "configure"]}
elif request["hook"] == "inspect":
    free = shutil.disk_usage(path).free / 1e9
    reply["facts"] = {"free_gigabytes": free}
    if free < wanted:
        message = f"{path} has {free:.0f} GB free, and the job needs {wanted}"
        reply["findings"] = [{"id": "full", "severity": "error", "message": message, "fix": f"clear out {path}"}]
elif request["hook"] == "configure":
    why = "a cache on a shared file system is slow, and nodes race over it"
    reply["changes"] = [{"action": "default", "name": "TRITON_CACHE_DIR", "value": f"{path}/triton", "why": why}]

json.dump(reply, sys.stdout)
