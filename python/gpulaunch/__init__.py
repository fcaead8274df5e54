"""Starts distributed GPU training from Python. The work is done by the gpulaunch program."""

from gpulaunch._config import LaunchConfig
from gpulaunch._errors import ChildFailedError, ProcessFailure
from gpulaunch._launch import elastic_launch, launch_agent, run

__all__ = ["ChildFailedError", "LaunchConfig", "ProcessFailure", "elastic_launch", "launch_agent", "run"]
