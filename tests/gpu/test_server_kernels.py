"""What only a device can check of the server kernels: a table of more than 2**31 elements."""

import numpy as np
import pytest

from cuda_kernels import EmbeddingLookupKernel, FtrlKernel, LazyAdamKernel, open_backend

ROWS, WIDTH = 2**25 + 3, 64


def updated_rows(backend, kind, settings, rows):
    """The first row and the last three, after a step that touches some of them."""
    xp, ids = backend.xp, backend.from_host(np.array([rows - 1, 0, rows - 1, rows - 3]))
    with backend.activate():
        memory = xp.full((rows + 16, WIDTH), 0.5, np.float32)
        state = [memory[shift : shift + rows] for shift in (0, 8, 16)]  # they overlap, but not in the touched rows
        values = xp.arange(4 * WIDTH, dtype=np.float32).reshape(4, WIDTH) / 100
        kernel = kind(backend, 0, 1).init((rows, WIDTH), 4)
        kernel.execute([*state, values, ids], [xp.empty(size, np.uint8) for size in kernel.workspace_sizes], **settings)
        wanted = backend.from_host(np.array([0, rows - 3, rows - 2, rows - 1]))
        EmbeddingLookupKernel(backend, 0, 1).init((rows, WIDTH), 4).execute([state[0], wanted], (), [values])
    return backend.to_host(values)


def test_rows_past_two_to_the_31_elements(cuda_backend):
    if cuda_backend.xp.cuda.runtime.memGetInfo()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free device memory")
    for kind, settings in ((LazyAdamKernel, {"lr": 0.1, "step": 2}), (FtrlKernel, {"lr": 0.1})):
        expected = updated_rows(open_backend("cpu"), kind, settings, 32)
        np.testing.assert_allclose(updated_rows(cuda_backend, kind, settings, ROWS), expected, rtol=1e-4, atol=1e-6)
    cuda_backend.xp.get_default_memory_pool().free_all_blocks()
