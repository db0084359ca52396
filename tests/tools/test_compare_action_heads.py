import json
import runpy
from pathlib import Path

import pytest

from cache.io.output_images import require_replaceable_image
from cache.runtime.flags import run_command
from stateplay_models.errors import UserError


@pytest.fixture(scope="module")
def tool():
    return runpy.run_path(str(Path(__file__).parents[2] / "tools/compare_action_heads.py"))


@pytest.mark.parametrize("seed", ["0", "1", "2"])
def test_regression_ends_between_the_routes_and_diffusion_takes_both(tool, tmp_path, capsys, seed):
    run_command(tool["Settings"], tool["main"], ["--json", "--seed", seed, "--output", str(tmp_path / "heads.png")])
    result = json.loads(capsys.readouterr().out)
    assert set(result) == {"regression_endpoint", "near_route", "left", "between", "right"}
    assert abs(result["regression_endpoint"]) < 0.1
    assert result["near_route"] >= 0.99
    assert result["left"] + result["between"] + result["right"] == 2000
    assert result["between"] <= 10
    assert 800 <= result["left"] <= 1200
    assert 800 <= result["right"] <= 1200
    assert (tmp_path / "heads.png").read_bytes().startswith(b"\x89PNG")
    require_replaceable_image(tmp_path / "heads.png")


def test_a_users_file_is_not_overwritten(tool, tmp_path):
    (tmp_path / "heads.png").write_text("notes")
    with pytest.raises(UserError, match=r"heads\.png exists"):
        tool["main"](tool["Settings"](output=tmp_path / "heads.png"))
