"""The server of `play`, as its page calls it."""

import asyncio
import base64
import io
import shlex
import shutil
import socket
import threading
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from aiohttp.test_utils import TestClient, TestServer
from PIL import Image
from recordings import write_numbered_video, write_recordings
from runs import World, build_cache, expect_failure

from cache.recordings.minecraft import VPT
from stateplay_models.action_space import ActionSpace
from stateplay_models.configs import Axis
from stateplay_models.errors import UserError
from trainer import cli
from trainer.play.bindings import bind_actions
from trainer.play.command import open_game
from trainer.play.server import Server
from trainer.play.settings import PlaySettings


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("play")
    world = World(
        build_cache(write_recordings(directory / "x", 4, 33, (32, 64)), directory / "cache", "tiny", num_frames=17)
    )
    flags = {"cache": world.cache, "use_transition_loss": "false", "chunk_frames": 1, "state_history_clips": 1}
    world.checkpoint = world.train("stage2", directory / "run", **flags) / "step-3.safetensors"
    policy = world.train("action_head", directory / "head") / "step-3.safetensors"
    return PlaySettings(checkpoint=str(world.checkpoint), policy=str(policy), clip=(0, 3), num_inference_steps=2)


def run_scenario(settings, output, scenario):
    async def main():
        game = open_game(settings)
        server = Server(game, bind_actions(game.world.spec.game.actions, ()), output)
        async with TestClient(TestServer(server.create_application())) as client:

            async def call(name, status=200, **body):
                reply = await client.post(f"/{name}", json=body)
                assert reply.status == status, await reply.text()
                return await reply.json() if status == 200 else await reply.text()

            return await scenario(call, client, game)

    return asyncio.run(main())


def read_frames(path):
    with av.open(path) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode()]).astype(int)


def test_a_play_is_saved_and_its_printed_command_replays_it(settings, tmp_path):
    async def scenario(call, *_):
        player = (await call("join"))["player"]
        assert "Nothing has been played" in await call("save", 400, player=player)
        await call("step", player=player, action=[1, 1, 1])
        assert (await call("restart", player=player, startIndex=1))["frameCount"] == 1
        for action in ([1, 0, 0], None, [0, 1, 1], None, [0, 0, 0]):
            chunk = await call("step", player=player, action=action)
            assert action is None or chunk["rows"] == [action] * 4
        assert Image.open(io.BytesIO(base64.b64decode(chunk["frames"][-1]))).size == (64, 32)
        await call("save", player=player)
        await call("step", player=player, action=[0, 0, 1])
        return (await call("save", player=player))["message"]

    directory = tmp_path / "my plays"
    cli.main(shlex.split(run_scenario(settings, directory, scenario).splitlines()[-1])[3:])
    assert [len(read_frames(directory / f"play-{number}.mp4")) for number in (1, 2)] == [21, 25]
    assert (directory / "play-2.mp4").read_bytes() == (directory / "play-2-replay.mp4").read_bytes()


def test_a_whole_clip_baseline_plays_and_replays_too(world, tmp_path):
    checkpoint = world.train("baseline", tmp_path / "run") / "step-3.safetensors"
    game = open_game(PlaySettings(checkpoint=str(checkpoint), num_inference_steps=1))
    for row in torch.eye(3):
        game.step(row)
    video, _, command = game.save_episode(tmp_path)
    cli.main(shlex.split(command)[3:])
    assert video.read_bytes() == (tmp_path / "play-1-replay.mp4").read_bytes()


def test_a_replay_uses_the_same_clip_after_the_cache_grows(settings, tmp_path):
    recordings = write_recordings(tmp_path / "videos", 2, 17, (32, 64))
    (recordings / "metadata.csv").unlink()
    cache = build_cache(recordings, tmp_path / "cache", "tiny", num_frames=17)
    game = open_game(replace(settings, cache=str(cache), clip=("1",)))
    game.step(torch.zeros(3))
    video, _, command = game.save_episode(tmp_path)

    write_numbered_video(recordings / "a.mp4", 17, tag=9, size=(32, 64))
    shutil.copy(recordings / "recording-000.csv", recordings / "a.csv")
    build_cache(recordings, cache, "tiny", num_frames=17)
    cli.main(shlex.split(command)[3:])
    assert video.read_bytes() == (tmp_path / "play-1-replay.mp4").read_bytes()


def test_a_save_skips_every_name_that_has_a_file(settings, tmp_path):
    names = ["play-1.mp4", "play-2.actions.csv", "play-3.state.csv", "play-4-replay.mp4"]
    for name in names:
        (tmp_path / name).write_text(name)
    game = open_game(settings)
    game.step(torch.zeros(3))
    assert game.save_episode(tmp_path)[0] == tmp_path / "play-5.mp4"
    assert [(tmp_path / name).read_text() for name in names] == names


def test_the_last_tab_to_join_plays_on_and_no_step_waits_behind_another(settings, tmp_path):
    async def scenario(call, _, game):
        old = (await call("join"))["player"]
        await call("step", player=old, action=[0, 0, 0])
        joined = await call("join")
        run_step = game.step
        started = threading.Event()
        release = threading.Event()

        def run_blocked_step(action):
            started.set()
            assert release.wait(timeout=30)
            return run_step(action)

        assert joined["frameCount"] == 5 and "Another tab" in await call("step", 409, player=old, action=[0, 0, 0])
        game.step = run_blocked_step
        slow = asyncio.create_task(call("step", player=joined["player"], action=[1, 0, 0]))
        await asyncio.to_thread(started.wait, 30)
        await call("step", 429, player=joined["player"], action=[0, 1, 0])
        release.set()
        assert (await slow)["frameCount"] == game.frame_count == 9

    run_scenario(settings, tmp_path, scenario)


def test_other_sites_and_bad_requests_change_nothing_and_a_tunnel_works(settings, tmp_path):
    async def scenario(call, client, game):
        player = (await call("join"))["player"]
        body = {"player": player, "action": [0, 0, 0]}
        for headers in ({"Origin": "http://example.test"}, {"Origin": "http://127.0.0.1:1"}, {"Host": "example.test"}):
            for name in ("join", "step"):
                assert (await client.post(f"/{name}", json=body, headers=headers)).status == 403
        assert (await client.post("/join", data="{}")).status == 415
        for action in ([0, 0], [0, 0, 2], [0, 0, "1"], [0, 0, float("nan")], {"LEFT": 1}):
            await call("step", 400, player=player, action=action)
        await call("restart", 400, player=player, startIndex=2)
        assert game.frame_count == 1
        tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
        assert (await client.post("/step", json=body, headers=tunnel)).status == 200
        for name in ("", "page.js", "page.css"):
            assert "frame-ancestors 'none'" in (await client.get(f"/{name}")).headers["Content-Security-Policy"]

    run_scenario(settings, tmp_path, scenario)


def test_a_busy_port_is_named(settings, capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        command = ["play", "--checkpoint", settings.checkpoint, "--port", str(busy.getsockname()[1])]
        assert "Choose another --port" in expect_failure(capsys, cli.main, command)


def test_every_action_gets_keys_of_its_own():
    bound = bind_actions(VPT.actions, ["ESC=KeyP"])
    keys = [key for action_keys in bound.values() for key in action_keys]
    assert len(set(keys)) == len(keys) and all(bound.values())
    expected = {"forward": ("ArrowUp", "KeyW"), "jump": ("Space",), "attack": ("Mouse0",), "hotbar.3": ("Digit3",)}
    assert expected.items() | {("ESC", ("KeyP",)), ("mouse_dy", ("MouseY",))} <= bound.items()
    pad = ActionSpace(("A",), (Axis("steer", "level"),))
    assert bind_actions(pad, ()) == {"A": ("KeyA",), "steer": ("KeyS", "KeyW")}
    for invalid_binding in ("B=KeyB", "A=MouseX", "steer=KeyA", "A=a"):
        with pytest.raises(UserError, match="--bind"):
            bind_actions(pad, [invalid_binding])
