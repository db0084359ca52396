import shutil
import weakref

import pytest
import torch
from recordings import write_recordings

from cache.io.input_file import InputFile
from cache.video.probe import probe_video
from cache.video.read import read_frames
from stateplay_models.backbones import open_backbone
from stateplay_models.backbones.wan import files as wan_files
from stateplay_models.backbones.wan.backbone import WanBackbone
from stateplay_models.errors import UserError

CPU = torch.device("cpu")


@pytest.fixture
def recordings(video_directory):
    return write_recordings(video_directory, 3, 9, prompts=["Ken wins.", "", "Ken wins."])


@pytest.fixture
def backbone_calls(monkeypatch):
    """The names of the backbone's costly methods, as they are called."""
    calls = []
    for name in ("compute_digest", "load_text_encoder", "load_encoder", "open_dit"):
        method = getattr(WanBackbone, name)
        monkeypatch.setattr(WanBackbone, name, lambda *a, n=name, m=method: calls.append(n) or m(*a))
    return calls


def test_the_cache_holds_what_the_backbone_computes(build, recordings, wan_directory):
    clips = build(recordings, "--backbone", wan_directory)
    backbone = open_backbone(clips.backbone_location)
    file = InputFile.from_path(recordings / "recording-001.mp4")
    frames = torch.stack([torch.from_numpy(frame) for frame in read_frames(file, probe_video(file), range(9))])
    assert torch.equal(clips[1]["input_latents"], backbone.load_encoder(CPU).encode(frames).half())
    assert torch.equal(clips[1]["clean_visual_tokens"], backbone.load_patch_embedding()(clips[1]["input_latents"]))
    encode = backbone.load_text_encoder(CPU)
    for prompt in ("", "Ken wins.", "A numbered game."):
        assert torch.equal(clips.read_prompt_embedding(prompt), encode(prompt).half())
    assert len(list(build.path.glob("prompts/*/"))) == 3


def test_the_text_encoder_is_freed_before_the_codec_loads(build, recordings, wan_directory, monkeypatch):
    load_text_encoder = WanBackbone.load_text_encoder
    load_encoder = WanBackbone.load_encoder
    encoders = []

    def load_and_track_encoder(*arguments):
        encoder = load_text_encoder(*arguments)
        encoders.append(weakref.ref(encoder))
        return encoder

    def assert_freed_and_load_encoder(*arguments):
        assert [encoder() for encoder in encoders] == [None]
        return load_encoder(*arguments)

    monkeypatch.setattr(WanBackbone, "load_text_encoder", load_and_track_encoder)
    monkeypatch.setattr(WanBackbone, "load_encoder", assert_freed_and_load_encoder)
    assert len(build(recordings, "--backbone", wan_directory)) == 3


def test_a_rerun_loads_only_the_model_that_it_needs(build, recordings, wan_directory, backbone_calls):
    clips = build(recordings, "--backbone", wan_directory, "--visual_tokens", "derived")
    backbone_calls.clear()
    build.run("--videos", recordings)
    build.run("--videos", recordings, "--visual_tokens", "stored")
    assert backbone_calls == []
    metadata = recordings / "metadata.csv"
    metadata.write_text(metadata.read_text().replace("Ken wins.", "Ryu wins.", 1))
    build.run("--videos", recordings)
    assert backbone_calls == ["load_text_encoder"] and "0 clips and 1 prompts" in build.output
    for chunk in build.path.glob("prompts/*/c.*"):
        chunk.write_bytes(chunk.read_bytes()[::-1])
    with pytest.raises(UserError, match="embedding of the prompt 'Ken wins"):
        clips.read_prompt_embedding("Ken wins.")
    build.run("--videos", recordings, "--verify")
    assert clips.read_prompt_embedding("Ken wins.").shape == (10, 32) and "load_encoder" not in backbone_calls


def test_weights_are_known_by_their_values(build, recordings, wan_directory, tmp_path):
    build(recordings, "--backbone", wan_directory)
    assert "built with --backbone wan2.2-ti2v-5b, not tiny" in build.expect_failure(recordings)
    copy = shutil.copytree(wan_directory, tmp_path / "copy")
    vae = torch.load(copy / wan_files.VAE, weights_only=True)
    torch.save(dict(reversed(vae.items())), copy / wan_files.VAE)
    assert build(recordings, "--backbone", copy).backbone_location == str(copy) and build.encoded_count == 0
    vae["encoder.conv1.bias"][0] += 1
    torch.save(vae, copy / wan_files.VAE)
    assert "weights whose vae has the digest" in build.expect_failure(recordings, "--backbone", copy)
