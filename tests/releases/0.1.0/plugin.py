#!/usr/bin/env -S python3 -I -S
"""A site's plugin for protocol 1, with every hook. It appends each request to requests.jsonl.

PLUGIN_DOES lists what it does besides: rounds, exclude, crash:HOOK, hang:HOOK, error:HOOK, warning:HOOK or conflict.
"""

import json
import os
import sys
import time

HOOKS = ["prepare", "inspect", "audit", "decide", "measure", "configure", "diagnose", "cleanup"]
ROUNDS = [
    {"groups": [{"nodes": [0], "task": "alone"}, {"nodes": [2, 1], "tasks": ["b", "c"]}], "label": "in groups"},
    {"groups": [{"nodes": [0, 1, 2], "task": "ring"}], "exchange": True, "timeout": 88},
    {"groups": [{"nodes": [0, 1, 2], "tasks": ["halt", "sleep", "crash"]}]},
]

request = json.loads(sys.stdin.readline())
hook, host = request["hook"], request["node"]["host"]
does = os.environ.get("PLUGIN_DOES", "").split()


def change(action, name, value=None):
    return {"action": action, "name": name, "why": "the site says so"} | ({} if value is None else {"value": value})


def describe():
    return {"protocols": [1], "hooks": HOOKS}


def prepare():
    return {"changes": [change("prepend", "SITE_REPAIRED", "yes")]}


def inspect():
    findings = [
        {"id": "noted", "severity": "note", "message": "a note", "fix": "a cure"},
        {"id": "not_tried", "severity": "skipped", "message": "it was skipped"},
    ]
    return {"facts": {"from": "inspect"}, "audit": True, "findings": findings, "field_of_the_sites_own": 1}


def audit():
    return {"facts": {"from": "audit"}}


def decide():
    hosts, done = [node["host"] for node in request["nodes"]], len(request["rounds"])
    if request["phase"] == "choose":
        unfit = [name for name in hosts if "exclude" in does and name.endswith("#2")]
        plans = {"plan": "all", "node_plans": [f"node{place}" for place in range(len(hosts))]}
        return plans | {"exclude": unfit, "summary": "chosen", "details": {"hosts": len(hosts)}}
    if request["phase"] == "verify" and "rounds" in does and done < len(ROUNDS):
        return {"round": ROUNDS[done], "state": {"asked": done + 1}}
    return {"findings": [{"id": request["phase"], "severity": "note", "message": "decided", "node": hosts[-1]}]}


def measure():
    task = request["task"]
    if task == "ring":
        print(json.dumps({"exchange": host[-1]}), flush=True)
        return {"result": json.loads(sys.stdin.readline())}
    if task == "sleep":
        time.sleep(999)
    if task == "crash":
        open("crashed", "w").close()
        sys.exit("it broke")
    while task == "halt" and not os.path.exists("crashed"):
        time.sleep(0.01)
    return {"result": [task, host[-1], request["group"]["index"], request["group"]["size"]], "halt": task == "halt"}


def configure():
    changes = [
        change("default", "SITE_PLAN", f"{request['plan']} {request['node_plan']}"),
        change("default", "SITE_USERS", "the plugin's"),
        change("prepend", "SITE_LIST", "first"),
        change("remove", "SITE_LIST", "unwanted"),
        change("remove", "SITE_UNSET"),
    ]
    return {"changes": changes + [change("default", "GLOO_SOCKET_IFNAME", "other")] * ("conflict" in does)}


def diagnose():
    return {"findings": [{"id": "cause", "severity": "note", "message": f"status {request['failure']['status']}"}]}


def cleanup():
    return {}


seen = {
    "arguments": sys.argv[1:],
    "has_scratch": os.path.isdir(request["scratch"]),
    "own_plan": os.environ.get("SITE_PLAN"),
}
log = os.open("requests.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
os.write(log, f"{json.dumps(request | {'seen': seen})}\n".encode())
if f"crash:{hook}" in does:
    sys.exit("it broke")
if f"hang:{hook}" in does:
    time.sleep(999)
reply = globals()[hook]()
if f"error:{hook}" in does:
    reply["findings"] = [{"id": "bad", "severity": "error", "message": "it is bad"}]
if f"warning:{hook}" in does:
    reply["findings"] = [{"id": "doubtful", "message": "it may be bad"}]
print(json.dumps(reply))
