"""Stage 1's fast paths against the reference: the folded patch embedding, and compiling."""

import pytest
import torch
from runs import World, build_cache, create_test_task, read_log_lines

from stateplay_models.backbones.wan.modules import DiTSize
from stateplay_models.backbones.wan.random_weights import write_random_wan
from stateplay_models.tokenizer.folded import FoldedTokenizer
from trainer.data.order import Draw
from trainer.speed.compile import compile_tokenizer_pass


@pytest.fixture(scope="module")
def wide_worlds(world, tmp_path_factory):
    """Caches whose tokens have enough channels to fold."""
    directory = tmp_path_factory.mktemp("wide_worlds")
    wan = write_random_wan(directory / "wan", DiTSize(dim=384, ffn_dim=32, num_heads=3, num_layers=1, text_dim=32))
    kinds = "stored", "derived"
    return {kind: World(build_cache(world.recordings, directory / kind, wan, visual_tokens=kind)) for kind in kinds}


def create_objective_and_batch(world, directory, **flags):
    torch.compiler.reset()
    task = create_test_task(world.command("stage1", directory, **flags))
    return task.objective, task.read([Draw(clip, 0, 0.5, True) for clip in range(8)])


def test_a_folded_run_follows_the_run_on_stored_tokens(wide_worlds, tmp_path, capsys):
    assert isinstance(create_objective_and_batch(wide_worlds["derived"], tmp_path)[0].training_pass, FoldedTokenizer)
    stored = read_log_lines(wide_worlds["stored"].train("stage1", tmp_path / "stored"))
    derived = read_log_lines(wide_worlds["derived"].train("stage1", tmp_path / "derived"))
    for name in ("tokenizer_loss", "grad_norm"):
        assert [line[name] for line in derived] == pytest.approx([line[name] for line in stored], rel=1e-3)
    assert derived[-1]["val_tokenizer_loss"] == pytest.approx(stored[-1]["val_tokenizer_loss"], rel=1e-3)
    assert capsys.readouterr().out.count("clean_visual_tokens=[2,6,384]") == 2


@pytest.mark.parametrize(("kind", "precision"), [("stored", "bf16"), ("derived", "bf16"), ("derived", "fp32")])
def test_the_compiled_pass_is_one_graph_that_the_steps_then_use(wide_worlds, tmp_path, kind, precision):
    objective, batch = create_objective_and_batch(wide_worlds[kind], tmp_path, precision=precision)
    eager_pass = objective.training_pass
    expected = objective(batch)
    graphs = []

    def record_graph(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    objective.training_pass = compile_tokenizer_pass(
        eager_pass, objective.model, batch.clips, objective.dtype, record_graph
    )
    assert objective.training_pass is not eager_pass
    assert all(parameter.grad is None for parameter in objective.parameters())
    torch.testing.assert_close(objective(batch), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_compiler_that_drops_a_gradient_is_detected(wide_worlds, tmp_path, capsys, precision):
    objective, batch = create_objective_and_batch(wide_worlds["derived"], tmp_path, precision=precision)
    eager_pass = objective.training_pass
    dropped_weight = objective.tokenizer.encoder.change.weight

    def compile_without_gradient(graph, _):
        return lambda *args: graph(*(x.detach() + 0 * x if x is dropped_weight else x for x in args))

    objective.training_pass = compile_tokenizer_pass(
        eager_pass, objective.model, batch.clips, objective.dtype, compile_without_gradient
    )
    assert objective.training_pass is eager_pass
    assert "uncompiled" in capsys.readouterr().err


def test_a_finished_run_compiles_nothing(world, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("trainer.setup.prepare.can_compile", lambda _: True)
    monkeypatch.setattr("trainer.setup.prepare._compile_outside_blocks", lambda *_: calls.append("compiled"))
    for _ in range(2):
        world.train("stage1", tmp_path)
    assert calls == ["compiled"]
