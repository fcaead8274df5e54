"""Test hosts: network, mount and hostname namespaces, joined by bridges that lead nowhere else."""

import ctypes
import os
import shutil
import subprocess

CLONE_NEWNET = 0x40000000
JOB = ["--rdzv-endpoint=10.1.0.1:29400"]


def doctor(box, hosts, *flags, status=0, env=None, each=None):
    """Every host's report. `each` has further flags for each host."""
    nodes = [
        box.start("doctor", "--json", f"--nodes={len(hosts)}", *JOB, *flags, *own, on=host, env=env)
        for host, own in zip(hosts, each or [[]] * len(hosts), strict=True)
    ]
    return [node.ends_with(status).json for node in nodes]


def isolate_network():
    """Moves this process to a network namespace with only loopback. False where that is not allowed."""
    if os.geteuid() != 0 or not shutil.which("ip") or ctypes.CDLL(None).unshare(CLONE_NEWNET) != 0:
        return False
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return True


class Namespace:
    """Lasts as long as the process that holds it, so a killed test run leaves nothing behind."""

    def __init__(self, setup):
        script = f"{setup} && ip link set lo up && echo up && exec cat"
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", script]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline() == b"up\n"

    def __iter__(self):
        """The command prefix that enters it."""
        return iter(["nsenter", f"--target={self.holder.pid}", "--net", "--uts", "--mount", "--wd=."])

    def sh(self, script):
        return subprocess.run([*self, "sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout

    def sent_bytes(self, interface):
        return int(self.sh(f"cat /sys/class/net/{interface}/statistics/tx_bytes"))

    def drop(self, rule):
        """Silently drops the incoming packets that match an nftables expression."""
        self.sh(
            f"nft 'add table inet t; add chain inet t c {{ type filter hook input priority 0; }}; "
            f"add rule inet t c {rule} drop'"
        )

    def close(self):
        self.holder.communicate()


class Lab:
    def __init__(self, directory):
        self.directory = directory
        self.switch = Namespace("true")
        self.namespaces = [self.switch]
        self.bridges = set()
        self.cables = 0

    def host(self, name, etc_hosts=""):
        """Its own name resolves to 127.0.1.1, as on Debian, and there is no name server."""
        files = self.directory / f"host-{len(self.namespaces)}"
        files.mkdir()
        (files / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n{etc_hosts}\n")
        (files / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        self.namespaces.append(
            Namespace(
                f"hostname {name} && mount -t sysfs sysfs /sys && mount --bind {files}/hosts /etc/hosts"
                f" && mount --bind {files}/resolv.conf /etc/resolv.conf"
            )
        )
        return self.namespaces[-1]

    def engine(self):
        """For a container engine: no network, and private mounts."""
        self.namespaces.append(Namespace("true"))
        return self.namespaces[-1]

    def plug(self, host, network, interface, address, rate=None):
        if network not in self.bridges:
            self.switch.sh(f"ip link add {network} up type bridge")
            self.bridges.add(network)
        self.cables += 1
        self.switch.sh(
            f"ip link add c{self.cables} up master {network} type veth peer name {interface} netns {host.holder.pid}"
        )
        host.sh(
            f"ip address add {address} dev {interface} {'nodad' if ':' in address else ''}; "
            f"ip link set {interface} up; until ip link show {interface} | grep -q 'state UP'; do sleep .02; done"
        )
        if rate:
            host.sh(f"tc qdisc add dev {interface} root tbf rate {rate} burst 32kb latency 50ms")

    def hosts(self, *names, address="10.1.0.{}/24", rate=None):
        """On one network as eth0, numbered from 1."""
        hosts = [self.host(name) for name in names]
        self.wire(hosts, "eth0", address, rate)
        return hosts

    def wire(self, hosts, interface, address, rate=None):
        for number, host in enumerate(hosts, 1):
            self.plug(host, f"b-{interface}", interface, address.format(number), rate)

    def case_a(self):
        """Three pods: a slow eth0 with the default route, and a fast net1."""
        hosts = self.hosts("pod1", "pod2", "pod3", rate="100mbit")
        self.wire(hosts, "net1", "10.2.0.{}/24")
        for host in hosts:
            host.sh("ip route add default via 10.1.0.254 dev eth0")
        return hosts

    def close(self):
        for namespace in self.namespaces:
            namespace.close()
