"""Graphs from configuration: dicts, YAML and Hydra. See docs/config.md.

A configuration names code to import and run, so trust it as you would a script.
"""

from spdl_nodes.config._definition import Definition, build
from spdl_nodes.config._errors import ConfigError

__all__ = ["ConfigError", "Definition", "build"]
