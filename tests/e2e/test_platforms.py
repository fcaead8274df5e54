"""Each platform's profile on a tree laid out like it, and a site's own."""

import pytest

from harness import ROOT, STANDINS, details, finding_ids, message, variables
from hosts import doctor
from trees import Tree

GOOGLE = {"product_name": "Google Compute Engine"}
GIB_SCRIPT = "usr/local/gib/scripts/set_nccl_env.sh"
EFA_PATH = "/opt/amazon/aws-ofi-nccl/lib:/opt/amazon/efa/lib"


@pytest.fixture
def tree(box):
    return Tree(box.directory / "tree")


@pytest.fixture
def node(lab):
    (host,) = lab.hosts("node")
    host.sh("ip route add default via 10.1.0.254")
    return host


@pytest.fixture
def plan(box, tree, node):
    def run(*flags, platform, alarms=(), **options):
        report = box.run("env", "--json", "--sysroot", tree, *flags, on=node, **options).json
        assert (
            next(check for check in report["checks"] if check["plugin"] == "network")["details"]["platform"] == platform
        )
        assert finding_ids(report, "error", "warning") == [f"network.{name}" for name in alarms]
        return report

    return run


def transport(report):
    return details(report, "network")["transport"]


def add_interfaces(lab, node, tree, names, prefix=24):
    for number, name in enumerate(names, 1):
        lab.plug(node, f"rail{number}", name, f"192.168.{number}.4/{prefix}")
        tree.netdev(name, speed=200000)


def a3_ultra(tree, host=4):
    tree.dmi(**GOOGLE)
    for rail in range(8):
        tree.pci(f"pci0000:00/0000:9{rail}:00.0", "15b3:101e")
        tree.roce(f"mlx5_{rail}", f"gpu{rail}rdma0", f"192.168.{rail + 1}.{host}", pci=f"0000:9{rail}:00.0")
    return tree.write("usr/local/gib/lib64/libnccl-net.so")


def efa(tree, granted=True):
    tree.dmi(product_name="p5.48xlarge").pci("pci0000:4f/0000:4f:00.0", "1d0f:efa1")
    return tree.port("rdmap79s0", "Unspecified", 100, pci="0000:4f:00.0", granted=granted)


def aws_libraries(tree, plugin="opt/amazon/aws-ofi-nccl/lib/libnccl-net.so"):
    return tree.write(plugin).write("opt/amazon/efa/lib/libfabric.so.1")


def test_a3_ultra_takes_googles_script_and_adds_only_its_own_devices(lab, node, tree, plan):
    add_interfaces(lab, node, tree, [f"gpu{rail}rdma0" for rail in range(8)], prefix=32)
    a3_ultra(aws_libraries(tree)).write(
        GIB_SCRIPT,
        "echo\nexport NCCL_NET=gIB NCCL_IB_TC=$((50 + 6)) NCCL_CROSS_NIC=0 CUDA_VISIBLE_DEVICES=0\n[ -d /no ] && :",
    )
    ports = ",".join(f"mlx5_{rail}:1" for rail in range(8))
    report = plan(platform="gke-a3-ultra", env={"NCCL_CROSS_NIC": 2})
    assert variables(report) == {
        "LD_LIBRARY_PATH": "/usr/local/gib/lib64",
        "NCCL_IB_TC": "56",
        "NCCL_IB_HCA": f"={ports}",
        "NCCL_SOCKET_IFNAME": "=eth0",
        "GLOO_SOCKET_IFNAME": "eth0",
        "UCX_NET_DEVICES": f"{ports},eth0",
    }
    assert GIB_SCRIPT in report["env"]["NCCL_IB_TC"]["why"]


def test_a3_ultra_without_the_script_gets_googles_published_values(tree, plan):
    a3_ultra(tree)
    found = variables(plan(platform="gke-a3-ultra"))
    expected = {"NCCL_IB_GID_INDEX": "3", "NCCL_IB_TC": "52", "NCCL_NET_GDR_LEVEL": "PIX"}
    assert expected.items() <= found.items()


def test_a3_ultra_without_the_plugin_says_so_and_keeps_plain_roce(tree, plan):
    (a3_ultra(tree).root / "usr/local/gib/lib64/libnccl-net.so").unlink()
    report = plan(platform="gke-a3-ultra", alarms=["platform_incomplete"])
    assert (transport(report), variables(report).get("NCCL_IB_TC")) == ("IB", None)


def test_rails_with_32_bit_netmasks_are_all_kept(box, lab):
    hosts = lab.hosts("a", "b")
    for rail in range(8):
        lab.wire(hosts, f"gpu{rail}rdma0", f"192.168.{rail + 1}.{{}}/32")
        for host in hosts:
            host.sh(f"ip route add 192.168.{rail + 1}.0/24 dev gpu{rail}rdma0")
    each = [["--sysroot", a3_ultra(Tree(box.directory / f"tree{n}"), host=n)] for n in (1, 2)]
    for report in doctor(box, hosts, "--strict", each=each):
        assert (variables(report)["NCCL_IB_HCA"].count(":1"), variables(report)["NCCL_SOCKET_IFNAME"]) == (8, "=eth0")


def test_the_same_image_on_efa_gets_libfabric_and_nothing_of_googles(tree, plan):
    efa(aws_libraries(tree)).write("usr/local/gib/lib64/libnccl-net.so").write(GIB_SCRIPT, "export NCCL_NET=gIB")
    assert variables(plan("--require-rdma", platform="aws-efa", env={"LD_LIBRARY_PATH": "/mine"})) == {
        "LD_LIBRARY_PATH": f"{EFA_PATH}:/mine",
        "NCCL_NET": "AWS Libfabric",
        "NCCL_SOCKET_IFNAME": "=eth0",
        "GLOO_SOCKET_IFNAME": "eth0",
        "UCX_NET_DEVICES": "eth0",
    }


def test_an_efa_plugin_under_its_newer_name_is_asked_for(tree, plan):
    efa(aws_libraries(tree, "opt/amazon/ofi-nccl/lib/x86_64-linux-gnu/libnccl-net-ofi.so"))
    found = variables(plan(platform="aws-efa"))
    assert found["NCCL_NET_PLUGIN"] == "ofi"
    assert found["LD_LIBRARY_PATH"].startswith("/opt/amazon/ofi-nccl/lib/x86_64-linux-gnu:")


def plugin_on_the_path(box, says):
    library = box.directory / "lib" / "libnccl-net.so"
    library.parent.mkdir(exist_ok=True)
    library.write_bytes((STANDINS / "stub" / "libcuda.so.1").read_bytes() + says)
    return {"LD_LIBRARY_PATH": library.parent}


def users_libraries(box, directory, *names):
    for name in names:
        box.write(f"{directory}/{name}", "").write_bytes((STANDINS / "stub" / "libcuda.so.1").read_bytes())
    return box.directory / directory


def test_the_users_own_libfabric_stays_first(box, tree, plan):
    efa(aws_libraries(tree))
    env = {"LD_LIBRARY_PATH": (mine := users_libraries(box, "mine", "libfabric.so.1"))}
    plugin = "/opt/amazon/aws-ofi-nccl/lib"
    assert variables(plan(platform="aws-efa", env=env))["LD_LIBRARY_PATH"] == f"{plugin}:{mine}"
    tree.write(f"{plugin}/libfabric.so.1")
    assert variables(plan(platform="aws-efa", env=env))["LD_LIBRARY_PATH"] == f"{mine}:{plugin}"


def test_a_vendors_script_takes_no_library_from_the_users_path(box, tree, plan):
    a3_ultra(tree).write(GIB_SCRIPT, "export LD_LIBRARY_PATH=/opt/v:$LD_LIBRARY_PATH").write("opt/v/libx.so.1")
    mine, gib = users_libraries(box, "mine", "libx.so.1"), "/usr/local/gib/lib64"
    env = {"LD_LIBRARY_PATH": f"/first:{mine}:/last"}
    assert variables(plan(platform="gke-a3-ultra", env=env))["LD_LIBRARY_PATH"] == f"/first:{mine}:{gib}:/opt/v:/last"
    users_libraries(box, "mine", "libnccl-net.so")
    assert variables(plan(platform="gke-a3-ultra", env=env))["LD_LIBRARY_PATH"] == f"{gib}:/first:{mine}:/opt/v:/last"


def test_efa_without_its_plugin_is_not_fooled_by_another_vendors(box, tree, plan):
    efa(tree).write("opt/amazon/efa/lib/libfabric.so.1")
    report = plan(platform="aws-efa", alarms=["platform_incomplete"], env=plugin_on_the_path(box, b"IBext_v8"))
    assert "libnccl-net.so" in message(report, "network.platform_incomplete")
    assert not {"NCCL_NET", "LD_LIBRARY_PATH"} & set(variables(report))
    plan("--require-rdma", platform="aws-efa", alarms=["platform_incomplete"], status=69)
    report = plan(platform="aws-efa", env=plugin_on_the_path(box, b"AWS Libfabric"))
    assert (transport(report), variables(report).get("NCCL_NET")) == ("AWS Libfabric", None)


@pytest.mark.parametrize(
    ("flags", "env", "alarms"),
    [
        (["--no-repair"], {}, ["platform_incomplete"]),
        ([], {"FI_PROVIDER": "tcp"}, ["user_rdma_off"]),
        ([], {"FI_PROVIDER": "^efa"}, ["user_rdma_off"]),
        ([], {"NCCL_NET_PLUGIN": "none"}, ["user_rdma_off"]),
        ([], {"NCCL_NET": "Socket"}, ["user_rdma_off"]),
        ([], {"FI_PROVIDER": "efa", "NCCL_NET": "Libfabric", "NCCL_IB_DISABLE": 1}, []),
    ],
)
def test_what_keeps_a_job_off_efa_is_explained(tree, plan, flags, env, alarms):
    efa(aws_libraries(tree))
    assert ("LD_LIBRARY_PATH" in variables(plan(*flags, platform="aws-efa", alarms=alarms, env=env))) == (not alarms)


def test_efa_that_was_not_granted_is_not_pinned(tree, plan):
    efa(aws_libraries(tree), granted=False)
    assert transport(plan(platform="aws-efa", alarms=["rdma_unusable"])) == ""


def test_a_vendors_transport_is_for_all_nodes_or_none_and_not_for_one_machine(box, lab):
    trees = [efa(aws_libraries(Tree(box.directory / "with"))), efa(Tree(box.directory / "without"))]
    for report in doctor(box, lab.hosts("a", "b"), each=[["--sysroot", tree] for tree in trees]):
        assert "b has none (it cannot use AWS Libfabric)" in message(report, "network.rdma_not_everywhere")
        assert variables(report)["NCCL_NET"] == "Socket"
    alone = box.run("doctor", "--json", "--strict", "--sysroot", trees[0]).json
    assert not {"NCCL_NET", "LD_LIBRARY_PATH"} & set(variables(alone))


@pytest.mark.parametrize("names", [["eth1", "eth2", "eth3", "eth4"], ["enp6s0", "enp12s0", "enp134s0", "enp140s0"]])
def test_a3_high(lab, node, tree, plan, names):
    add_interfaces(lab, node, tree, names)
    tree.dmi(**GOOGLE).write("usr/local/tcpx/lib64/libnccl-net.so")
    assert "daemon" in message(
        plan(platform="gke-a3-high", alarms=["platform_incomplete"]), "network.platform_incomplete"
    )
    tree.write("run/tcpx-77/socket")
    found = variables(plan("--require-rdma", platform="gke-a3-high"))
    assert {
        "NCCL_NET": "GPUDirectTCPX_v7",
        "NCCL_SOCKET_IFNAME": "=eth0",
        "NCCL_GPUDIRECTTCPX_CTRL_DEV": "eth0",
        "NCCL_GPUDIRECTTCPX_SOCKET_IFNAME": ",".join(names),
        "NCCL_GPUDIRECTTCPX_UNIX_CLIENT_PREFIX": "/run/tcpx-77",
        "NCCL_ALGO": "Ring",
    }.items() <= found.items()
    assert found["NCCL_GPUDIRECTTCPX_TX_BINDINGS"].endswith(f"{names[3]}:60-73,164-177")


def test_a3_high_with_the_daemons_sockets_in_tmp_needs_no_prefix(lab, node, tree, plan):
    add_interfaces(lab, node, tree, ["eth1", "eth2", "eth3", "eth4"])
    tree.dmi(**GOOGLE).write("usr/local/nvidia/lib64/libnccl-net.so").write("tmp/rx_rule_manager")
    report = plan(platform="gke-a3-high")
    assert variables(report)["NCCL_GPUDIRECTTCPX_CTRL_DEV"] == "eth0"
    assert "NCCL_GPUDIRECTTCPX_UNIX_CLIENT_PREFIX" not in variables(report)
    assert "network.platform_file_missing" not in finding_ids(report)


def test_a3_mega_names_its_aperture_devices_with_or_without_the_script(lab, node, tree, plan):
    add_interfaces(lab, node, tree, ["eth1"])
    tree.dmi(**GOOGLE).pci("pci0000:00/0000:06:00.1", "1ae0:0084").write("var/lib/tcpxo/lib64/libnccl-net.so")
    name, script = "NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY", "var/lib/tcpxo/lib64/nccl-env-profile.sh"
    assert name not in variables(plan(platform="gke-a3-mega"))
    tree.write("dev/aperture_devices/0000:06:00.1")
    assert variables(plan(platform="gke-a3-mega"))[name] == "/dev/aperture_devices"
    tree.write(script, "export NCCL_FASTRAK_IFNAME=eth1")
    assert variables(plan(platform="gke-a3-mega"))[name] == "/dev/aperture_devices"
    tree.write(script, f"export {name}=/other")
    assert variables(plan(platform="gke-a3-mega"))[name] == "/other"


def test_a3_mega(lab, node, tree, plan):
    names = [f"eth{n}" for n in range(1, 9)]
    add_interfaces(lab, node, tree, names)
    tree.dmi(**GOOGLE).gpu("pci0000:00/0000:04:00.0").pci("pci0000:00/0000:06:00.1", "1ae0:0084")
    tree.write("var/lib/tcpxo/lib64/libnccl-net.so")
    found = variables(plan("--nproc-per-node=1", platform="gke-a3-mega"))
    assert (found["NCCL_FASTRAK_IFNAME"], found["NCCL_FASTRAK_CTRL_DEV"]) == (",".join(names), "eth0")
    assert (found["NCCL_SOCKET_IFNAME"], found["LD_LIBRARY_PATH"]) == ("=eth0", "/var/lib/tcpxo/lib64")
    tree.write(
        "var/lib/tcpxo/lib64/nccl-env-profile.sh",
        'export NCCL_SOCKET_IFNAME=eth0 NCCL_FASTRAK_IFNAME=eth1 NCCL_TUNER_CONFIG_PATH="${NCCL_LIB_DIR:?}/t"',
    )
    found = variables(plan(platform="gke-a3-mega"))
    assert (found["NCCL_SOCKET_IFNAME"], found["NCCL_FASTRAK_IFNAME"]) == ("eth0", "eth1")
    assert (found["NCCL_TUNER_CONFIG_PATH"], found["GLOO_SOCKET_IFNAME"]) == ("/var/lib/tcpxo/lib64/t", "eth0")


@pytest.mark.parametrize(("rate", "size"), [(200, "ndv4"), (400, "ndv5")])
def test_azure_nd(tree, plan, rate, size):
    tree.dmi(chassis_asset_tag="7783-7084-3265-9085-8269-3286-77").roce("mlx5_an0", "eth0", "10.1.0.1", rate=rate)
    for rail in range(8):
        tree.port(f"mlx5_ib{rail}", rate=rate)
    assert f"{size}/topo.xml" in message(plan(platform="azure-nd"), "network.platform_file_missing")
    tree.write("opt/microsoft/ndv4/topo.xml").write("opt/microsoft/ndv5/topo.xml")
    tree.write("etc/nccl.conf", "NCCL_IGNORE_CPU_AFFINITY=0")
    found = variables(plan(platform="azure-nd"))
    assert found["NCCL_IB_HCA"] == "=" + ",".join(f"mlx5_ib{rail}:1" for rail in range(8))
    assert (found["NCCL_TOPO_FILE"], found["NCCL_IB_PCI_RELAXED_ORDERING"]) == (f"/opt/microsoft/{size}/topo.xml", "1")
    assert found.get("NCCL_IGNORE_CPU_AFFINITY", "0") == "0"


@pytest.mark.parametrize(
    ("gpu", "address", "named", "noted"),
    [
        ("10de:2330", "000a:00:00.0", True, False),
        ("10de:2330", "0018:01:00.0", False, True),
        ("10de:2941", "000a:00:00.0", False, False),
    ],
)
def test_a_topology_file_is_named_only_on_the_machine_that_it_describes(tree, plan, gpu, address, named, noted):
    tree.dmi(chassis_asset_tag="7783-7084-3265-9085-8269-3286-77").port("mlx5_ib0").gpu(f"pci0000:00/{address}", gpu)
    tree.write(
        "opt/microsoft/ndv5-topo.xml",
        '<pci busid="ffff:ff:01.0" class="0x060400"><pci busid="000A:00:00.0" class="0x030200"/></pci>',
    )
    report = plan(platform="azure-nd")
    assert ("NCCL_TOPO_FILE" in variables(report)) == named
    assert ("network.platform_file_missing" in finding_ids(report)) == noted


def test_ucx_held_to_tcp_on_purpose_is_only_a_note(tree, plan):
    tree.port("mlx5_0")
    report = plan("--strict", platform="infiniband", env={"UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"})
    assert finding_ids(report, "note") == ["network.user_ucx_over_tcp"]


@pytest.mark.parametrize(
    ("gpu", "own", "other"),
    [
        ("10de:2330", "NCCL_CUMEM_ENABLE", "NCCL_IB_QPS_PER_CONNECTION"),
        ("10de:20b2", "NCCL_IB_QPS_PER_CONNECTION", "NCCL_CUMEM_ENABLE"),
    ],
)
def test_oci_leaves_out_its_front_end_ports(tree, plan, gpu, own, other):
    tree.dmi(chassis_asset_tag="OracleCloud.com").gpu("pci0000:00/0000:0f:00.0", gpu)
    tree.roce("mlx5_1", "rdma0", "10.224.0.1", 200).roce("mlx5_2", "eth0", "10.1.0.1", 200).roce(
        "mlx5_10", "rdma1", "10.224.1.1", 200
    )
    found = variables(plan(platform="oci"))
    assert (found["NCCL_IB_HCA"], found["NCCL_IB_GID_INDEX"], found["NCCL_IB_TC"]) == ("=mlx5_1:1,mlx5_10:1", "3", "41")
    assert (own in found, other in found) == (True, False)


def test_slingshot(box, lab, node, tree, plan):
    add_interfaces(lab, node, tree, ["hsn0", "hsn1"])
    tree.pci("pci0000:00/0000:01:00.0", "17db:0501")
    plan(platform="slingshot", alarms=["platform_incomplete"])
    env = plugin_on_the_path(box, b"AWS Libfabric")
    found = variables(plan("--require-rdma", platform="slingshot", env=env))
    assert (found["NCCL_NET"], found["NCCL_SOCKET_IFNAME"], found["NCCL_NET_GDR_LEVEL"]) == (
        "AWS Libfabric",
        "=hsn0,hsn1",
        "PHB",
    )
    assert "FI_CXI_RDZV_PROTO" not in found
    assert "FI_CXI_RDZV_PROTO" in variables(plan(platform="slingshot", env=env | {"SLURM_NETWORK": "disable_rdzv_get"}))


@pytest.mark.parametrize("dmi", [GOOGLE, {"product_name": "m5.large"}, {"chassis_asset_tag": "OracleCloud.com"}])
def test_an_ordinary_cloud_machine_is_no_platform_even_with_the_vendors_files(tree, plan, dmi):
    aws_libraries(tree.dmi(**dmi)).write(GIB_SCRIPT, "export NCCL_NET=gIB").write("usr/local/tcpx/lib64/libnccl-net.so")
    assert len(variables(plan(platform=""))) == 3


def test_recognition_can_be_overruled(tree, plan):
    a3_ultra(tree)
    assert transport(plan("--platform=none", platform="")) == "IB"
    assert variables(plan("--platform=OCI", platform="oci"))["NCCL_IB_TC"] == "41"


def test_a_site_adds_a_platform_and_replaces_one_with_a_file_each(box, tree, plan):
    tree.dmi(sys_vendor="Acme Inc.").roce("a", "net1", "10.2.0.1").roce("b", "storage0", "10.3.0.1")
    box.write(
        "site/platforms/roce.toml", (ROOT / "configs/platforms/roce.toml").read_text() + "[env]\nNCCL_IB_TC = 106"
    )
    assert variables(plan("--site-dir=site", platform="roce"))["NCCL_IB_TC"] == "106"
    profile = 'name = "acme"\r\nmatch = { dmi = { sys_vendor = "Acme*" } }\r\nports = { interfaces = "net*" }\r\n'
    (box.directory / "site/platforms/acme.toml").write_bytes(profile.encode("utf-8-sig"))
    assert variables(plan("--site-dir=site", platform="acme"))["NCCL_IB_HCA"] == "=a:1"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('nmae = "x"', "x.toml:1:1: unknown key 'nmae'; did you mean 'name'?"),
        ('title = "x"', "'name' is missing"),
        ('name = "x"\n[[match]]\nlink_layer = "token ring"', "x.toml:3:14: 'link_layer' takes InfiniBand or Ethernet"),
        ('name = "x"\n[env]\n"A B" = 1', "'A B', which is not a variable's name"),
        ('name = "x"\nversion = 2', "x.toml:2:11: 'version' must be 1"),
        ("name = ", "x.toml:1:"),
    ],
)
def test_a_bad_profile_gets_one_line_with_its_place(box, content, expected):
    box.write("site/platforms/x.toml", content)
    assert expected in box.run("--site-dir=site", "--no-python", "true", status=2).err


def scripted(box, body):
    script = box.write("vendor.sh", body)
    box.write(
        "site/platforms/x.toml", f'name = "x"\n[[match]]\n[script]\npaths = "{script}"\n[env]\nNCCL_X = "profile"'
    )
    box.write("c.toml", 'site-dir = "site"\n[plugin.network]\nscript_timeout = 2')
    return box.run("env", "--json", "--config=c.toml").json


def test_a_vendors_script_runs_as_it_would_when_sourced(box):
    report = scripted(box, 'set -eu\nNCCL_X="$(basename "${BASH_SOURCE[0]}") a;b"\nexport LD_LIBRARY_PATH=/v\nexit 0\n')
    assert (variables(report)["NCCL_X"], variables(report)["LD_LIBRARY_PATH"]) == ("vendor.sh a;b", "/v")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("export NCCL_X=half\nsleep 600", "did not finish within 2 s"),
        ("export NCCL_X=half\nif", "syntax error"),
        ("echo no GPU; exit 1", "no GPU"),
    ],
)
def test_a_vendors_script_that_breaks_is_reported_and_the_profile_stands_in(box, body, words):
    report = scripted(box, body)
    assert words in message(report, "network.vendor_script_failed")
    assert variables(report)["NCCL_X"] == "profile"


def test_a_script_in_a_snapshot_can_start_no_program_and_write_no_file(box, tree, plan):
    a3_ultra(tree).write(GIB_SCRIPT, "export NCCL_IB_TC=1\necho >one\n/usr/bin/touch two\ntouch three")
    plan(platform="gke-a3-ultra", alarms=["vendor_script_failed"])
    assert not any(box.exists(name) for name in ("one", "two", "three"))


def test_a_snapshot_of_a_platform_replays_to_the_same_plan_on_another_machine(box, lab, tree, plan, node):
    a3_ultra(tree).write(GIB_SCRIPT, "export NCCL_IB_TC='5 6'").write("etc/nccl.conf", "NCCL_CROSS_NIC=1")
    box.run("snapshot", "--sysroot", tree, "saved", on=node)
    original, replayed = (
        plan(platform="gke-a3-ultra"),
        box.run("env", "--json", "--sysroot=saved", on=lab.host("other")).json,
    )
    assert (replayed["env"], replayed["findings"][0]["message"]) == (
        original["env"],
        original["findings"][0]["message"],
    )
    assert replayed["inventory"]["rdma_ports"] == original["inventory"]["rdma_ports"]
