"""A graph as a flat list of uniquely named parts, for the tools that draw or measure it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spdl_nodes.nodes.operation import Operation


@dataclass(frozen=True, eq=False)
class Part:
    #: The stage's name, with "#2" and so on after a name that is taken.
    name: str
    node: Operation[Any]
    inputs: tuple[Part, ...]


def identity(node: Operation[Any]) -> int:
    """Return a number that is equal for the copies which chaining makes of one operation."""
    return id(node._kinds)


def outline(graph: Operation[Any]) -> list[Part]:
    """Return each operation once, after its inputs. A route comes after its branches."""
    parts: dict[int, Part] = {}
    names: Counter[str] = Counter()

    def visit(node: Operation[Any], router: Part | None) -> Part:
        if identity(node) not in parts:
            inputs = [visit(each, router) for each in node.inputs]
            if node._kind == "route":
                inputs = [visit(branch, inputs[0]) for branch in vars(node)["_branches"]]
            elif node._kind == "branch" and router is not None:
                inputs = [router]
            name = getattr(node, "_name", node._kind)
            names[name] += 1
            unique = name if names[name] == 1 else f"{name}#{names[name]}"
            parts[identity(node)] = Part(unique, node, tuple(inputs))
        return parts[identity(node)]

    visit(graph, None)
    return list(parts.values())
