import random
from itertools import product
from math import prod

import numpy as np
import pytest

from mesh import InputError, ProcessMesh
from strategy import Layout, Partial, Replicate, Shard
from strategy.graph import FLOAT32, Tensor


def held(layout, dims, mesh_shape, coordinate):
    """The elements of a numbered tensor that the layout gives to a device."""
    factors = sum(dims, ())
    box = layout.box(factors, mesh_shape, coordinate)
    return np.arange(prod(factors)).reshape(factors)[tuple(slice(*span) for span in box)].ravel().tolist()


def test_paddles_example():
    mesh, shape = ProcessMesh([2, 3], range(6), ["x", "y"]), [2, 6, 12]
    layout = Layout.from_dims_mapping([-1, 1, 0], shape, mesh)
    assert layout == Layout(((), (1,), (0,)))
    assert layout.local_shape(shape, mesh) == (2, 2, 6)
    assert layout.to_dims_mapping(shape, mesh) == [-1, 1, 0]
    assert layout.to_placements(shape, mesh) == (Shard(2), Shard(1))


def test_partial_sums_and_negative_dimensions():
    layout = Layout.from_placements([Partial(), Replicate(), Shard(-1)], [4, 6], [2, 2, 2])
    assert layout == Layout(((), (2,)), (0,))
    assert layout.to_placements([4, 6], [2, 2, 2]) == (Partial(), Replicate(), Shard(1))


def test_a_split_of_factors_converts_where_the_pieces_agree():
    heads = Tensor("q", ((8, 4, 16), (), (32,)), FLOAT32)
    layout = Layout.from_placements([Shard(0), Shard(0)], heads, [8, 2])
    assert layout == Layout(((0,), (1,), (), ()))
    assert layout.to_placements(heads, [8, 2]) == (Shard(0), Shard(0))
    assert layout.local_shape(heads, [8, 2]) == (32, 1, 32)


def test_uneven_local_shapes():
    by_head = Layout(((0,), ()))
    assert [by_head.local_shape([(9, 64)], [2], [index]) for index in range(2)] == [(320,), (256,)]
    assert [Layout(((0,),)).local_shape([5], [4], [index]) for index in range(4)] == [(2,), (2,), (1,), (0,)]


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda: Layout(((), (0,))).to_placements([(3, 8)], [2]), "minor one of its factors"),
        (lambda: Layout(((0,), ())).to_placements([(9, 64)], [2]), "9 units of 64 over 2 ranks"),
        (lambda: Layout(((1, 0),)).to_placements([8], [2, 2]), r"order \[1, 0\]"),
        (lambda: Layout(((),), (0,)).to_dims_mapping([8], [2]), "partial sum"),
        (lambda: Layout(((0, 1),)).to_dims_mapping([8], [2, 2]), "axes 0 and 1 both"),
        (lambda: Layout(((0,), ())).to_placements([8], [2]), "does not suit"),
        (lambda: Layout(((2,),)).local_shape([8], [2]), "does not suit"),
        (lambda: Layout(((0,),)).local_shape([8], [2], [2]), "no coordinate"),
        (lambda: Layout.from_placements([Shard(0)], [(9, 64)], [2]), "no split of them"),
        (lambda: Layout.from_placements([Shard(0)], [()], [2]), "no split of them"),
        (lambda: Layout.from_placements([Shard(1)], [8], [2]), "Shard's dimension"),
        (lambda: Layout.from_placements([Shard(0)], [8], [2, 2]), "one placement"),
        (lambda: Layout.from_placements(["shard"], [8], [2]), "not 'shard'"),
        (lambda: Layout.from_dims_mapping([0, 0], [8, 8], [2]), "twice"),
        (lambda: Layout.from_dims_mapping([1], [8], [2]), "from -1 to 0"),
        (lambda: Layout.from_dims_mapping([0], [8, 8], [2]), "each of the 2 dimensions"),
    ],
)
def test_what_cannot_be_expressed_is_refused(convert, cause):
    with pytest.raises(InputError, match=cause):
        convert()


def test_a_layout_converts_exactly_when_dtensor_gives_every_rank_the_same_elements():
    torch = pytest.importorskip("torch")
    from torch.distributed.tensor import Shard as TorchShard

    def chunked(dims, owners, mesh_shape, coordinate):
        shape = [prod(dim) for dim in dims]
        piece = torch.arange(prod(shape)).reshape(shape)
        for dim, parts, index in zip(owners, mesh_shape, coordinate, strict=True):
            if dim is not None:
                piece = TorchShard(dim)._split_tensor(piece, parts, with_padding=False)[0][index]
        return piece

    rng, outcomes = random.Random(0), []
    for _ in range(300):
        dims = tuple(tuple(rng.choice([2, 3, 4, 5, 10]) for _ in range(rng.randint(1, 2))) for _ in range(2))
        mesh_shape = tuple(rng.randint(1, 4) for _ in range(rng.randint(1, 3)))
        dim_of = [index for index, dim in enumerate(dims) for _ in dim]
        layout, owners = Layout.replicated(len(dim_of)), [None] * len(mesh_shape)
        for axis in rng.sample(range(len(mesh_shape)), rng.randint(1, len(mesh_shape))):
            factor = rng.randrange(len(dim_of))
            layout, owners[axis] = layout.split(factor, (axis,)), dim_of[factor]
        pieces = {at: chunked(dims, owners, mesh_shape, at) for at in product(*map(range, mesh_shape))}
        agrees = all(held(layout, dims, mesh_shape, at) == one.ravel().tolist() for at, one in pieces.items())
        outcomes.append(agrees)
        if not agrees:
            with pytest.raises(InputError, match="cannot express"):
                layout.to_placements(dims, mesh_shape)
            continue
        placements = layout.to_placements(dims, mesh_shape)
        assert placements == tuple(Replicate() if dim is None else Shard(dim) for dim in owners)
        back = Layout.from_placements(placements, dims, mesh_shape)
        for at, piece in pieces.items():
            assert held(back, dims, mesh_shape, at) == piece.ravel().tolist()
            assert layout.local_shape(dims, mesh_shape, at) == tuple(piece.shape)
    assert 60 < sum(outcomes) < 240
