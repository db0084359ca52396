"""The page, in Chromium. Without one on the PATH, this is skipped."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from recordings import write_numbered_video, write_rows
from runs import World, build_cache

from trainer import cli

CHROMIUM = shutil.which("chromium")
MARKUP = "<img src=x onerror=document.title=1>"
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture
def address(tmp_path):
    video, random = write_numbered_video(tmp_path / "x/a.mp4", 41), np.random.default_rng(0)
    rows = np.column_stack([random.integers(2, size=(41, 2)), random.normal(0, 9, 41), random.random(41)])
    write_rows(video.with_suffix(".csv"), ["LEFT", MARKUP, "mouse_dx", "pedal"], rows.tolist())
    axes = [{"name": "mouse_dx", "kind": "delta"}, {"name": "pedal", "kind": "level", "min": 0}]
    video.with_name("game.json").write_text(json.dumps({"buttons": ["LEFT", MARKUP], "axes": axes}))
    world = World(build_cache(video.parent, tmp_path / "cache", "tiny"))
    run = world.train("stage2", tmp_path / "run", cache=world.cache, use_transition_loss="false", chunk_frames=1)
    flags = ["--checkpoint", run / "step-3.safetensors", "--port", "0", "--output", tmp_path, "--clip", "0,1"]
    with subprocess.Popen(
        [sys.executable, "-m", "trainer", "play", *flags], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address_line = next(line for line in server.stdout if "http://" in line)
            yield re.search(r"http://\S+", address_line)[0]
        finally:
            server.terminate()


def test_keys_and_mouse_play_a_reload_goes_on_a_second_tab_takes_over_and_a_save_replays(address, tmp_path):
    def wait_for_frames(tab, count):
        target_count = int(tab.inner_text("#count")) + count
        while int(tab.inner_text("#count")) < target_count:
            expect(tab.locator("#count")).not_to_have_text(tab.inner_text("#count"), timeout=30_000)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        expect(page.locator("#status")).to_contain_text("Paused")
        assert page.locator("#actions td").nth(3).inner_text() == MARKUP and page.title() == "stateplay-trainer"
        page.click("#thumbnails button >> nth=1")
        expect(page.locator("#thumbnails button >> nth=1")).to_have_class("selected")
        before = page.locator("#screen").screenshot()

        page.keyboard.down("ArrowLeft")
        expect(page.locator("#actions tr >> nth=0")).to_have_class("active", timeout=30_000)
        assert page.locator("#screen").screenshot() != before
        page.keyboard.up("ArrowLeft")
        page.keyboard.press("j")
        page.mouse.move(100, 100)
        wait_for_frames(page, 12)
        page.mouse.move(300, 100, steps=5)
        page.keyboard.down("w")
        wait_for_frames(page, 24)

        page.reload()
        expect(page.locator("#status")).to_contain_text("Paused")
        played, second = int(page.inner_text("#count")), browser.new_page()
        second.goto(address)
        expect(second.locator("#count")).to_have_text(str(played))
        page.keyboard.press("ArrowLeft")
        expect(page.locator("#status")).to_contain_text("Another tab")
        second.click("#save")
        expect(second.locator("#message")).to_contain_text("To replay it", timeout=30_000)
        command = second.inner_text("#message").splitlines()[-1]
    assert not errors

    table = pd.read_csv(tmp_path / "play-1.actions.csv")
    assert len(table) == played - 1 and table.LEFT.iloc[0] == 1 == table.pedal.iloc[-1] and table.LEFT.iloc[-1] == 0
    assert 4 <= table[MARKUP].sum() <= 8 and table.mouse_dx.max() > 0 == table.mouse_dx.iloc[-1]
    assert f"{tmp_path}/x/a.mp4@8" in shlex.split(command)
    cli.main(shlex.split(command)[3:])
    assert (tmp_path / "play-1-replay.mp4").read_bytes() == (tmp_path / "play-1.mp4").read_bytes()
