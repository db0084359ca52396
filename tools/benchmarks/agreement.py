"""The `agreement` job: the errors of our optimized path and of DiffSynth, both against DiffSynth in float32."""

import torch
lazy import av

from benchmarks.inputs import PROMPT
from benchmarks.measurement import BenchmarkConfig
from cache.video.frames import fit_frames
from stateplay_models.backbones import open_backbone
from stateplay_models.devices import select_device
from trainer.inference.agreement import compare_dit, compare_latents


def measure_agreement(bench: BenchmarkConfig) -> dict[str, dict[str, float]]:
    """Return the relative errors of latents, predictions, all gradients together and the worst matrix's gradient."""
    torch.manual_seed(0)
    device = select_device()
    backbone = open_backbone(str(bench.backbone))
    with av.open(str(bench.get_recording_path(0))) as container:
        images = [torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
    frames = fit_frames(torch.stack(images), bench.height, bench.width, "crop")
    latents = backbone.load_encoder(device).encode(frames)
    text_dim = backbone.open_dit().text_embedding[0].in_features
    context = torch.randn(len(PROMPT), text_dim)

    errors = {"latents": compare_latents(backbone, frames, latents, device)}
    errors |= compare_dit(backbone, latents, context, device, gradients=True)
    return {
        quantity: {"ours": our_error, "peer": reference_error}
        for quantity, (our_error, reference_error) in errors.items()
    }
