"""Test hosts on an InfiniBand fabric that the stand-in libibverbs and NCCL both see."""

from harness import STANDINS, variables
from machines import SMALL
from trees import Tree

WITHOUT_IPC_LOCK = ["setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"]


def fabric(box, lab, *layouts, env=None):
    """A host for each layout, which maps its InfiniBand devices to the number of the network that each is on."""
    hosts = lab.hosts(*"abcd"[: len(layouts)])
    for number, (host, layout) in enumerate(zip(hosts, layouts, strict=True)):
        tree = Tree(box.directory / f"tree{number}")
        for device, network in layout.items():
            tree.port(device, **(network if isinstance(network, dict) else {"lid": network}))
        tree.mount_on(host)
    path = ":".join(map(str, filter(None, [box.env.get("LD_LIBRARY_PATH"), STANDINS / "verbs"])))
    box.env |= {
        "LD_LIBRARY_PATH": path,
        "STANDIN_DIRECTORY": box.directory,
        "GPULAUNCH_CONFIG": box.write("f.toml", "[plugin.network]\nconnect_timeout = 0.6" + SMALL),
        # The real UCX cannot use the stand-in.
        "UCX_TLS": "tcp",
        "UCX_MODULES": "^ib,rdmacm",
    } | (env or {})
    return hosts


def port_lists(reports):
    return [variables(report).get("NCCL_IB_HCA") for report in reports]
