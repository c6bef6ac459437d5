"""The training step that ours is compared with: a `transformers` model under PyTorch."""

import torch
import transformers


def build(config, device):
    settings = transformers.AutoConfig.for_model(**config, use_cache=False, bos_token_id=None, eos_token_id=None)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="sdpa").train()


def compiled(model, before_running):
    """Under `torch.compile`. Both passes are compiled before `before_running` is called and any activation exists."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    config.force_non_lazy_backward_lowering = True

    def backend(graph, inputs):
        function = compile_fx(graph, inputs)
        before_running()
        return function

    return torch.compile(model, backend=backend)


def stepper(model, batch, *, autocast=True, replayed=False):
    """A function that does what `Trainer.step` does: takes a batch from the host, updates, and reads the loss."""
    weights = list(model.parameters())
    device = weights[0].device
    optimizer = torch.optim.AdamW(weights, lr=1e-4, fused=True, capturable=replayed)
    on_host = [torch.from_numpy(batch[name].copy()) for name in ("tokens", "labels")]
    tokens, labels = (array.to(device, copy=True) for array in on_host)

    def work():
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast, cache_enabled=not replayed):
            loss = model(input_ids=tokens, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run = _captured(work) if replayed else work

    def step():
        tokens.copy_(on_host[0], non_blocking=True)
        labels.copy_(on_host[1], non_blocking=True)
        return run().item()

    return step


def _captured(work):
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = work()

    def replay():
        graph.replay()
        return loss

    return replay
