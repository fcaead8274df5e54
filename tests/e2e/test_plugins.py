"""External plugins: the protocol, and everything that one can do wrong."""

import json
import sys

import pytest

from harness import DUMP_ENV, ROOT, finding_ids, is_alive, variables

TRUE = ["--no-python", "true"]


def plugin(box, hooks, body, name="mine", extra=""):
    """A Python plugin whose body sees `request` and fills in `reply`. Returns its TOML table."""
    head = (
        f"#!{sys.executable} -S\nimport json, os, sys\nrequest = json.loads(sys.stdin.readline())\n"
        "hook, reply = request['hook'], {}\n"
        f"if hook == 'describe':\n    print(json.dumps({{'protocols': [1], 'hooks': {hooks}}}))\n    sys.exit()\n"
    )
    box.write(f"{name}.py", head + box.write("body", body).read_text() + "\nprint(json.dumps(reply))\n")
    return f'[plugin.{name}]\ncommand = "{name}.py"\n{extra}\n'


def configure(box, *tables):
    box.env["GPULAUNCH_CONFIG"] = box.write("c.toml", "".join(tables))


def sets(name, value, action="default"):
    return f"reply['changes'] = [{json.dumps({'action': action, 'name': name, 'value': value, 'why': 'a test'})}]"


@pytest.mark.parametrize(("gigabytes", "status"), [(0.001, 0), (1e9, 69)])
def test_the_example_plugin(box, gigabytes, status):
    example = ROOT / "examples" / "plugins" / "scratch_space.py"
    configure(
        box,
        f'[plugin.scratch]\ncommand = "{example}"\nsettings = {{ path = "{box.directory}", gigabytes = {gigabytes} }}',
    )
    job = box.run("--nodes=2", box.write("w.py", DUMP_ENV), status=status)
    if status == 0:
        assert box.worker_env(1)["TRITON_CACHE_DIR"] == f"{box.directory}/triton"
    else:
        assert "--ignore scratch.full" in job.err
        assert not box.exists("env.0.json")
        box.run("--ignore=scratch.full", *TRUE)


def test_two_rounds_of_pair_tests_find_the_bad_node(box):
    configure(
        box,
        plugin(
            box,
            ["inspect", "decide", "measure"],
            """
        import socket
        if hook == "inspect":
            reply["facts"] = {"broken": request["node"]["host"].endswith("#2")}
        elif hook == "measure":
            with socket.create_server(("127.0.0.1", 0)) as server:
                print(json.dumps({"exchange": server.getsockname()[1]}), flush=True)
                peers = json.loads(sys.stdin.readline())
                with socket.create_connection(("127.0.0.1", peers["next"])) as out:
                    out.sendall(b"?" if request["node"]["facts"]["mine"]["broken"] else request["task"].encode())
                reply["result"] = server.accept()[0].recv(9).decode() == request["task"]
        elif request["phase"] == "verify":
            failed = [
                {n for g in done["groups"] for n in g["nodes"] if not all(r["result"] for r in g["results"])}
                for done in request["rounds"]
            ]
            if len(failed) < 2:
                pairs = [[[0, 1], [2, 3]], [[0, 2], [1, 3]]][len(failed)]
                reply["round"] = {"exchange": True, "groups": [{"nodes": p, "task": f"pair{p[0]}"} for p in pairs]}
                reply["state"] = (request["state"] or 0) + 1
            else:
                host = request["nodes"][(failed[0] & failed[1]).pop()]["host"]
                message = f"{request['state']} rounds"
                reply["findings"] = [{"id": "bad", "severity": "error", "node": host, "message": message}]
    """,
        ),
    )
    report = box.run("doctor", "--json", "--nodes=4", status=69).json
    (finding,) = (f for f in report["findings"] if f["severity"] == "error")
    assert (finding["id"], finding["node"][-2:], finding["message"]) == ("mine.bad", "#2", "2 rounds")


def test_hooks_run_in_order_and_plans_reach_their_nodes(box):
    hooks = ["prepare", "inspect", "decide", "configure", "diagnose", "cleanup"]
    body = """
        if request["node"]["host"].endswith("#0"):
            print(os.path.basename(sys.argv[0])[0], hook, file=open("calls", "a"))
        if hook == "decide":
            reply = {"plan": "all", "node_plans": ["first", "second"]}
        if hook == "configure":
            value = request["plan"] + request["node_plan"] + str(sorted(request["node"]["facts"]))
            reply["changes"] = [{"action": "default", "name": "PLAN", "value": value, "why": "a test"}]
        if hook == "diagnose":
            reply["findings"] = [{"id": "why", "severity": "note", "message": f"status {request['failure']['status']}"}]
    """
    configure(box, 'plugins = ["z", "a"]\n', plugin(box, hooks, body, "z"), plugin(box, ["cleanup"], body, "a"))
    job = box.run("--nodes=2", "--no-python", "sh", "-c", 'echo "$PLAN"; exit 7', status=7)
    assert "allsecond['z']" in job.out
    assert "status 7 [z.why]" in job.err
    expected = "z prepare,z inspect,z decide,z configure,z decide,z diagnose,a cleanup,z cleanup"
    assert (box.directory / "calls").read_text().splitlines() == expected.split(",")


def test_an_audit_runs_beside_the_other_checks_and_can_still_stop_the_launch(box):
    body = """
        import time
        if hook == "inspect":
            reply = {"facts": "early", "audit": True}
        elif hook == "audit":
            while not os.path.exists("verify"):
                time.sleep(0.01)
            reply["facts"] = "late"
        elif request["phase"] == "audit":
            seen = [node["facts"]["mine"] for node in request["nodes"]]
            reply["findings"] = [{"id": "bad", "severity": "error", "message": f"saw {seen}"}]
        else:
            open(request["phase"], "w")
    """
    configure(box, plugin(box, ["inspect", "audit", "decide"], body))
    assert "saw ['late', 'late']" in box.run("--nodes=2", *TRUE, status=69).err
    box.run("--check=off", *TRUE)


MISDEEDS = {
    "hangs": ("import time; time.sleep(999)", "timeout", "gave no answer within 3 s"),
    "ignores SIGTERM": (
        "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(999)",
        "timeout",
        "no answer",
    ),
    "crashes": ("os.abort()", "failed", "was killed by SIGABRT"),
    "fails": ("sys.exit('disk on fire')", "failed", "exited with status 1: disk on fire"),
    "floods stdout": ("while True: print('x' * 9999)", "failed", "printed more than the limit"),
    "floods stderr": ("while True: print('x' * 999999, file=sys.stderr)", "failed", "printed more than the limit"),
    "prints garbage": (
        r"os.write(1, b'\x1b[2J\xff hello')",
        "failed",
        r"it is not one JSON value, and begins: \x1b[2J",
    ),
    "prints nothing": ("sys.exit()", "failed", "it printed nothing"),
    "nests deeply": ("print('[' * 99999 + ']' * 99999); sys.exit()", "failed", "it is not one JSON value"),
    "replies with a list": ("reply = []", "failed", "expected an object"),
    "invents a severity": (
        "reply['findings'] = [{'id': 'x', 'message': 'y', 'severity': 'fatal'}]",
        "failed",
        "'fatal' is not one of",
    ),
    "names no variable": (sets("A; rm", "b"), "failed", "'A; rm' is not a variable's name"),
}


@pytest.mark.parametrize("misdeed", MISDEEDS)
def test_a_broken_plugin_is_named_and_the_launch_goes_on(box, misdeed):
    body, kind, words = MISDEEDS[misdeed]
    configure(
        box, plugin(box, ["inspect"], f"open('plugin.pid', 'w').write(str(os.getpid()))\n{body}", extra="timeout = 3")
    )
    job = box.run("--no-python", "echo", "ran")
    assert job.out == "ran\n"
    (line,) = (line for line in job.err.splitlines() if f"[mine.plugin_{kind}]" in line)
    assert words in line
    assert "\x1b" not in job.err
    assert not is_alive(box.pid("plugin"))


@pytest.mark.parametrize("hook", ["prepare", "decide", "measure", "configure", "cleanup"])
def test_a_required_plugin_that_hangs_in_any_hook_cannot_hang_the_launch(box, hook):
    configure(
        box,
        plugin(
            box,
            ["prepare", "decide", "measure", "configure", "cleanup"],
            f"""
        if hook == "{hook}" and (hook == "decide" or request["node"]["host"].endswith("#1")):
            __import__("time").sleep(999)
        if hook == "decide" and not request["rounds"]:
            reply["round"] = {{"groups": [{{"nodes": [0, 1]}}]}}
    """,
            extra="timeout = 3\nrequired = true",
        ),
    )
    assert (
        f"plugin mine in {hook} gave no answer"
        in box.run("--nodes=2", *TRUE, status=0 if hook == "cleanup" else 69).err
    )


@pytest.mark.parametrize(("nodes", "words"), [([0], "came to no verdict"), ([0, 5], "names node 5"), ([0, 0], "twice")])
def test_endless_or_impossible_rounds_are_cut_off(box, nodes, words):
    reply = {"protocols": [1], "hooks": ["decide", "measure"], "round": {"groups": [{"nodes": nodes}]}}
    box.write("gpulaunch-loop", f"#!/bin/sh\necho '{json.dumps(reply)}'\n")
    configure(box, 'plugins = ["loop"]')
    assert words in box.run(*TRUE).err


def test_a_child_that_keeps_the_plugins_pipe_open_does_not_hold_the_launch_up(box):
    body = "import subprocess\nopen('child.pid', 'w').write(str(subprocess.Popen(['sleep', '999']).pid))\n" + sets(
        "A", "b"
    )
    configure(box, plugin(box, ["configure"], body, extra="timeout = 999"))
    assert box.run("--no-python", "printenv", "A").out == "b\n"
    assert not is_alive(box.pid("child"))


def test_a_plugin_for_another_protocol_is_named(box):
    box.write("new.sh", "#!/bin/sh\necho '{\"protocols\": [2]}'\n")
    configure(box, '[plugin.new]\ncommand = "./new.sh"')
    assert "does not list 1" in box.run(*TRUE).err


def test_two_plugins_that_disagree_over_a_variable_are_an_error_unless_the_user_decides(box):
    configure(box, plugin(box, ["configure"], sets("GLOO_SOCKET_IFNAME", "eth9")))
    assert "plugins network and mine disagree over GLOO_SOCKET_IFNAME" in box.run(*TRUE, status=69).err
    box.run(*TRUE, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_a_plugins_text_stays_text_in_the_shell(box):
    value = "a'b $(touch hacked) `touch hacked`\n"
    change = {"action": "default", "name": "ODD", "value": value, "why": "one\ntouch hacked"}
    configure(box, plugin(box, ["configure"], f"reply['changes'] = [{change!r}]"))
    assert box.spawn(["sh", "-c", box.run("env").out + 'printf %s "$ODD"']).ends_with(0).out == value
    assert not box.exists("hacked")
    assert variables(box.run("env", "--json").json)["ODD"] == value


@pytest.mark.parametrize(("nodes", "unfit", "status"), [("2:3", 0, 0), ("2:3", 2, 0), ("3", 2, 69)])
def test_a_job_that_can_shrink_starts_without_an_excluded_host(box, nodes, unfit, status):
    body = f"reply['exclude'] = [n['host'] for n in request['nodes'] if n['host'].endswith('#{unfit}')]"
    configure(box, plugin(box, ["decide"], body))
    box.run("--nodes", nodes, "--report=report.json", box.write("w.py", DUMP_ENV), status=status)
    assert finding_ids(box.read_json("report.json"), "warning" if status == 0 else "error") == ["mine.host_excluded"]
    if status == 0:
        assert [box.worker_env(rank)["WORLD_SIZE"] for rank in (0, 1)] == ["2", "2"]


ATTEMPTS = ["--nodes=2", "--max-restarts=2", "--no-python", "sh", "-c"]
# Both ranks print before either fails.
PRINT_MINE = """
    attempt=$TORCHELASTIC_RESTART_COUNT; echo $attempt=$MINE; touch $attempt.$RANK
    until [ -e $attempt.0 -a -e $attempt.1 ]; do sleep .01; done; exit 1
"""


@pytest.mark.parametrize("hook", ["prepare", "inspect", "decide", "configure", "diagnose"])
def test_a_plugin_that_breaks_once_is_whole_again_in_the_next_attempt(box, hook):
    body = f"""
        if hook == "{hook}" and request["node"]["host"].endswith("#0") and not os.path.exists("broke"):
            open("broke", "w")
            sys.exit(1)
        print(hook, file=open("calls" + request["node"]["host"][-1], "a"))
        if hook == "configure":
            {sets("MINE", "1")}
    """
    configure(box, plugin(box, ["prepare", "inspect", "decide", "configure", "diagnose"], body))
    job = box.run(*ATTEMPTS, PRINT_MINE, status=1)
    first = ["0=1", "0=1"] if hook in ("decide", "diagnose") else ["0=", "0=1"]
    assert sorted(job.out.split()) == [*first, "1=1", "1=1", "2=1", "2=1"]
    assert "[mine.plugin_failed]" in job.err
    assert ("[mine.plugin_skipped]" in job.err) == (hook in ("prepare", "inspect", "decide"))
    assert [(box.directory / f"calls{node}").read_text().count("prepare") for node in (0, 1)] == [1, 1]


def test_checks_that_run_again_start_from_fresh_facts(box):
    body = """
        full = os.path.exists("full")
        if hook == "inspect":
            reply["facts"] = [full, request["job"]["restart"]]
            reply["findings"] = [{"id": "full", "severity": "error", "message": "no room"}] * full
    """
    configure(box, plugin(box, ["inspect"], body))
    job = box.run(*ATTEMPTS, "echo $TORCHELASTIC_RESTART_COUNT; touch full; echo CUDA error >&2; exit 1", status=75)
    assert "no room [mine.full]" in job.err
    assert set(job.out.split()) == {"0"}


@pytest.mark.parametrize("field", ["plan", "details", "state"])
def test_a_reply_may_nest_as_deep_as_the_limit_says(box, field):
    configure(box, plugin(box, ["decide", "configure"], f"reply['{field}'] = json.loads('[' * 99 + ']' * 99)"))
    assert "mine" not in box.run("--nodes=2", "--report=r", *TRUE).err


@pytest.mark.parametrize("hook", ["diagnose", "cleanup"])
def test_thousands_of_last_findings_are_condensed(box, hook):
    configure(box, plugin(box, [hook], "reply['findings'] = [{'id': 'x', 'message': str(n)} for n in range(5000)]"))
    job = box.run("--no-python", "false", status=1)
    assert (job.err.count("[mine.x]"), job.err.count("and 4984 more like it")) == (16, 1)


def test_a_number_that_fits_no_integer_is_the_plugins_fault(box):
    configure(box, plugin(box, ["decide"], "reply['round'] = {'groups': [{'nodes': [1e300]}]}"))
    assert "is out of range" in box.run(*TRUE).err
