"""The example manifests: agents with what their pods would get, and a real API server."""

import json
import os
import secrets

import pytest
import yaml

from harness import DUMP_ENV, ROOT, wait_until

MANIFESTS = ROOT / "examples" / "kubernetes"
DOMAIN = "team.svc.cluster.local"


def workload(name):
    return list(yaml.safe_load_all((MANIFESTS / f"{name}.yaml").read_text()))[-1]


def indexed_pods(name, job, subdomain, replica=None):
    """Each pod's host name, name in the DNS, arguments and variables."""
    (container,) = job["template"]["spec"]["containers"]
    known = {"JOB_INDEX": replica, "GPULAUNCH_TOKEN": "0123456789abcdef"}
    env = {entry["name"]: entry.get("value") or known[entry["name"]] for entry in container.get("env", [])}
    arguments = [word for word in container["args"] if word != "--require-rdma"]
    return [
        (f"{name}-{index}", f"{name}-{index}.{subdomain}.{DOMAIN}", arguments, env | {"JOB_COMPLETION_INDEX": index})
        for index in range(job["completions"])
    ]


def pods_of(kind):
    if kind in ("multus-rdma", "gke-a3-ultra"):
        job = workload(kind)
        return indexed_pods(job["metadata"]["name"], job["spec"], job["spec"]["template"]["spec"]["subdomain"])
    if kind == "jobset":
        (jobs,) = workload(kind)["spec"]["replicatedJobs"]
        spec = jobs["template"]["spec"]
        return [pod for n in range(jobs["replicas"]) for pod in indexed_pods(f"train-nodes-{n}", spec, "train", n)]
    arguments = workload("pytorchjob")["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"][0][
        "args"
    ]
    pods = []
    for rank, name in enumerate(["train-master-0", "train-worker-0", "train-worker-1"]):
        env = {"MASTER_ADDR": "train-master-0", "MASTER_PORT": 23456, "WORLD_SIZE": 3, "RANK": rank}
        if kind == "pytorchjob":
            env |= {
                "PET_MASTER_ADDR": "train-master-0",
                "PET_MASTER_PORT": 23456,
                "PET_NNODES": 3,
                "PET_NODE_RANK": rank,
            }
        pods.append((name, name, arguments, env))
    return pods


def start_pods(box, lab, pods):
    """The first pod's name resolves for the others only once they have missed it."""
    hosts = lab.hosts(*(name for name, *_ in pods))
    nodes = []
    for number, (host, (name, full_name, arguments, env)) in enumerate(zip(hosts, pods, strict=True), 1):
        host.sh(f"printf '127.0.0.1\tlocalhost\n10.1.0.{number}\t{full_name}\t{name}\n' >/etc/hosts")
        log = box.write(f"termination{number}", "")
        pod = {"KUBERNETES_SERVICE_HOST": "10.96.0.1", "GPULAUNCH_TERMINATION_LOG": log}
        nodes.append(box.start(*arguments, on=host, env=pod | env))
    for host, node in zip(hosts[1:], nodes[1:], strict=True):
        node.wait_for("the name does not resolve")
        host.sh(f"echo 10.1.0.1 {pods[0][1]} >>/etc/hosts")
    return nodes


@pytest.mark.parametrize("kind", ["multus-rdma", "gke-a3-ultra", "jobset", "pytorchjob", "pytorchjob without PET_"])
def test_each_kind_of_pod_finds_its_job(box, lab, kind):
    box.write("train.py", DUMP_ENV + "    print(os.environ['RANK'], os.environ['WORLD_SIZE'])")
    nodes = start_pods(box, lab, pods_of(kind))
    assert [node.ends_with(0).out for node in nodes] == [f"{rank} {len(nodes)}\n" for rank in range(len(nodes))]
    assert (box.directory / "termination1").read_text() == ""


def test_pods_whose_host_names_are_fully_qualified_find_their_job(box, lab):
    box.write("train.py", "import os; print(os.environ['WORLD_SIZE'])")
    nodes = start_pods(box, lab, [(full_name, full_name, *rest) for _, full_name, *rest in pods_of("jobset")])
    assert [node.ends_with(0).out for node in nodes] == ["4\n"] * 4


@pytest.mark.parametrize("path", sorted(MANIFESTS.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_manifest_gives_nccl_shared_memory(path):
    manifest = json.dumps(workload(path.stem))
    assert manifest.count('"containers"') == manifest.count('"mountPath": "/dev/shm"') == manifest.count('"Memory"')


def test_the_cause_of_a_failure_goes_to_every_pods_termination_log(box, lab):
    box.script("time.sleep(999) if rank == 0 else {}['labels']", "train.py")
    for number, node in enumerate(start_pods(box, lab, pods_of("gke-a3-ultra")), 1):
        node.ends_with(1)
        cause = (box.directory / f"termination{number}").read_text()
        assert cause.startswith("the job failed: rank 1 on train-ultra-1")
        assert "KeyError: 'labels'" in cause
    log = box.write("termination", "")
    box.run("--nodes=2", "train.py", env={"KUBERNETES_SERVICE_HOST": "a", "GPULAUNCH_TERMINATION_LOG": log}, status=2)
    assert "not in an Indexed Job or JobSet with a subdomain" in log.read_text()


@pytest.mark.slow
def test_a_real_api_server_accepts_the_built_in_kinds(box, lab):
    programs = ROOT / "build/kubernetes/bin"
    if not programs.exists():
        pytest.skip("needs kube-apiserver and etcd")
    host, token, home = lab.host("api"), secrets.token_hex(), box.directory
    box.write("tokens", f"{token},admin,1,system:masters")
    box.spawn(["openssl", "genrsa", "-out", "key", "2048"]).ends_with(0)
    etcd = "http://127.0.0.1:2379"
    box.spawn([*host, programs / "etcd", "--listen-client-urls", etcd, "--advertise-client-urls", etcd])
    flags = f"""--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --cert-dir={home}
        --endpoint-reconciler-type=none --token-auth-file=tokens --service-cluster-ip-range=10.96.0.0/24
        --service-account-issuer=https://127.0.0.1 --service-account-key-file=key
        --service-account-signing-key-file=key"""
    box.spawn([*host, programs / "kube-apiserver", *flags.split()])

    def kubectl(*arguments):
        server = [
            "--server=https://127.0.0.1:6443",
            f"--token={token}",
            f"--certificate-authority={home}/apiserver.crt",
        ]
        return box.spawn(
            [*host, programs / "kubectl", f"--kubeconfig={os.devnull}", *server, *arguments]
        ).process.wait()

    wait_until(lambda: kubectl("get", "--raw=/readyz") == 0, "the API server")
    for name in ("multus-rdma", "gke-a3-ultra"):
        assert kubectl("apply", "--dry-run=server", "-f", MANIFESTS / f"{name}.yaml") == 0, box.launches[-1].err
    misspelt = box.write("bad.json", json.dumps(workload("multus-rdma")).replace("subdomain", "subDomain"))
    assert kubectl("apply", "--dry-run=server", "-f", misspelt) != 0
