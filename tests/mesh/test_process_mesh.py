import copy
import itertools

import numpy as np
import pytest

from mesh import InputError, ProcessMesh

# Bytes and text as PaddlePaddle 3.3.1 makes them.
PADDLE = [
    (
        ProcessMesh([2, 3], [0, 1, 2, 3, 4, 5], ["x", "y"]),
        "080208031000100110021003100410051a01781a0179",
        "{shape: [2,3], process_ids: [0,1,2,3,4,5], dim_names: [x,y]}",
    ),
    (ProcessMesh([1], [0]), "080110001a026430", "{shape: [1], process_ids: [0], dim_names: [d0]}"),
    (
        ProcessMesh([4], [5, 3, 1, 0], ["dp"]),
        "080410051003100110001a026470",
        "{shape: [4], process_ids: [5,3,1,0], dim_names: [dp]}",
    ),
    (
        ProcessMesh([2, 2], [127, 128, 300, 70000], ["data", "模型"]),
        "08020802107f10800110ac0210f0a2041a04646174611a06e6a8a1e59e8b",
        "{shape: [2,2], process_ids: [127,128,300,70000], dim_names: [data,模型]}",
    ),
]
MESH = PADDLE[0][0]


@pytest.mark.parametrize(("mesh", "wire", "text"), PADDLE)
def test_wire_bytes_and_text_match_paddle(mesh, wire, text):
    assert mesh.to_proto().SerializeToString().hex() == wire
    assert str(mesh) == text
    assert str(ProcessMesh.from_proto(bytes.fromhex(wire))) == text
    assert str(ProcessMesh.from_proto(mesh.to_proto())) == text


@pytest.mark.parametrize(
    "source", [b"\x08", b"\xff\xff\xff", b"\x08\x02\x10\x00", b"\x08\x01\x10\x00\x1a\x01\xff", "x"]
)
def test_damaged_messages_are_refused(source):
    with pytest.raises(InputError):
        ProcessMesh.from_proto(source)


def test_attributes():
    assert (MESH.shape, MESH.size, MESH.ndim, MESH.empty) == ((2, 3), 6, 2, False)
    assert [MESH.dim_size(dim) for dim in (0, -1, "x", "y")] == [2, 3, 2, 3]
    assert 5 in MESH
    assert 6 not in MESH


@pytest.mark.parametrize("dim", [2, -3, "z"])
def test_a_missing_dimension_is_refused(dim):
    with pytest.raises(InputError, match="no dimension"):
        MESH.dim_size(dim)


def test_nested_lists_and_arrays_make_the_same_mesh():
    nested = [[0, 1, 2], [3, 4, 5]]
    for mesh in (
        ProcessMesh(nested, ["x", "y"]),
        ProcessMesh(np.array(nested), dim_names=("x", "y")),
        ProcessMesh(np.array([2, 3]), range(6), ["x", "y"]),
    ):
        assert repr(mesh) == "ProcessMesh([2, 3], [0, 1, 2, 3, 4, 5], ['x', 'y'])"
    assert ProcessMesh([4, 2]).process_ids == (4, 2)


@pytest.mark.parametrize("mesh", [ProcessMesh(), ProcessMesh([]), ProcessMesh([], [], [])])
def test_the_empty_mesh(mesh):
    assert (mesh.size, mesh.ndim, mesh.empty, 0 in mesh) == (0, 0, True, False)
    assert ProcessMesh.from_proto(mesh.to_proto()) == mesh


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([2, 3], [0, 1, 2]), "needs 6 process ids, but 3"),
        (([], [0]), "needs 0 process ids"),
        (([2], [1, 1]), "Process id 1 is repeated"),
        (([2], [0, -1]), "not -1"),
        (([2], [0, 1.5]), "not 1.5"),
        (([1], [2**63]), "whole number"),
        (([-1, -2], [0, 1]), "not -1"),
        (([1, 2], [0, 1], ["x", "x"]), "'x' is repeated"),
        (([1, 2], [0, 1], ["x"]), "needs 2 names"),
        (([1, 2], [0, 1], "xy"), "list of strings"),
        (([[0, 1], [2]],), "equal length"),
        ((4, range(4)), "Expected a list"),
        (([1] * 33, [0]), "at most 32"),
    ],
)
def test_bad_meshes_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        ProcessMesh(*arguments)


def test_equality_uses_shape_and_order_but_not_names():
    renamed = ProcessMesh([2, 3], range(6))
    assert len({MESH, renamed, copy.deepcopy(MESH)}) == 1
    assert ProcessMesh([3, 2], range(6)) != MESH
    assert ProcessMesh([2, 3], range(5, -1, -1)) != MESH


def test_a_mesh_cannot_be_changed():
    with pytest.raises(AttributeError):
        MESH.shape = (6,)
    with pytest.raises(ValueError, match="read-only"):
        MESH.array[0, 0] = 9


def test_indexing_gives_sub_meshes():
    assert repr(MESH[1]) == "ProcessMesh([3], [3, 4, 5], ['y'])"
    assert repr(MESH[:, -1]) == "ProcessMesh([2], [2, 5], ['x'])"
    assert repr(MESH[:, 1:]) == "ProcessMesh([2, 2], [1, 2, 4, 5], ['x', 'y'])"
    assert MESH[1, 0] == ProcessMesh([3])
    assert list(MESH) == [MESH[0], MESH[1]]


def test_groups_agree_with_coordinates():
    ids = np.random.default_rng(0).permutation(40)[:24].reshape(2, 3, 4)
    mesh = ProcessMesh(ids)
    every_axes = [axes for count in range(4) for axes in itertools.permutations(range(3), count)]
    for rank, axes in itertools.product(mesh.process_ids, every_axes):
        position = list(mesh.coordinate(rank))
        assert ids[tuple(position)] == rank
        expected = []
        for indices in itertools.product(*(range(mesh.shape[axis]) for axis in axes)):
            for axis, index in zip(axes, indices, strict=True):
                position[axis] = index
            expected.append(ids[tuple(position)])
        assert mesh.group(rank, axes) == tuple(expected)
        assert expected in mesh.groups(axes).tolist()


def test_groups_refuse_strangers_and_repeated_axes():
    with pytest.raises(InputError, match="Rank 6 is not in"):
        MESH.group(6, (0,))
    with pytest.raises(InputError, match="repeated"):
        MESH.group(0, (1, -1))
