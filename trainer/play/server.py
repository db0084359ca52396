"""The HTTP server of the page. The page requests each chunk with its current input, so no input waits in a queue."""

import asyncio
import base64
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from aiohttp import web
from aiohttp.typedefs import Handler

from stateplay_models.errors import UserError
from trainer.play.bindings import Bindings
from trainer.play.game import Game

HOST = "127.0.0.1"
ALLOWED_HOSTS = (HOST, "localhost", "::1")  # with any port, since a tunnel may change it
MAX_REQUEST_BYTES = 2**16
STATIC_FILES = {  # by URL path: the file's name and its content type
    "/": ("page.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
STATIC_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}

JsonObject = dict[str, Any]


class Server:
    """Serves one episode. The tab that joined last controls it, so a reload continues and a second tab takes over."""

    def __init__(self, game: Game, bindings: Bindings, output_directory: Path) -> None:
        self._game = game
        self._bindings = bindings
        self._output_directory = output_directory
        self._player_token: str | None = None  # of the tab that controls the episode
        self._stepping_token: str | None = None  # of the tab whose step is running
        self._model_thread = ThreadPoolExecutor(1, "model")

    def create_application(self) -> web.Application:
        application = web.Application(middlewares=[_validate_request], client_max_size=MAX_REQUEST_BYTES)
        application.add_routes([web.get(path, _serve_static_file) for path in STATIC_FILES])
        application.router.add_post("/join", self._handle_join)
        application.router.add_post("/step", self._handle_step)
        application.router.add_post("/restart", self._handle_restart)
        application.router.add_post("/save", self._handle_save)
        return application

    async def _handle_join(self, request: web.Request) -> web.Response:
        game = self._game
        self._player_token = secrets.token_hex(16)
        session = {
            "player": self._player_token,
            "actions": self._describe_actions(),
            "fps": game.world.fps,
            "framesPerStep": game.world.frames_per_step,
            "hasPolicy": game.policy is not None,
            "thumbnails": _encode_base64(game.thumbnails),
        }
        return await self._run_on_model_thread(lambda: session | self._describe_episode())

    async def _handle_step(self, request: web.Request) -> web.Response:
        body = await self._read_player_request(request)
        token = body["player"]
        if self._stepping_token == token:
            raise web.HTTPTooManyRequests(text="A step is still running. Send the next input when it ends.")
        action = None if body.get("action") is None else self._parse_action(body["action"])

        def run_step() -> JsonObject:
            chunk = self._game.step(action)
            return {
                "frames": _encode_base64(chunk.jpeg_frames),
                "rows": chunk.actions.tolist(),
                "frameCount": self._game.frame_count,
            }

        self._stepping_token = token
        try:
            return await self._run_on_model_thread(run_step)
        finally:
            if self._stepping_token == token:  # another tab may have taken over meanwhile
                self._stepping_token = None

    async def _handle_restart(self, request: web.Request) -> web.Response:
        body = await self._read_player_request(request)
        start_index = body.get("startIndex")
        option_count = len(self._game.start_options)
        if type(start_index) is not int or not 0 <= start_index < option_count:
            raise UserError(f"startIndex must be an integer from 0 to {option_count - 1}.")

        def restart_episode() -> JsonObject:
            self._game.restart(start_index)
            return self._describe_episode()

        return await self._run_on_model_thread(restart_episode)

    async def _handle_save(self, request: web.Request) -> web.Response:
        await self._read_player_request(request)

        def save_episode() -> JsonObject:
            saved = self._game.save_episode(self._output_directory)
            message = f"Wrote {saved.video} and {saved.table}. To replay it:\n{saved.replay_command}"
            print(message, flush=True)
            return {"message": message}

        return await self._run_on_model_thread(save_episode)

    def _describe_actions(self) -> list[JsonObject]:
        """Return each action's name, keys and kind, and an axis's range."""
        axis_fields = {axis.name: vars(axis) for axis in self._game.world.spec.game.axes}
        return [
            {"name": name, "keys": keys, "kind": "button"} | axis_fields.get(name, {})
            for name, keys in self._bindings.items()
        ]

    def _describe_episode(self) -> JsonObject:
        game = self._game
        return {
            "frames": _encode_base64([game.last_jpeg_frame]),
            "frameCount": game.frame_count,
            "startIndex": game.start_index,
        }

    def _parse_action(self, values: Any) -> torch.Tensor:
        space = self._game.world.spec.game.actions
        is_number_list = isinstance(values, list) and all(type(value) in (int, float) for value in values)
        if not is_number_list or len(values) != space.size:
            raise UserError(f"action must be a list of {space.size} numbers.")
        space.validate_rows(np.array([values], float))
        return torch.tensor(values, dtype=torch.float32)

    async def _read_player_request(self, request: web.Request) -> JsonObject:
        """Return the request's body, if it has the token of the tab that controls the episode."""
        try:
            body = await request.json()
        except ValueError as error:
            raise UserError("The request is not JSON.") from error
        token = body.get("player") if isinstance(body, dict) else None
        if token is None or token != self._player_token:
            raise web.HTTPConflict(text="Another tab is playing.")
        return body

    async def _run_on_model_thread(self, handler: Callable[[], JsonObject]) -> web.Response:
        return web.json_response(await asyncio.get_running_loop().run_in_executor(self._model_thread, handler))


@web.middleware
async def _validate_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Reject requests from other sites, and turn a UserError or an OSError into status 400.

    Another site appears in the Origin header, or in Host after DNS rebinding, and its forms cannot send JSON.
    """
    expected_origin = f"http://{request.host}"
    origin = request.headers.get("Origin", expected_origin)
    if request.url.host not in ALLOWED_HOSTS or origin != expected_origin:
        raise web.HTTPForbidden(text=f"Only the page at {HOST} or localhost may use this server.")
    if request.method == "POST" and request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="Requests must be JSON.")
    try:
        return await handler(request)
    except (UserError, OSError) as error:
        raise web.HTTPBadRequest(text=str(error)) from error


async def _serve_static_file(request: web.Request) -> web.Response:
    name, content_type = STATIC_FILES[request.path]
    text = (files(__package__) / name).read_text("utf-8")
    return web.Response(text=text, content_type=content_type, headers=STATIC_HEADERS)


def _encode_base64(images: Sequence[bytes]) -> list[str]:
    return [base64.b64encode(image).decode() for image in images]
