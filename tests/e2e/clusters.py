"""A real Slurm, real ssh servers and real containers, on test hosts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BINARY, ROOT, free_port, wait_until


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name, path=f"{os.defpath}:/usr/sbin")]:
        pytest.skip(f"needs {missing[0]}")


def start_slurm(box, lab, prefix="n", more=""):
    """Returns the login host of a cluster on the hosts n1 to n3, with 8 GPUs each. `prefix` starts the nodes' names."""
    require("slurmctld", "slurmd", "munged")
    names = ["login", "n1", "n2", "n3"]
    known = "".join(f"10.1.0.{number} {name}\n" for number, name in enumerate(names, 1))
    hosts = lab.hosts(*names)
    home = box.directory / "slurm"
    # A requeued job waits for cred_expire.
    box.env["SLURM_CONF"] = box.write(
        "slurm/slurm.conf",
        f"""
        ClusterName=test
        SlurmctldHost=login
        SlurmUser=root
        AuthInfo=socket={home}/munge,cred_expire=10
        StateSaveLocation={home}
        SlurmdSpoolDir={home}/%n
        SlurmctldPidFile={home}/login.pid
        SlurmdPidFile={home}/%n.pid
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
        MailProg=/bin/true
        KillWait=30
        GresTypes=gpu
        NodeName={prefix}[1-3] NodeHostname=n[1-3] CPUs=16 Gres=gpu:h100:8
        PartitionName=all Nodes=ALL Default=YES State=UP
        """
        + more,
    )
    box.write("slurm/gres.conf", f"Name=gpu Type=h100 File={home}/nvidia[0-7]")
    # slurmd takes any character device for a GPU.
    for number in range(8):
        (home / f"nvidia{number}").symlink_to(os.devnull)
    # slurmd would look for the cgroup mounts, which a test host's own /sys hides.
    box.write("slurm/cgroup.conf", "CgroupPlugin=cgroup/v1")
    (home / "key").touch(0o600)
    (home / "key").write_bytes(os.urandom(128))
    files = [f"--key-file={home}/key", f"--pid-file={home}/munge.pid", f"--seed-file={home}/seed"]
    box.spawn(["munged", "--foreground", "--force", f"--socket={home}/munge", *files])
    wait_until((home / "munge").exists)
    for host in hosts:
        host.sh(f"printf '127.0.0.1 localhost\n{known}' >/etc/hosts")
        box.spawn([*host, "slurmctld" if host is hosts[0] else "slurmd", "-D"])
    wait_until(lambda: slurm_says(box, hosts[0], "sinfo", "-h", "-t", "idle", "-o", "%D") == "3", "Slurm", 60)
    return hosts[0]


def step_on_one_node(box, tasks, *arguments, env=lambda task: {}, **options):
    """Launchers with the variables that srun would give them."""
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "n7", "SLURM_NODEID": 0}
    step |= {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_TASKS_PER_NODE": tasks}
    own = [{"SLURM_PROCID": task, "SLURM_LOCALID": task} | env(task) for task in range(tasks)]
    return [box.start(*arguments, env=step | variables, **options) for variables in own]


def gpus_used(box):
    """Each worker's node, and the GPU that its LOCAL_RANK selects."""
    used = []
    for env in map(box.worker_env, range(int(box.worker_env(0)["WORLD_SIZE"]))):
        visible = env.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
        used.append((env.get("SLURMD_NODENAME"), visible[int(env["LOCAL_RANK"])]))
    return used


def slurm_says(box, login, *command):
    env = {name: str(value) for name, value in box.env.items() if value is not None}
    return subprocess.run([*login, *command], env=env, cwd=box.directory, capture_output=True, text=True).stdout.strip()


def start_ssh_servers(box, client, servers):
    """The servers, at 10.1.0.2 and on, are node1 and on in the client's ssh configuration alone. Homes differ."""
    require("sshd", "ssh")
    keys = box.write("ssh/known", "").parent
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name], check=True)
    box.write("ssh/known", "test " + (keys / "host.pub").read_text())
    aliases = "".join(f"Host node{number}\nHostName 10.1.0.{number + 1}\n" for number in range(1, 9))
    config = box.write(
        "ssh/config",
        f"{aliases}Host *\nIdentityFile {keys}/user\nUserKnownHostsFile {keys}/known\n"
        "HostKeyAlias test\nBatchMode yes\n",
    )
    client.sh(f"mount --bind {config} /etc/ssh/ssh_config")
    for number, server in enumerate(servers, 1):
        home = box.write(f"home{number}/.bashrc", "printf 'a chatty login'").parent
        options = [f"HostKey={keys}/host", f"AuthorizedKeysFile={keys}/user.pub", f"SetEnv=HOME={home}"]
        options += ["PidFile=none", "StrictModes=no", "UsePAM=no", "UseDNS=no"]
        server.sh("mount -t tmpfs -o mode=755 run /run; mkdir /run/sshd")
        box.spawn([*server, "/usr/sbin/sshd", "-De", "-f/dev/null", *(f"-o{o}" for o in options)]).wait_for("listening")


def start_etcd(box, *flags, on=(), address="127.0.0.1", scheme="http", port=None):
    """A real one. Its `endpoint` is HOST:PORT."""
    require("etcd")
    port = port or free_port()
    url, peers = f"{scheme}://{address}:{port}", f"http://127.0.0.1:{free_port()}"
    command = ["etcd", f"--data-dir=etcd-{port}", f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
    command += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
    etcd = box.spawn([*on, *command, f"--initial-cluster=default={peers}", *flags]).wait_for("ready to serve client")
    etcd.port, etcd.endpoint = port, f"{address}:{port}"
    return etcd


class Podman:
    """Its image is examples/Dockerfile on an empty base, with this machine's programs and Python mounted in."""

    def __init__(self, box, lab):
        require("podman", "runc", "buildah")
        self.box, self.cgroup = box, f"gpulaunch-test-{os.getpid()}"
        # With private mounts for its locks, and this machine's /sys, where the cgroups are.
        self.engine = lab.engine()
        self.engine.sh("for d in /dev/shm /var/lib/containers; do mkdir -p $d; mount -t tmpfs none $d; done")
        directories = {"/usr", sys.prefix, sys.base_prefix} - {"/usr/local"}
        self.mounts = [f"--volume={directory}:{directory}:ro" for directory in sorted(directories)]
        base = box.write("base/etc/passwd", "root:x:0:0::/root:/bin/sh\n").parents[1]
        for name in ("bin", "lib", "lib64"):
            (base / name).symlink_to(f"usr/{name}")
        path = f"ENV=PATH=/opt/bin:{Path(sys.executable).parent}:/usr/bin"
        self.run("import", "-c", path, shutil.make_archive(base, "tar", base), "localhost/base")
        # The mounted /usr would hide the image's own.
        recipe = (ROOT / "examples/Dockerfile").read_text().replace("/usr/local/bin/", "/opt/bin/")
        context = box.write("context/Dockerfile", recipe).parent
        shutil.copy(BINARY, context)
        shutil.copy(ROOT / "examples/train.py", context)
        build = [
            "build",
            "--pull-never",
            "--isolation=chroot",
            "--build-arg=BASE=localhost/base",
            "--tag=localhost/job",
        ]
        self.built = self.run(*build, *self.mounts, context)

    def start(self, *arguments):
        home = "/var/lib/containers"
        storage = [f"--root={home}/root", f"--runroot={home}/run", f"--tmpdir={home}/tmp", "--storage-driver=vfs"]
        plain = ["--cgroup-manager=cgroupfs", "--events-backend=none", "--runtime=runc"]
        return self.box.spawn(
            [*self.engine, "podman", *storage, f"--network-config-dir={home}/net", *plain, *arguments]
        )

    def run(self, *arguments):
        return self.start(*arguments).ends_with(0)

    def container(self, name, host, *command, flags=()):
        """As a user with no name or home, on a read-only root."""
        limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096", f"--cgroup-parent=/{self.cgroup}"]
        place = [f"--name={name}", f"--hostname={name}", f"--network=ns:/proc/{host.holder.pid}/ns/net", "--dns=none"]
        confined = ["--user=4711:4711", "--passwd=false", "--read-only", "--read-only-tmpfs=false", "--cap-drop=all"]
        options = [*limits, "--cgroups=no-conmon", *place, *confined, *self.mounts, *flags]
        return self.start("run", "--pull=never", *options, "localhost/job", *command)

    def close(self):
        self.run("rm", "--all", "--force", "--time=0")
        for pattern in (self.cgroup, f"*/{self.cgroup}"):
            for group in Path("/sys/fs/cgroup").glob(pattern):
                subprocess.run(["find", group, "-depth", "-type", "d", "-delete"], check=False)
