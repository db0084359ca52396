"""The fast paths on a CPU: traced blocks with interpreted Triton kernels, CUDA graph checks, and the memory budget."""

import pytest
import torch
from small_models import CONFIG, build_baseline_model, build_world_model, create_model_inputs, randomize_zero_parameters

from stateplay_models import LatentStateRollout
from stateplay_models.layers import compute_multihead_attention
from trainer.speed.compile import CompiledBlocks
from trainer.speed.cuda_graph import capture_training_pass
from trainer.training.activation_checkpointing import HEADROOM, MemoryUse
from trainer.weights.lora import add_lora

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def compute_outputs_and_gradients(model, model_inputs):
    model.zero_grad()
    outputs = {name: value for name, value in model(*model_inputs).items() if torch.is_tensor(value)}
    sum(value.square().mean() for value in outputs.values()).backward()
    return outputs | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("kind", ["latent with LoRA", "causal", "baseline"])
def test_compiled_blocks_share_one_graph_and_equal_eager_mode(wan_directory, kind):
    latents, timestep, context, buttons = create_model_inputs(batch=2, slots=2)
    if kind == "baseline":
        model = build_baseline_model(wan_directory)
        state = torch.randn(2, 2, 2)
        model_inputs = (latents, timestep, context[:, :30], buttons[:, :2], state)
    else:
        model = build_world_model(wan_directory)
        add_lora(model, 2, ("q", "o", "ffn.2"))
        model.chunk_frames = 1 if kind == "causal" else 0
        model_inputs = (latents, timestep, context[:, :7], buttons)
    expected = compute_outputs_and_gradients(randomize_zero_parameters(model), model_inputs)
    graphs = []

    def record_graph(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    compiled = CompiledBlocks(list(model.blocks), record_graph)
    model.blocks[0].recompute = True
    torch.testing.assert_close(compute_outputs_and_gradients(model, model_inputs), expected, atol=1e-4, rtol=1e-4)
    assert compiled.is_enabled
    assert len(graphs) == 1


def test_a_compiler_that_drops_a_gradient_is_detected(wan_directory, capsys):
    model = build_world_model(wan_directory)
    latents, timestep, _, buttons = create_model_inputs(slots=2)
    model_inputs = latents, timestep, None, buttons
    expected = compute_outputs_and_gradients(model, model_inputs)

    def compile_without_gradient(graph, _):
        # Its gradient passes through a zero-initialized layer.
        dropped_weight = model.blocks[0].latent_state_attn.q.weight
        return lambda *args: graph(*(x.detach() + 0 * x if x is dropped_weight else x for x in args))

    compiled = CompiledBlocks(list(model.blocks), compile_without_gradient)
    torch.testing.assert_close(compute_outputs_and_gradients(model, model_inputs), expected)
    assert not compiled.is_enabled
    assert "uncompiled" in capsys.readouterr().err


def test_a_kernel_that_ignores_the_paddings_bias_is_detected(wan_directory, monkeypatch):
    model = build_world_model(wan_directory)
    latents, timestep, context, buttons = create_model_inputs(slots=2)
    model_inputs = latents, timestep, context[:, :7], buttons
    expected = compute_outputs_and_gradients(model, model_inputs)
    monkeypatch.setattr(
        "stateplay_models.dit.block.compute_multihead_attention", lambda *args: compute_multihead_attention(*args[:4])
    )
    compiled = CompiledBlocks(list(model.blocks), "eager")
    torch.testing.assert_close(compute_outputs_and_gradients(model, model_inputs), expected, atol=1e-4, rtol=0)
    assert not compiled.is_enabled


@pytest.mark.parametrize(("usable", "recomputed"), [(200, 0), (61.5, 0), (60.5, 1), (42.5, 19), (31.5, 30), (10, 30)])
def test_as_few_blocks_are_recomputed_as_fit(usable, recomputed):
    use = MemoryUse(after_forward=30_000, per_kept_block=1000, backward_scratch=2000)
    assert use.count_blocks_to_recompute(30, int(usable * 1000 / (1 - HEADROOM))) == recomputed


@pytest.mark.parametrize("failure", [None, "stale weights", "stale inputs", "no gradient", "no capture"])
def test_a_cuda_graph_is_used_only_if_it_replays_correctly(failure, capsys):
    def capture_graph(run, captured):
        if failure == "no capture":
            raise RuntimeError("operation not permitted when stream is capturing")
        captured_weights, _, captured_actions = captured

        def replay_graph(weights, tokens, actions):
            if failure == "stale weights":
                weights = weights * 0 + captured_weights.detach()
            elif failure == "no gradient":
                weights = weights * 0 + weights.detach()
            elif failure == "stale inputs":
                actions = captured_actions
            return run(weights, tokens, actions)

        return replay_graph

    rollout = LatentStateRollout(CONFIG)
    model_inputs = (torch.randn(2, 6, 96), torch.randint(2, (2, 4, 3)).float())
    assert capture_training_pass(rollout, *model_inputs, capture=capture_graph) == (failure is None)
    assert ("slower" in capsys.readouterr().err) == (failure is not None)
    assert ("forward" in vars(rollout)) == (failure is None)
