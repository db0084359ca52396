"""The `play` command, from its flags to a running server."""

import socket
from importlib.util import find_spec
from pathlib import Path

import torch
lazy from aiohttp import web

from cache.clip_names import format_clip_name, resolve_clips
from cache.format import VALIDATION
from cache.reader import ClipDataset
from cache.video.frames import read_image
from stateplay_models.errors import UserError
from trainer.data.split import select_evenly_spaced
from trainer.data.video_batches import require_state
from trainer.inference.starts import open_cached_starts
from trainer.inference.world_model import load_world_model
from trainer.play.bindings import bind_actions
from trainer.play.game import Game, StartOption
from trainer.play.settings import PlaySettings
from trainer.weights.build import read_world_model_metadata
from trainer.weights.metadata import CheckpointMetadata
from trainer.weights.policy import Policy, load_policy
lazy from trainer.play.server import HOST, Server

DEFAULT_CLIP_COUNT = 8


def play(settings: PlaySettings) -> None:
    if find_spec("aiohttp") is None:
        raise UserError('play needs aiohttp. Install it with: pip install ".[play]"')
    action_space = read_world_model_metadata(Path(settings.checkpoint)).spec.game.actions
    bindings = bind_actions(action_space, settings.bind)
    try:
        listener = socket.create_server((HOST, settings.port))
    except OSError as error:
        raise UserError(f"Port {settings.port} cannot be used ({error.strerror}). Choose another --port.") from error
    torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # a thread that shares a core with the browser stalls
    with listener:
        server = Server(open_game(settings), bindings, Path(settings.output))
        _, port = listener.getsockname()
        print(f"Play at http://{HOST}:{port}/ and stop with Ctrl-C.")
        print(f"From another machine, first run: ssh -L {port}:{HOST}:{port} THIS_MACHINE", flush=True)
        web.run_app(server.create_application(), sock=listener, print=None, access_log=None)


def open_game(settings: PlaySettings) -> Game:
    """Validate the inputs, then load the model and start the first episode."""
    checkpoint = Path(settings.checkpoint)
    metadata = read_world_model_metadata(checkpoint)
    policy = load_policy(Path(settings.policy), checkpoint) if settings.policy else None
    if settings.image:
        return _open_game_from_images(settings, settings.image, metadata, policy)
    return _open_game_from_clips(settings, metadata, policy)


def _open_game_from_images(
    settings: PlaySettings, paths: list[str], metadata: CheckpointMetadata, policy: Policy | None
) -> Game:
    if metadata.is_baseline:
        raise UserError("A baseline needs its first state, which --image does not provide. Start from --clip.")
    images = {path: read_image(Path(path), metadata.spec)[0] for path in paths}
    world = load_world_model(settings)
    options = [StartOption(world.create_start(image, seed=0), ["--image", path]) for path, image in images.items()]
    return Game(world, options, policy, settings.seed)


def _open_game_from_clips(settings: PlaySettings, metadata: CheckpointMetadata, policy: Policy | None) -> Game:
    try:
        cached_starts = open_cached_starts(metadata, settings.checkpoint, settings.cache)
    except UserError as error:
        raise UserError(f"{error} play also starts from --image FILE, with no cache.") from error
    clips = cached_starts.clips
    clip_indices = _choose_clips(settings, clips, needs_state=metadata.is_baseline)
    world = load_world_model(settings, clips, clip_indices)
    cache_flags = ["--cache", clips.location] if settings.cache else []
    options = []
    for index in clip_indices:
        record = clips.records[index]
        start = cached_starts.read_start(index, world.get_prompt_embeddings(record.prompt))
        options.append(StartOption(start, ["--clip", format_clip_name(record), *cache_flags]))
    return Game(world, options, policy, settings.seed)


def _choose_clips(settings: PlaySettings, clips: ClipDataset, needs_state: bool) -> list[int]:
    """Return the clips of --clip, or else a few others, from the validation split if it has any."""
    indices = resolve_clips(clips, settings.clip)
    if not indices:
        usable = [index for index, record in enumerate(clips.records) if record.has_state or not needs_state]
        validation = [index for index in usable if clips.records[index].split == VALIDATION]
        # If no clip is usable, the first one is chosen, so that `require_state` names what it lacks.
        indices = select_evenly_spaced(validation or usable or [0], DEFAULT_CLIP_COUNT)
    if needs_state:
        require_state(clips, indices)
    return indices
