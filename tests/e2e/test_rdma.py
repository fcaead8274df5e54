"""The RDMA plan: which ports, GIDs and variables a node chooses, on replayed trees and test hosts."""

import pytest

from fabrics import WITHOUT_IPC_LOCK, fabric, port_lists
from harness import STANDINS, alarms, finding_ids, message, variables
from hosts import doctor
from machines import give_gpus
from trees import Tree, usual_gids

SWITCH = "pci0000:00/0000:00:01.0/0000:01:00.0"


@pytest.fixture
def tree(box):
    return Tree(box.directory / "tree")


@pytest.fixture
def pod(lab):
    (host,) = lab.hosts("pod")
    lab.plug(host, "fabric", "net1", "10.2.0.1/24")
    return host


@pytest.fixture
def plan(box, tree, pod):
    def run(*flags, on=None, **options):
        return box.run("env", "--json", "--sysroot", tree, *flags, on=on or pod, **options).json

    return run


def with_nccl(box, release):
    give_gpus(box, 1)
    box.env["STANDIN_NCCL_VERSION"] = release


def test_a_pod_with_ipoib_on_its_second_network_gets_rdma(tree, plan):
    guid = "00:02:c9:03:00:f9:bf:a1"
    tree.port("mlx5_2").write("sys/class/infiniband/mlx5_2/ports/1/gids/0", "fe80:0000:0000:0000:0002:c903:00f9:bfa1")
    tree.port("mlx5_3", granted=False)
    tree.netdev("net1", type=32, address=f"80:00:00:48:fe:80:00:00:00:00:00:00:{guid}")
    report = plan()
    assert variables(report) == {
        "NCCL_SOCKET_IFNAME": "=net1",
        "GLOO_SOCKET_IFNAME": "net1",
        "NCCL_IB_HCA": "=mlx5_2:1",
        "UCX_NET_DEVICES": "mlx5_2:1,net1",
    }
    assert report["findings"] == []


def test_a_machine_without_rdma_gets_no_rdma_variable_and_fails_only_when_rdma_is_required(tree, plan):
    tree.port("mlx5_0", state="1: DOWN")
    assert sorted(variables(plan("--strict"))) == ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES"]
    assert "ports are down" in message(plan("--require-rdma", status=69), "network.rdma_missing")


def test_a_missing_verbs_library_is_named(tree, plan, pod):
    tree.port("mlx5_0")
    assert variables(plan("--require-rdma"))["NCCL_NET"] == "IB"
    pod.sh("mount --bind /dev/null $(readlink -f /usr/lib/*/libibverbs.so.1)")
    report = plan()
    assert "mlx5_0:1 (InfiniBand, 400 Gb/s) is active, but goes unused: libibverbs.so.1" in message(
        report, "network.rdma_unusable"
    )
    assert not {"NCCL_NET", "NCCL_IB_HCA"} & set(variables(report))
    assert finding_ids(plan("--require-rdma", status=69), "error") == ["network.rdma_unusable"]


def test_the_real_library_having_no_provider_is_named(box, tree, pod):
    tree.port("mlx5_0").mount_on(pod)
    assert "no provider" in message(box.run("env", "--json", on=pod).json, "network.rdma_unusable")


def test_a_device_that_is_listed_and_refuses_to_open_is_named_with_the_reason(box, tree, pod):
    tree.roce("mlx5_bond_0", "net1", "10.2.0.1", rate=25).mount_on(pod)
    pod.sh("mount --bind -o ro /dev/infiniband /dev/infiniband")
    report = box.run("env", "--json", on=pod).json
    assert "/dev/infiniband/uverbs0: Read-only file system" in message(report, "network.rdma_unusable")
    assert "--device /dev/infiniband" in report["findings"][0]["fix"]


def test_a_slow_usable_port_does_not_hide_a_fabric_that_was_not_granted(tree, plan):
    tree.port("mlx5_0", granted=False).roce("mlx5_1", "eth0", "10.1.0.1", rate=25)
    assert "mlx5_0:1" in message(plan(), "network.rdma_unusable")


@pytest.mark.parametrize(
    ("ports", "expected"),
    [
        ({"mlx5_1": ("InfiniBand", 400), "mlx5_11": ("InfiniBand", 100)}, "=mlx5_1:1"),
        ({"a": ("InfiniBand", 100), "b": ("InfiniBand", 100), "mlx5_2": ("Ethernet", 100)}, "=a:1,b:1"),
        ({"ibp0": ("Ethernet", 400), "ibp1": ("Ethernet", 400), "roce0": ("InfiniBand", 200)}, "=ibp0:1,ibp1:1"),
        ({"usnic_0": ("Unknown", 400), "rocep1": ("InfiniBand", 56)}, "=rocep1:1"),
    ],
)
def test_one_link_layer_and_one_rate_class_are_chosen_whatever_the_names(tree, plan, ports, expected):
    for device, (layer, rate) in ports.items():
        tree.port(device, layer, rate)
    entry = plan("--strict")["env"]["NCCL_IB_HCA"]
    assert entry["value"] == expected
    assert all(device in entry["why"] for device in ports if f"{device}:" not in expected and device != "usnic_0")


def test_one_fast_port_does_not_evict_the_rails(tree, plan):
    for number in range(32):
        tree.port(f"mlx5_{number}", rate=200)
    ports = variables(plan("--strict"))["NCCL_IB_HCA"]
    tree.port("a_storage", rate=400)
    assert variables(plan("--strict"))["NCCL_IB_HCA"] == ports


def test_a_slower_port_is_kept_where_it_is_the_gpus_nearest(tree, plan):
    gpu_beside_nic(tree, rate=100).pci("pci0000:80/0000:81:00.0", "15b3:1021").port("far", pci="0000:81:00.0")
    assert variables(plan())["NCCL_IB_HCA"] == "=far:1,mlx5_0:1"


@pytest.mark.parametrize(("sign", "rate"), [("mark", 25), ("distance", 100), ("speed", 400)])
def test_the_ports_that_manage_the_nvswitches_are_not_taken_for_a_fabric(box, tree, plan, sign, rate):
    for function in range(4):
        tree.pci(f"pci0000:80/0000:81:00.{function}", "15b3:1021")
        tree.port(f"mlx5_{function}", rate=100, pci=f"0000:81:00.{function}")
    tree.pci(f"{SWITCH}/0000:02:01.0/0000:04:00.0", "15b3:1021")
    tree.roce("mlx5_4", "net1", "10.2.0.1", rate=rate, pci="0000:04:00.0")
    if sign == "mark":
        tree.write("sys/devices/pci0000:80/0000:81:00.0/vpd", b"\x82SN\x06secretVA\x20MLX:MN=MLNX:SMDL=SW_MNG")
    if sign == "distance":
        tree.gpu(f"{SWITCH}/0000:02:00.0/0000:03:00.0")
    assert variables(plan("--strict"))["NCCL_IB_HCA"] == "=mlx5_4:1"
    box.run("snapshot", "--sysroot", tree, "saved")
    assert {file.read_text() for file in (box.directory / "saved").rglob("vpd")} <= {"SMDL=SW_MNG"}


def test_a_pod_without_the_ports_interfaces_uses_the_hosts_gids(box, lab):
    with_nccl(box, 22005)
    layouts = [{"mlx5_0": {"layer": "Ethernet", "gids": usual_gids("ens1", f"10.7.0.{n}")}} for n in (1, 2)]
    hosts = fabric(box, lab, *layouts)
    for report in [box.run("env", "--json", on=hosts[0]).json, *doctor(box, hosts)]:
        assert (alarms(report), variables(report)["NCCL_IB_GID_INDEX"]) == ([], "3")


def test_a_plugin_such_as_sharps_is_not_shut_out(box, tree, plan):
    tree.port("mlx5_0")
    (box.directory / "libnccl-net.so").symlink_to(STANDINS / "nccl" / "libnccl.so.2")
    env = {"LD_LIBRARY_PATH": box.directory}
    assert "NCCL_NET" not in variables(plan("--require-rdma", env=env))
    assert variables(plan("--require-rdma", env=env | {"NCCL_NET_PLUGIN": "none"}))["NCCL_NET"] == "IB"


@pytest.mark.parametrize(
    ("release", "first", "expected"),
    [(2708, 0, "3"), (22005, 0, "3"), (22105, 4, "7"), (22501, 4, "7"), (22602, 4, None), (22809, 0, None)],
)
def test_the_gid_index_is_set_only_for_an_nccl_that_cannot_be_trusted_to_find_it(
    box, tree, plan, release, first, expected
):
    with_nccl(box, release)
    tree.roce("mlx5_0", "net1", "10.2.0.1", first=first).roce("mlx5_1", "net2", "10.152.4.12", first=first)
    report = plan("--strict")
    assert variables(report).get("NCCL_IB_GID_INDEX") == expected
    assert variables(report)["NCCL_IB_HCA"] == "=mlx5_0:1,mlx5_1:1"


def test_the_release_is_read_from_the_real_nccl(box, tree, plan):
    import torch

    tree.roce("mlx5_0", "net1", "10.2.0.1").roce("mlx5_1", "net2", "10.3.0.1", first=4)
    assert torch.cuda.nccl.version() >= (2, 26, 2)
    assert "NCCL_IB_GID_INDEX" not in variables(plan("--strict"))


@pytest.mark.parametrize(("release", "ports", "index"), [(22005, "=a:1,b:1", "3"), (22304, "=a:1,b:1,c:1", None)])
def test_ports_with_different_indices_under_an_old_nccl(box, tree, plan, release, ports, index):
    with_nccl(box, release)
    tree.roce("a", "net1", "10.2.0.1").roce("b", "net2", "10.3.0.1").roce("c", "net3", "10.4.0.1", first=4)
    report = plan()
    assert (variables(report)["NCCL_IB_HCA"], variables(report).get("NCCL_IB_GID_INDEX")) == (ports, index)
    assert alarms(report) == ["network.gid_index_differs"]


def test_an_ipv6_fabric_gets_its_family(box, tree, plan):
    with_nccl(box, 22809)
    tree.roce("mlx5_0", "net2", "fd02::5")
    found = variables(plan("--strict"))
    assert (found["NCCL_IB_ADDR_FAMILY"], found.get("NCCL_IB_GID_INDEX")) == ("AF_INET6", None)


def test_the_search_is_steered_past_an_address_that_is_not_this_pods(box, tree, plan):
    with_nccl(box, 22809)
    tree.port("mlx5_0", "Ethernet", gids=usual_gids("ens1", "169.254.0.7") | usual_gids("net1", "10.2.0.1", 4))
    found = variables(plan("--strict"))
    assert (found["NCCL_IB_ADDR_RANGE"], found["UCX_IB_GID_INDEX"]) == ("0.0.0.0/1", "7")


def test_roce_without_an_address_moves_the_job_to_tcp_and_says_why(tree, plan):
    tree.port("mlx5_0", "Ethernet", gids={})
    report = plan()
    assert (variables(report)["NCCL_NET"], variables(report)["NCCL_IB_DISABLE"]) == ("Socket", "1")
    assert "no GID" in message(report, "network.rdma_unusable")


def test_link_local_roce_that_cannot_be_tried_sets_nothing(tree, plan):
    tree.roce("mlx5_0", "net2", "169.254.1.1")
    report = plan()
    assert alarms(report) == ["network.rdma_inconclusive"]
    assert sorted(variables(report)) == ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]


def test_each_pod_gets_its_own_gid_index(box, lab):
    with_nccl(box, 22005)
    hosts = lab.hosts("a", "b")
    lab.wire(hosts, "net1", "172.20.1.{}/24")
    trees = [
        Tree(box.directory / f"pod{n}").port(
            "mlx5_4", "Ethernet", gids={2 + 2 * n + v - 1: (f"172.20.1.{n}", v, "net1") for v in (1, 2)}
        )
        for n in (1, 2)
    ]
    each = [["--sysroot", tree] for tree in trees]
    assert [variables(report)["NCCL_IB_GID_INDEX"] for report in doctor(box, hosts, "--strict", each=each)] == [
        "5",
        "7",
    ]
    for report in doctor(box, hosts, each=each, env={"NCCL_IB_GID_INDEX": 5}):
        assert "NCCL_IB_GID_INDEX=5, from the environment, is an empty slot on mlx5_4:1, where 6 is" in message(
            report, "network.user_gid_invalid"
        )
        assert "b has none" in message(report, "network.rdma_not_everywhere")
        assert "NCCL_IB_DISABLE" not in variables(report)


def test_a_replay_leaves_out_the_cabled_and_the_link_local_port(box, lab):
    hosts = lab.hosts("a", "b", "c")
    lab.wire(hosts, "cluster", "10.100.0.{}/24")
    lab.wire(hosts[:2], "cable", "10.0.0.{}/24")
    trees = [Tree(box.directory / name) for name in "abc"]
    for n, tree in enumerate(trees, 1):
        tree.roce("roceP2p1s0f0", "spare", f"169.254.0.{n}").roce("roceP2p1s0f1", "cluster", f"10.100.0.{n}")
        if n < 3:
            tree.roce("rocep1s0f0", "cable", f"10.0.0.{n}")
    assert port_lists(doctor(box, hosts, each=[["--sysroot", tree] for tree in trees])) == ["=roceP2p1s0f1:1"] * 3


@pytest.mark.parametrize(
    ("name", "value", "finding", "words"),
    [
        (
            "NCCL_IB_HCA",
            "mlx5_2",
            "user_port_missing",
            "selects no usable RDMA port, so NCCL uses TCP. This node has mlx5_1:1",
        ),
        ("NCCL_IB_HCA", "=mlx5_1:2", "user_port_missing", "selects no usable"),
        ("NCCL_IB_HCA", "^mlx5,roce", "user_port_missing", "selects no usable"),
        ("NCCL_IB_HCA", "mlx5_1:1", "user_matches_too_much", "mlx5_1 also matches mlx5_11"),
        ("NCCL_IB_HCA", "=mlx5_1,roce0", "user_matches_too_much", "both InfiniBand (mlx5_1:1) and RoCE (roce0:1)"),
        ("NCCL_IB_DISABLE", "1", "user_rdma_off", "turns RDMA off"),
        ("NCCL_NET", "socket", "user_rdma_off", "turns RDMA off"),
        ("NCCL_NET", "IBext", "user_transport_missing", "no NCCL network plugin"),
        ("NCCL_SOCKET_IFNAME", "net1", "user_matches_too_much", "net1 also matches net1.2973"),
        ("NCCL_SOCKET_IFNAME", "^docker0", "user_interface_loopback", "selects lo"),
        ("NCCL_SOCKET_IFNAME", "=net1,=eth0,", None, None),
        ("NCCL_IB_HCA", "=mlx5_1:1", None, None),
        ("NCCL_IB_HCA", "mlx5_1,mlx5_11", None, None),
        ("NCCL_IB_DISABLE", "0", None, None),
        ("NCCL_NET", "IB", None, None),
        ("GLOO_SOCKET_IFNAME", "lo", "user_interface_loopback", "selects lo"),
        ("GLOO_SOCKET_IFNAME", "^lo,docker,veth,eni", "user_interface_missing", "names '^lo'"),
        ("UCX_NET_DEVICES", "net1", "user_ucx_over_tcp", "holds UCX to TCP"),
        ("UCX_NET_DEVICES", "mlx5_9:1", "user_interface_missing", "selects no device"),
        ("UCX_NET_DEVICES", "mlx5_1", "user_interface_missing", "before UCX 1.21"),
        ("UCX_NET_DEVICES", "mlx5_1:1,net1", None, None),
    ],
)
def test_the_users_setting_is_kept_and_explained(box, lab, tree, pod, plan, name, value, finding, words):
    lab.plug(pod, "vlan", "net1.2973", "10.9.0.1/24")
    tree.port("mlx5_1").port("mlx5_11").roce("roce0", "eth0", "10.1.0.1", rate=25)
    sources = {"the environment": {name: value}}
    if name.startswith("NCCL_"):
        conf = box.write("nccl.conf", f"{name}={value}\n")
        sources[conf] = {"NCCL_CONF_FILE": conf}
        sources[box.write("home/.nccl.conf", conf.read_text())] = {"HOME": box.directory / "home"}
    for source, env in sources.items():
        report = plan(env=env)
        assert variables(report).get(name, value) == value
        assert alarms(report) == ([f"network.{finding}"] if finding else [])
        if finding:
            assert f"{name}={value}, from {source}, " in message(report, f"network.{finding}")
            assert words in message(report, f"network.{finding}")


def test_a_port_that_is_down_is_an_alarm_only_when_the_user_names_it(tree, plan):
    tree.port("mlx5_0").port("mlx5_8", state="1: DOWN")
    for env in ({}, {"NCCL_IB_HCA": "mlx5"}, {"NCCL_IB_HCA": "^mlx5_8"}):
        assert finding_ids(plan("--strict", env=env)) == ["network.rdma_port_down"]
    report = plan("--strict", env={"NCCL_IB_HCA": "mlx5_0,mlx5_8:1"}, status=69)
    assert "names mlx5_8:1, whose link is down" in message(report, "network.user_port_down")


def test_the_other_variables_follow_the_users_ports(tree, plan):
    tree.port("mlx5_0").port("mlx5_1", rate=100)
    assert variables(plan(env={"NCCL_IB_HCA": "=mlx5_1"}))["UCX_NET_DEVICES"].startswith("mlx5_1:1,")
    assert "NCCL_NET" not in variables(plan(env={"NCCL_IB_HCA": "=mlx5_7"}))


@pytest.mark.parametrize(("index", "expected"), [(3, []), (1, ["network.user_gid_invalid"])])
def test_a_users_gid_index_that_does_not_route_is_explained(tree, plan, index, expected):
    tree.roce("mlx5_0", "net1", "10.2.0.1")
    assert alarms(plan(env={"NCCL_IB_GID_INDEX": index})) == expected


def test_the_soft_memlock_limit_is_raised_for_the_workers(box):
    limit = ["prlimit", "--memlock=65536:1048576"]
    for way in ([], ["--exec"]):
        assert box.run(*way, "--no-python", "sh", "-c", "ulimit -l", on=limit).out == "1024\n"


def test_a_low_hard_memlock_limit_is_reported_unless_the_capability_lifts_it(box, tree, pod, plan):
    tree.port("mlx5_0")
    limited = [*pod, "prlimit", "--memlock=65536:4194304"]
    assert alarms(plan(on=limited)) == []
    report = box.run("doctor", "--json", "--sysroot", tree, on=[*limited, *WITHOUT_IPC_LOCK]).json
    assert "may lock only 4 MiB" in message(report, "network.memlock_low")
    assert "NCCL_NET" not in variables(report)
    plan("--require-rdma", on=[*limited, *WITHOUT_IPC_LOCK], status=69)


@pytest.mark.parametrize(("size", "gpus", "warned"), [("64m", 4, True), ("2g", 4, False), ("64m", 1, False)])
def test_a_small_dev_shm_is_reported_for_several_gpus(box, pod, size, gpus, warned):
    give_gpus(box, gpus)
    pod.sh(f"mount -t tmpfs -o size={size} shm /dev/shm")
    job = box.run("--nproc-per-node=gpu", box.script("os.system('echo ${NCCL_SHM_DISABLE-on}')"), on=pod)
    assert ("/dev/shm has 64 MiB free" in job.err and "--shm-size" in job.err) == warned
    assert job.out == "on\n" * gpus


def gpu_beside_nic(tree, rate=400):
    tree.gpu(f"{SWITCH}/0000:02:00.0/0000:03:00.0").pci(f"{SWITCH}/0000:02:01.0/0000:04:00.0", "15b3:1021")
    return tree.port("mlx5_0", rate=rate, pci="0000:04:00.0")


@pytest.mark.parametrize(
    ("bridge", "control", "flags", "warned"),
    [
        (f"{SWITCH}/0000:02:01.0", 0x1D, "fpu", True),
        (f"{SWITCH}/0000:02:00.0", 0x04, "fpu", True),
        (f"{SWITCH}/0000:02:01.0", 0x01, "fpu", False),
        (f"{SWITCH}/0000:02:01.0", 0x1D, "fpu hypervisor", False),
        ("pci0000:00/0000:00:01.0", 0x1D, "fpu", False),
    ],
)
def test_acs_matters_only_between_a_gpu_and_its_nic_on_bare_metal(tree, plan, bridge, control, flags, warned):
    gpu_beside_nic(tree).acs(bridge, control).write("proc/cpuinfo", f"flags\t: {flags}")
    report = plan()
    assert alarms(report) == ["network.acs_enabled"] * warned
    assert "NCCL_NET_GDR_LEVEL" not in variables(report)


@pytest.mark.parametrize(
    ("vendor", "product", "warned"),
    [
        ("Supermicro", "ARS-111GL-NHR", True),
        ("Amazon EC2", "c7g.metal", True),
        ("Amazon EC2", "p6e-gb200.36xlarge", False),
        ("QEMU", "KVM Virtual Machine", False),
        ("Microsoft Corporation", "Virtual Machine", False),
    ],
)
def test_on_arm_the_firmware_tells_a_virtual_machine(tree, plan, vendor, product, warned):
    gpu_beside_nic(tree).acs(f"{SWITCH}/0000:02:01.0", 0x1D).dmi(sys_vendor=vendor, product_name=product)
    tree.write("proc/cpuinfo", "processor\t: 0\nFeatures\t: fp asimd\nCPU implementer\t: 0x41")
    assert ("network.acs_enabled" in alarms(plan())) == warned


@pytest.mark.parametrize(
    ("module", "marker", "warned"),
    [
        ("Kernel Module", "sys/module/ib_core/version", True),
        ("Kernel Module", "sys/module/nvidia_peermem/version", False),
        ("Kernel Module", "sys/kernel/mm/memory_peers/nv_mem/version", False),
        ("Open Kernel Module for x86_64", "sys/module/ib_core/version", False),
    ],
)
def test_gpudirect_needs_peermem_or_dma_buf(tree, plan, module, marker, warned):
    gpu_beside_nic(tree).write(marker).write(
        "proc/driver/nvidia/version", f"NVRM version: NVIDIA UNIX {module}  550.54.15"
    )
    assert alarms(plan()) == ["network.gpudirect_unavailable"] * warned


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("NET/IB : Got completion from peer 10.0.0.2<1> with error 4, opcode 0, len 0, vendor err 81", "ACS"),
        ("NET/IB: Got completion from peer 10.0.0.2<1> with status=12 opcode=0 len=0 vendor err 129", "did not answer"),
        ("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "memlock"),
        ("Error while creating shared memory segment /dev/shm/nccl-x (size 9637888)", "/dev/shm is full"),
        ("loss is nan", None),
    ],
)
def test_a_workers_fabric_error_gets_its_likely_cause_once(box, said, cause):
    job = box.run("--nodes=2", box.script(f"if rank == 1: raise RuntimeError({said!r})"), status=1)
    lines = [line for line in job.err.splitlines() if "network.likely_cause" in line]
    assert [cause in line for line in lines] == [True] * bool(cause)
