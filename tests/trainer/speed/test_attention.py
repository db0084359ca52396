"""The self-check of merged text padding."""

import pytest
import torch
from small_models import CPU, build_world_model

from stateplay_models.layers import compute_multihead_attention
from trainer.speed import attention
from trainer.speed.compile import compile_blocks


@pytest.mark.parametrize("autograd_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("failure", [None, "no bias", "narrow values"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_padding_is_merged_only_on_correct_kernels(wan_directory, monkeypatch, capsys, failure, dtype, autograd_mode):
    def attend_with_failure(q, k, v, heads, bias):
        if failure == "narrow values" and v.shape != k.shape:
            raise RuntimeError("No available kernel.")
        return compute_multihead_attention(q, k, v, heads, None if failure == "no bias" else bias)

    monkeypatch.setattr(attention, "compute_multihead_attention", attend_with_failure)
    monkeypatch.setattr(attention, "get_compute_dtype", lambda _: dtype)
    blocks = list(build_world_model(wan_directory).blocks)
    with autograd_mode():
        compile_blocks(blocks, CPU)
    assert [block.merges_padding for block in blocks] == [failure is None] * 2
    assert ("slower" in capsys.readouterr().err) == (failure is not None)
