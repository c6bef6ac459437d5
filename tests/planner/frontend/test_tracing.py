"""What `trace` takes, what it names, and what it refuses."""

import copy
from collections import namedtuple

import numpy as np
import pytest

from mesh.errors import InputError
from planner import nn
from planner.frontend.tracing import Spec, trace
from planner.frontend.trees import flatten
from support.running import run_unsharded
from support.tracing import check_function, random_arrays


def names(graph, marks):
    return {graph.tensors[tensor].name: position for tensor, position in marks.items()}


def test_trees_flatten_to_dotted_names():
    layer = namedtuple("layer", "w b")
    assert flatten({"a.b": 1, "layers": [layer(2, None), (3, {4: 5})]}) == {
        "a.b": 1,
        "layers.0.w": 2,
        "layers.1.0": 3,
        "layers.1.1.4": 5,
    }
    with pytest.raises(InputError, match="Two arrays have the dotted name 'a.b'"):
        flatten({"a.b": 1, "a": {"b": 2}})
    loop = []
    loop.append(loop)
    with pytest.raises(InputError, match="contains itself"):
        flatten(loop)


def test_one_array_under_two_names_is_one_parameter():
    w, x = random_arrays((3, 3), (2, 3))
    params = {"first": w, "second": [w], "other": w.copy()}
    graph = trace(lambda p, x: (x @ p["first"] + x @ p["second"][0] + x @ p["other"]).sum(), params, x)
    _, gradients = run_unsharded(graph, params, x)
    assert graph.parameter_count == 18
    np.testing.assert_allclose(gradients["first"], 2 * gradients["other"])


def test_arrays_read_from_a_file_are_not_taken_for_tied(tmp_path):
    np.savez(tmp_path / "weights.npz", **{f"w{index}": np.ones(2) for index in range(20)})
    with np.load(tmp_path / "weights.npz") as params:
        assert trace(lambda p, _: sum(p.values()).sum(), params, {}).parameter_count == 40


def test_huge_arrays_are_never_allocated():
    graph = trace(lambda w, x: np.tril(np.ones_like(x) @ w).sum(), Spec((28672, 2**20)), Spec((1, 131072, 28672)))
    assert sum(value.nbytes for value in graph.constants.values()) < 2**24


@pytest.mark.parametrize(
    ("result", "outputs", "trains"),
    [
        (lambda y: y.sum(), ["loss"], True),
        (lambda y: y, ["output"], False),
        (lambda y: (y > 0).sum(), ["output"], False),
        (lambda y: (y, y.sum()), ["output.0", "output.1"], False),
        (lambda y: (y.sum(), {"logits": y}), ["loss", "output.1.logits"], True),
        (lambda y: {"nll": y.sum(), "logits": y}, ["nll", "logits"], True),
    ],
)
def test_a_leading_float_scalar_is_the_loss(result, outputs, trains):
    graph = trace(lambda p, x: result(x * p[0] * p[1]), [Spec((3,)), Spec((3,), int)], Spec((2, 3)))
    assert (list(graph.outputs), graph.trainable) == (outputs, {graph.parameters["0"]} if trains else set())


BATCH = {"x": Spec((4, 6, 2)), "ids": Spec((4, 6), int), "y": Spec((4, 6)), "table": Spec((6, 4), int), "t": Spec(())}


@pytest.mark.parametrize(
    ("settings", "rows", "tokens"),
    [
        ({}, {"x": 0, "ids": 0, "y": 0}, {"x": 2, "ids": 1}),
        ({"batch_axes": None}, {}, {}),
        ({"batch_axes": 1}, {"x": 2, "ids": 1, "y": 1}, {"x": 0, "ids": 0}),
        ({"batch_axes": {"table": -1, "y": 0, "x": None}}, {"table": 1, "y": 0}, {"table": 0}),
    ],
)
def test_the_batch_and_the_sequence_are_marked(settings, rows, tokens):
    graph = trace(lambda _, batch: batch["x"].reshape(2, 2, 12), {}, BATCH, **settings)
    assert (names(graph, graph.batch_axes), names(graph, graph.sequence_axes)) == (rows, tokens)


def test_nodes_are_named_after_scopes_and_parameters():
    def model(p, x):
        with nn.scope("model"), nn.scope("mlp"):
            x = np.tanh(np.tanh(nn.linear(x, p["model.mlp.up.weight"], p["model.mlp.up.bias"])))
        with nn.scope("head"):
            x = x @ p["table"].T
        return x.sum()

    params = {"model.mlp.up.weight": Spec((3, 3)), "model.mlp.up.bias": Spec((3,)), "table": Spec((5, 3))}
    graph = trace(model, params, Spec((2, 3)))
    expected = ["model.mlp.up", "model.mlp.up.bias", "model.mlp.tanh", "model.mlp.tanh_2", "head.table", "sum"]
    assert (graph.name, [node.name for node in graph.nodes]) == ("model", expected)
    assert len({tensor.name for tensor in graph.tensors}) == len(graph.tensors)


def test_changes_in_place_reach_every_name_of_the_array():
    def model(w):
        x = w * 2
        alias, kept, picked = x, copy.deepcopy(x), x[[0]]
        x += w
        x[x > 1] = 0.5
        np.maximum(x, -1, out=x)
        x @= w
        first = total = x.sum()
        total += 1
        return alias * kept * picked + first * total

    check_function(model, random_arrays((3, 3)))


def stale_view(w, x):
    y = x * w
    row = y[0]
    y += 1
    return row


def write_through_view(w, x):
    y = x * w
    y[:, 0] += 1


def accumulate_in_real_array(w, x):
    total = np.zeros((2, 3))
    total += x


def change_parameter(w, x):
    turned = w.T
    turned *= 2


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda w, x: x if x.sum() > 0 else -x, r"bool\(\).*np.where"),
        (lambda w, x: float(x.sum()), r"float\(\)"),
        (lambda w, x: x[: x.argmax()], r"int\(\)"),
        (lambda w, x: x.sum().item(), "Copying to the host"),
        (lambda w, x: np.asarray(x), r"np.asarray\(\)"),
        (lambda w, x: np.mean([x.sum(), w.sum()]), "np.stack"),
        (lambda w, x: np.eye(3)[x.argmax(1)], "nn.constant"),
        (lambda w, x: np.sort(x), "numpy.sort cannot be traced"),
        (lambda w, x: np.linalg.inv(x), "numpy.linalg.inv cannot be traced"),
        (lambda w, x: np.arccos(x), "numpy.arccos cannot be traced"),
        (lambda w, x: np.add.reduce(x), "numpy.add.reduce cannot be traced"),
        (lambda w, x: x.argsort(), "ndarray.argsort cannot be traced"),
        (lambda w, x: x.sum(where=x > 0), "numpy.sum cannot be traced with these arguments.*where"),
        (lambda w, x: np.exp(x, where=x > 0), "numpy.exp cannot be traced with these arguments.*where"),
        (lambda w, x: x[x > 0], "boolean mask.*np.where"),
        (lambda w, x: np.where(x > 0), "depends on values"),
        (lambda w, x: x[x], "must be integers"),
        (lambda w, x: x[2], "index 2 is outside an axis of length 2"),
        (lambda w, x: x[[0, -3]], "index -3 is outside"),
        (lambda w, x: x[0, 0, 0], "too many entries"),
        (lambda w, x: x[2:], "holds no elements"),
        (lambda w, x: x + x.T, r"\(2, 3\), \(3, 2\) cannot be broadcast"),
        (lambda w, x: x @ x, "contracted lengths differ"),
        (lambda w, x: np.einsum("ij,ij->k", x, x), "does not fit"),
        (lambda w, x: x.reshape(4, -1), "cannot be reshaped"),
        (lambda w, x: x.reshape(6, order="F"), "order='F'"),
        (lambda w, x: x.sum(2), "axis 2 is out of bounds"),
        (lambda w, x: x * 1j, "complex128 is not supported"),
        (lambda w, x: x.argmax(1) & 1, "booleans only"),
        (stale_view, "another view of its memory"),
        (write_through_view, "Assigning to part of an array"),
        (accumulate_in_real_array, "into a real array"),
        (change_parameter, "parameter cannot be changed"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(model, message):
    with pytest.raises(InputError, match=message) as refusal:
        trace(model, Spec((3,)), Spec((2, 3)))
    if model is not stale_view:
        file, line, _ = str(refusal.value).split(":", 2)
        assert file == __file__
        assert int(line) in {line for *_, line in model.__code__.co_lines()}


def test_the_models_own_errors_pass_unchanged():
    with pytest.raises(ValueError, match="^invalid literal"):
        trace(lambda w, x: int("three"), {}, {})


def test_an_array_from_another_trace_is_refused():
    kept = []
    trace(lambda _, x: kept.append(x) or x, {}, Spec((2,)))
    with pytest.raises(InputError, match="outside its trace"):
        kept[0] + 1
    with pytest.raises(InputError, match="another trace"):
        trace(lambda _, x: x + kept[0], {}, Spec((2,)))


@pytest.mark.parametrize(
    ("params", "settings", "message"),
    [
        ({"heads": 4}, {}, "'heads' is of type int, not an array"),
        ({"w": Spec((3, 0))}, {}, r"'w' has the shape \(3, 0\)"),
        ({"w": Spec((None, 3))}, {}, "must be an integer"),
        ({"w": Spec((3,), "float33")}, {}, "not a NumPy dtype"),
        ({}, {"batch_axes": {"idz": 0}}, "Did you mean 'ids'"),
        ({}, {"batch_axes": {"ids": 2}}, "axis 2 of 'ids'"),
        ({}, {"batch_axes": {"ids": 0, "table": 0}}, "one length"),
        ({}, {"batch_axes": 5}, "No input has an axis 5"),
        ({}, {"lora_rank": 0}, "from 1 to 65,536"),
        ({}, {"lora_rank": 2}, "no weight to adapt"),
    ],
)
def test_bad_arguments_are_refused(params, settings, message):
    with pytest.raises(InputError, match=message):
        trace(lambda _, batch: batch["x"], params, BATCH, **settings)


@pytest.mark.parametrize("pick", [lambda x, y: x.T[y], lambda x, y: x[np.arange(2), y]])
def test_traced_indices_pass_through_an_embedding_whose_range_can_be_checked(pick):
    graph = trace(pick, Spec((2, 3)), Spec((2,), int))
    assert [graph.shape_of(node.inputs[0])[0] for node in graph.nodes if node.op == "embedding"] == [3]


def lora_model(p, tokens):
    x = nn.embedding(p["table.weight"], tokens)
    x = np.tanh(nn.linear(x, p["up.weight"], p["up.bias"])) @ p["down"]
    x = (x @ p["down"].T.astype(np.float64))[..., :4] + (x @ p["table.weight"].T)[..., :4]
    return nn.cross_entropy(nn.linear(x, p["head.weight"]) + 1, tokens)


def test_adapters_add_their_product_to_each_inner_weight():
    shapes = {"table.weight": (5, 4), "up.weight": (6, 4), "up.bias": (6,), "down": (6, 4), "head.weight": (5, 4)}
    added = {
        "up.lora_A.weight": (2, 4),
        "up.lora_B.weight": (6, 2),
        "down.lora_A.weight": (2, 6),
        "down.lora_B.weight": (4, 2),
    }
    params, adapters = (dict(zip(one, random_arrays(*one.values()), strict=True)) for one in (shapes, added))
    tokens = np.array([[0, 3, 4], [1, 1, 2]])

    def merged(p, tokens):
        up, down = (p[f"{name}.lora_B.weight"] @ p[f"{name}.lora_A.weight"] for name in ("up", "down"))
        return lora_model({**p, "up.weight": p["up.weight"] + up, "down": p["down"] + down.T}, tokens)

    graph = trace(lora_model, params, tokens, lora_rank=2, trainable="*.bias")
    outputs, gradients = run_unsharded(graph, params | adapters, tokens)
    _, expected = run_unsharded(trace(merged, params | adapters, tokens), params | adapters, tokens)
    assert {name: graph.tensors[index].shape for name, index in graph.parameters.items()} == shapes | added
    assert outputs["loss"] == pytest.approx(merged(params | adapters, tokens))
    assert set(gradients) == {*added, "up.bias"}
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-12)
