import pytest
from recordings import draw_random_buttons, read_frame_number, write_recordings
from runs import build_cache
from small_models import CPU

from cache import open_cache
from stateplay_models.backbones.tiny import PixelDecoder
from trainer.evaluation.footage import count_latent_frames, decode_footage, plan_segments, read_footage
from trainer.inference.starts import CachedStarts


@pytest.mark.parametrize(("stride", "frame_count"), [(16, 49), (12, 49), (6, 49), (3, 49), (5, 17), (20, 17)])
def test_footage_is_the_recordings_frames_and_actions_at_any_stride(tmp_path, stride, frame_count):
    recordings = write_recordings(tmp_path / "videos", 1, 65)
    flags = {"num_frames": 17, "width": 32, "stride": stride, "val_fraction": 0}
    clips = open_cache(build_cache(recordings, tmp_path / "cache", "tiny", **flags))
    cached_starts = CachedStarts(clips, metadata=None)
    decoder = PixelDecoder(CPU)
    segments = plan_segments(clips, [0], range(len(clips)), windows=3)[0]
    footage = read_footage(cached_starts, segments, horizon=12)

    assert footage.actions[: frame_count - 1].tolist() == draw_random_buttons(65, [0, 0])[: frame_count - 1].tolist()
    assert footage.actions[frame_count - 1 :].isnan().all()
    for frames in (
        decode_footage(cached_starts, segments, decoder),
        decoder.decode(footage.latents[:, : 1 + count_latent_frames(segments)]),
    ):
        assert [read_frame_number(frame) for frame in frames[::4].numpy()] == list(range(0, frame_count, 4))
