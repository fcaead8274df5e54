"""torch's LaunchConfig, and the flags that say the same."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

STOP_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"


@dataclass
class LaunchConfig:
    """The fields and defaults of torch.distributed.launcher.api.LaunchConfig, which may be given in its place."""

    min_nodes: int
    max_nodes: int
    nproc_per_node: int
    logs_specs: Any = None  # torch's DefaultLogsSpecs
    run_id: str = ""
    role: str = "default_role"
    rdzv_endpoint: str = ""
    rdzv_backend: str = "etcd"
    rdzv_configs: dict[str, Any] = field(default_factory=dict)
    rdzv_timeout: int = -1
    max_restarts: int = 3
    monitor_interval: float = 0.1
    start_method: str = "spawn"
    log_line_prefix_template: str | None = None
    metrics_cfg: dict[str, str] = field(default_factory=dict)
    local_addr: str | None = None
    event_log_handler: str = "null"
    numa_options: Any = None  # torch's NumaOptions
    signals_to_handle: str = STOP_SIGNALS
    duplicate_stdout_filters: list[str] | None = None
    duplicate_stderr_filters: list[str] | None = None
    virtual_local_rank: bool = False
    shutdown_timeout: int | None = None
    exit_barrier_timeout: float | None = None

    def __post_init__(self) -> None:
        if self.rdzv_timeout != -1:
            self.rdzv_configs["timeout"] = self.rdzv_timeout
        self.rdzv_configs.setdefault("timeout", 900)
        for name in ("shutdown_timeout", "exit_barrier_timeout"):
            if (getattr(self, name) or 0) < 0:
                raise ValueError(f"{name} must be non-negative, got {getattr(self, name)}")


def to_flags(settings: Mapping[str, object]) -> list[str]:
    """True is a switch, and a list has commas. None, False and what is empty are left out."""
    flags = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, (list, tuple, set)):
            value = ",".join(map(str, value))
        if value is True:
            flags.append(flag)
        elif value is not None and value is not False and value != "":
            flags.append(f"{flag}={value}")
    return flags


def _streams(choice: Any) -> object:
    return [f"{rank}:{int(its)}" for rank, its in choice.items()] if isinstance(choice, dict) else int(choice or 0)


def _output_settings(specs: Any) -> dict[str, object]:
    if specs is None:
        return {}
    if type(specs).__name__ != "DefaultLogsSpecs":
        warnings.warn(
            f"gpulaunch lays its logs out as DefaultLogsSpecs does, not as {type(specs).__name__}", stacklevel=5
        )
    return {
        "log_dir": specs.root_log_dir,
        "redirects": _streams(specs._redirects),
        "tee": _streams(specs._tee),
        "local_ranks_filter": specs._local_ranks_filter,
    }


def flags_of(config: LaunchConfig) -> list[str]:
    # The config of an older torch lacks some fields.
    given = {**vars(LaunchConfig(1, 1, 1)), **vars(config)}
    same = "nproc_per_node role rdzv_backend rdzv_endpoint max_restarts log_line_prefix_template local_addr"
    same += " event_log_handler signals_to_handle virtual_local_rank shutdown_timeout"
    settings = {name: given[name] for name in same.split()}
    settings.update(_output_settings(given["logs_specs"]))
    for name in ("duplicate_stdout_filters", "duplicate_stderr_filters"):
        settings[name] = [text.replace(",", ",,") for text in given[name] or ()]
    if given["numa_options"]:
        settings["numa_binding"] = given["numa_options"].affinity_mode.value
    settings["nnodes"] = f"{config.min_nodes}:{config.max_nodes}"
    # torch makes an id up. A job that needs several nodes could then never form, so those meet without one.
    settings["rdzv_id"] = config.run_id or (uuid.uuid4() if config.min_nodes == 1 else None)
    settings["rdzv_conf"] = [f"{key}={value}" for key, value in config.rdzv_configs.items() if value not in (None, "")]
    settings["node_rank"] = config.rdzv_configs.get("rank") if config.rdzv_backend == "static" else None
    return to_flags(settings)
