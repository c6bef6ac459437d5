import itertools

import pytest

from mesh.shards import nested_piece, piece


def test_the_last_pieces_are_shorter_or_empty():
    assert [piece(5, 4, index) for index in range(4)] == [(0, 2), (2, 4), (4, 5), (5, 5)]


def test_nested_pieces_are_cut_axis_by_axis():
    pieces = [nested_piece(10, [(2, outer), (2, inner)]) for outer in range(2) for inner in range(2)]
    assert pieces == [(0, 3), (3, 5), (5, 8), (8, 10)]


@pytest.mark.parametrize("parts", [(), (1,), (8,), (2, 3), (3, 2, 4)])
def test_pieces_cover_a_dimension_once_and_in_order(parts):
    for size in range(30):
        splits = [list(zip(parts, indices, strict=True)) for indices in itertools.product(*map(range, parts))]
        assert [index for split in splits for index in range(*nested_piece(size, split))] == list(range(size))


@pytest.mark.parametrize("arguments", [(5, 0, 0), (5, 2, 2), (5, 2, -1), (-1, 2, 0)])
def test_a_piece_that_does_not_exist_is_refused(arguments):
    with pytest.raises(ValueError, match="no piece"):
        piece(*arguments)
