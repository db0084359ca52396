"""What the modes with a DiT share: the outputs that loss terms read, and the flow-matching video loss."""

from dataclasses import dataclass

from torch import Tensor

from stateplay_models.dit.model import VideoDiT
from trainer.data.video_batches import VideoBatch
from trainer.objectives.base import Objective

PATCH_SIZE = 2  # latent pixels along each side of a DiT token


@dataclass(frozen=True)
class VideoOutputs:
    """The argument of a loss term. These field names are public: the functions of --extra_loss read them."""

    batch: VideoBatch
    prediction: Tensor  # [B, 48, f, H, W], float32: the predicted flow
    target: Tensor  # the same shape: noise minus clean latents
    latent_state: Tensor | None  # [B, f, M, C_s], float32; None if the model has no latent state


class VideoObjective(Objective):
    model: VideoDiT

    def make_noisy_latents(self, batch: VideoBatch) -> Tensor:
        """Return the DiT's input [B, 48, f, H, W], and record its sizes."""
        latents = add_noise(batch.input_latents, batch.noise, batch.sigma[:, None, :, None, None])

        clip_count, _, frame_count, height, width = latents.shape
        grid_height = height // PATCH_SIZE
        grid_width = width // PATCH_SIZE
        tokens_per_frame = grid_height * grid_width
        self.sizes |= {"f": frame_count, "tokens_per_frame": tokens_per_frame, "Lv": frame_count * tokens_per_frame}
        self.record_shapes(input_latents=batch.input_latents, latents=latents)
        self.shapes["patchified"] = (clip_count, self.model.dim, frame_count, grid_height, grid_width)
        return latents


def add_noise(clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
    """Interpolate linearly from `clean` at sigma 0 to `noise` at sigma 1."""
    return (1 - sigma) * clean.float() + sigma * noise


def compute_flow_target(batch: VideoBatch) -> Tensor:
    """Return the derivative of `add_noise` with respect to sigma, [B, 48, f, H, W]."""
    return batch.noise - batch.input_latents.float()


def compute_video_loss(outputs: VideoOutputs) -> Tensor:
    """Return each clip's weighted mean squared error of the flow, [B]."""
    squared_errors = (outputs.prediction - outputs.target).square()
    return compute_masked_mean(squared_errors.transpose(1, 2), outputs.batch)


def compute_masked_mean(errors: Tensor, batch: VideoBatch) -> Tensor:
    """Average `errors` [B, f, ...] over the latent frames in `batch.loss_mask`, with the timestep weights, to [B]."""
    frame_sums = errors.sum(tuple(range(2, errors.dim())))
    elements_per_frame = errors[0, 0].numel()
    element_counts = batch.loss_mask.sum(1) * elements_per_frame

    has_weight_per_frame = batch.loss_weight.dim() == 2
    if has_weight_per_frame:
        return (frame_sums * batch.loss_weight * batch.loss_mask).sum(1) / element_counts
    return (frame_sums * batch.loss_mask).sum(1) / element_counts * batch.loss_weight
