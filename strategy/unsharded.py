"""The plan that runs a graph on one device: the reference that every other plan must agree with."""

from mesh import Cluster, ProcessMesh
from strategy.graph import Graph
from strategy.plan import Chunk, Plan, StagePlan
from strategy.recompute import Block
from strategy.rule import UNUSED
from strategy.storage import Storage


def unsharded_plan(graph: Graph, optimizer: str = "adamw") -> Plan:
    stage = StagePlan(ProcessMesh([1], [0]), dict.fromkeys(sorted(graph.weights), Storage((UNUSED,))))
    choices = dict.fromkeys(graph.analysis.planned, (UNUSED,))
    return Plan(
        graph, Cluster("1xcpu"), (stage,), (Chunk((Block(0, len(graph.nodes)),)),), choices, optimizer=optimizer
    )
