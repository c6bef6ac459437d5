from cuda_kernels import open_backend
from planner.frontend.trees import flatten
from planner.runtime.trainer import Trainer
from strategy.unsharded import unsharded_plan


def run_unsharded(graph, params, batch):
    """The graph's outputs and its weights' gradients, by name, on one NumPy rank."""
    trainer = Trainer(unsharded_plan(graph), flatten(params), backends={0: open_backend("cpu")})
    return trainer.outputs_and_gradients(flatten(batch))
