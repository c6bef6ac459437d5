"""`parallelize` on CUDA: its kernels, one rank, and NCCL between ranks that share GPUs where there are too few."""

import sys
from copy import deepcopy

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import planner  # noqa: E402
from cuda_kernels.dtypes import BFLOAT16, FLOAT32  # noqa: E402
from strategy.unsharded import unsharded_plan  # noqa: E402
from support.conformance import RANKS  # noqa: E402
from support.launching import finish, started_like_torchrun  # noqa: E402
from support.torch_kernels import ATTENTION, check_attention_case, check_zoo  # noqa: E402
from support.torch_models import torch_batch, torch_model  # noqa: E402
from support.torch_training import assert_trains_alike  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch")


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True, scope="module")
def leaving_no_process_group():
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def test_every_kernel_matches_its_twin():
    assert {"attention_backward", "norm_backward", "conv", "dropout"} <= check_zoo("cuda", plans=2)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name, dtype):
    check_attention_case("cuda", ATTENTION[name], dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "limit"), [("gpt2", "float32", 2e-3), ("resnet", "float32", 5e-3), ("llama", "bfloat16", 0.1)]
)
def test_one_rank_trains_as_pytorch_does(name, dtype, limit):
    module = torch_model(name, **{"head_dim": 8} if name == "llama" else {})  # which flash attention takes
    batch = torch_batch(name, padded=name != "llama")
    plan = unsharded_plan(planner.trace(module, dtype=dtype, **batch))
    batches = [{key: value.cuda() for key, value in batch.items()}] * 3
    model, _ = assert_trains_alike(deepcopy(module).cuda(), plan, batches, limit, device="cuda")
    assert all(one.to_local().is_cuda for one in model.parameters())


def test_the_transport_and_random_plans_on_nccl(tmp_path):
    with started_like_torchrun(RANKS, [sys.executable, "-m", "support.torch_training", "cuda", tmp_path]) as ranks:
        done = [finish(process, 200) for process in ranks.values()]
    assert [one.returncode for one in done] == [0] * RANKS, "\n".join(one.stderr[-3000:] for one in done)
    assert "plans passed" in done[0].stdout
