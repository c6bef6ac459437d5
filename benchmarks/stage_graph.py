"""The cost graph that the search solves for a whole model on one mesh, for comparing solvers."""

from cuda_kernels.cpu.minplus import min_plus
from mesh import Cluster
from planner.search.constraints import Constraints
from planner.search.policy import Policy
from planner.search.problem import Problem
from planner.search.screen import Screen
from planner.search.space import Space
from planner.search.stages import Outline, StageSolver
from strategy.recompute import Recompute


def stage_graph(graph, cluster, mesh, micro_batch=None, recompute=Recompute.NONE):
    problem = Problem(graph, Cluster.parse(cluster), Constraints.of(mesh=mesh, micro_batch=micro_batch), min_plus)
    space = Space(problem)
    arrangement = next(space.arrangements(mesh.process_ids))
    blocks = len(problem.blocks)
    outline = Outline(arrangement, space.pipelines(arrangement)[0], [range(blocks)], [recompute] * blocks, Policy())
    return StageSolver(Screen(problem, [arrangement]), space).cost_graph(outline, 0)
