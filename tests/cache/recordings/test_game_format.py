"""The keys of game.json, which caches and checkpoints also store."""

import json

from cache.game import Game, StateColumn
from stateplay_models.configs import Axis

GAME = Game(
    name="racer",
    buttons=("BOOST",),
    state=(StateColumn("speed", -5.0, 90.0, ("velocity",)),),
    prompt="A race.",
    stated_hold_window=2,
    axes=(Axis("dx", "delta", scale=40.0), Axis("dy", "delta"), Axis("wheel", "level", 0.0, 255.0, 128.0)),
    array_columns=("wheel", "dx", "dy", "BOOST"),
)
SERIALIZED_GAME = {
    "name": "racer",
    "buttons": ["BOOST"],
    "state": [{"name": "speed", "min": -5.0, "max": 90.0, "aliases": ["velocity"]}],
    "prompt": "A race.",
    "action_hold_window": 2,
    "axes": [
        {"name": "dx", "kind": "delta", "scale": 40.0},
        {"name": "dy", "kind": "delta"},
        {"name": "wheel", "kind": "level", "min": 0.0, "max": 255.0, "rest": 128.0},
    ],
    "array_columns": ["wheel", "dx", "dy", "BOOST"],
}


def test_every_field_has_a_fixed_key():
    assert json.dumps(GAME.to_json()) == json.dumps(SERIALIZED_GAME)
    assert Game.from_json(SERIALIZED_GAME) == GAME


def test_a_game_without_axes_has_only_the_keys_of_format_version_1():
    expected = {"name": "game", "buttons": ["A"], "state": [], "prompt": "", "action_hold_window": None}
    assert Game("game", ("A",)).to_json() == expected
