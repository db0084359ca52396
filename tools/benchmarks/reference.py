"""The DiffSynth reference, with StatePlay's settings.

Those are eager execution, bfloat16, every block checkpointed, torch's AdamW and four loader workers.
"""

import gc
import multiprocessing
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import pandas as pd
import torch
from diffsynth.core import UnifiedDataset
from diffsynth.diffusion.loss import FlowMatchSFTLoss
from diffsynth.models.wan_video_text_encoder import HuggingfaceTokenizer, WanTextEncoder
from diffsynth.pipelines.wan_video import WanVideoPipeline, WanVideoUnit_PromptEmbedder
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.inputs import PROMPT
from benchmarks.measurement import (
    WARM_UP_STEPS,
    BenchmarkConfig,
    Measurement,
    compute_mean_interval,
    compute_median_interval,
    get_synchronized_time,
    read_and_reset_peak_gib,
)
from stateplay_models.backbones import open_backbone
from stateplay_models.backbones.wan.backbone import WanBackbone
from stateplay_models.backbones.wan.files import VOCABULARY, WanFiles
from stateplay_models.configs import TEXT_TOKENS
from stateplay_models.devices import get_compute_dtype, select_device

WORKER_COUNT = 4
TRAINING_STEP_COUNT = WARM_UP_STEPS + 5
INFERENCE_STEP_COUNT = WARM_UP_STEPS + 3
CACHED_CLIP_COUNT = 4 * WORKER_COUNT
GUIDED_PASS_COUNT = 2  # with the prompt, and with the negative prompt
CELLS_PER_TOKEN = 4  # a patch is 2 × 2 latent cells
CPU_TEXT_ENCODER_SIZES = {"vocab": 128, "dim_attn": 64, "dim_ffn": 128, "num_layers": 2}
MODEL_INPUT_NAMES = ("latents", "input_latents", "first_frame_latents", "fuse_vae_embedding_in_latents", "context")

Sample = dict[str, Any]


def measure_references(bench: BenchmarkConfig, names: list[str]) -> dict[str, Measurement | str]:
    """Return the result of `DiffSynthReference.measure_NAME` for each name, or its error message if it fails."""
    reference = DiffSynthReference(bench)
    results: dict[str, Measurement | str] = {}
    compiled_last = sorted(names, key=lambda name: name == "step_compiled")  # compilation cannot be undone
    for name in compiled_last:
        reference.free_memory()
        read_and_reset_peak_gib()
        try:
            measurement = getattr(reference, f"measure_{name}")()
            results[name] = replace(measurement, peak_gib=read_and_reset_peak_gib())
        except Exception as error:
            traceback.print_exc()
            results[name] = repr(error)
    return results


class DiffSynthReference:
    """DiffSynth trains on one clip at a time, so its results are at batch size 1, whatever `bench.batch_size` is."""

    def __init__(self, bench: BenchmarkConfig) -> None:
        self.bench = bench
        self.device = select_device()
        self.dtype = get_compute_dtype(self.device)
        backbone = open_backbone(str(bench.backbone))
        assert isinstance(backbone, WanBackbone)
        self.pipeline = WanVideoPipeline(self.device, self.dtype)
        self.pipeline.scheduler.set_timesteps(1000, training=True)
        self.pipeline.vae = backbone.open_vae().to(self.device, self.dtype)
        self.pipeline.dit = backbone.open_dit().to(self.device, self.dtype)
        self.text_dim = self.pipeline.dit.text_embedding[0].in_features

    @torch.no_grad()
    def measure_vae(self) -> Measurement:
        """Time the encoding of one clip that is already on the device."""
        shape = (1, 3, self.bench.frames, self.bench.height, self.bench.width)
        video = torch.rand(shape, device=self.device, dtype=self.dtype) * 2 - 1
        with FlopCounterMode(display=False) as counter:
            self.pipeline.vae.single_encode(video, self.device)
        end_times = []
        for _ in range(INFERENCE_STEP_COUNT):
            self.pipeline.vae.single_encode(video, self.device)
            end_times.append(get_synchronized_time())
        return Measurement(compute_median_interval(end_times), flops=counter.get_total_flops())

    @torch.no_grad()
    def measure_build_cache(self) -> Measurement:
        """Time loading, encoding and saving a clip. T5 is omitted, since we run it once for each distinct prompt."""
        end_times = []
        clips = _iterate_dataset(self._open_video_dataset())
        for index, clip in enumerate(islice(clips, CACHED_CLIP_COUNT)):
            sample = self._encode_clip(clip, with_text=False)
            torch.save(sample, self.bench.directory / f"reference-{index % 2}.pth")
            end_times.append(get_synchronized_time())
        return Measurement(compute_mean_interval(end_times))

    def measure_step(self) -> Measurement:
        """Time a training step on cached latents."""
        cache_directory = self.bench.directory / "reference-cache"
        cache_directory.mkdir(exist_ok=True)
        torch.save(self._model_inputs, cache_directory / "0.pth")
        dataset = UnifiedDataset(str(cache_directory), repeat=TRAINING_STEP_COUNT)
        return self._time_training(_iterate_dataset(dataset))

    def measure_step_compiled(self) -> Measurement:
        for block in self.pipeline.dit.blocks:
            block.compile()
        return self.measure_step()

    def measure_step_from_video(self) -> Measurement:
        """Time a training step that also runs the VAE and T5, as StatePlay's does."""
        vocabulary_directory = WanFiles(self.bench.backbone).find(VOCABULARY).parent
        self.pipeline.tokenizer = HuggingfaceTokenizer(str(vocabulary_directory), TEXT_TOKENS, "whitespace")
        self.pipeline.text_encoder = self._create_random_text_encoder()
        clips = _iterate_dataset(self._open_video_dataset())
        return self._time_training(self._encode_clip(clip, with_text=True) for clip in clips)

    @torch.no_grad()
    def measure_sample(self) -> Measurement:
        """Time a solver step with guidance."""
        inputs = self._model_inputs
        timestep = torch.tensor([640.0], device=self.device, dtype=self.dtype)
        end_times = []
        for _ in range(INFERENCE_STEP_COUNT):
            for _ in range(GUIDED_PASS_COUNT):
                self.pipeline.model_fn(dit=self.pipeline.dit, **inputs, timestep=timestep)
            end_times.append(get_synchronized_time())
        flops = self._count_block_flops(linear_factor=GUIDED_PASS_COUNT, attention_factor=GUIDED_PASS_COUNT)
        return Measurement(compute_median_interval(end_times), flops=flops)

    def measure_save(self) -> Measurement:
        """Time saving the weights. DiffSynth saves no optimizer state, and its training waits for the file."""
        path = self.bench.directory / "reference.safetensors"
        start_time = time.time()
        save_file(self.pipeline.dit.state_dict(), path)
        seconds = time.time() - start_time
        path.unlink()
        return Measurement(seconds)

    def free_memory(self) -> None:
        """Free what the last measurement allocated, even if it failed, so that the next one's peak excludes it."""
        self.pipeline.text_encoder = None
        self.pipeline.dit.zero_grad()
        self.pipeline.vae.model.clear_cache()
        gc.collect()

    def _time_training(self, samples: Iterable[Sample]) -> Measurement:
        optimizer = torch.optim.AdamW(self.pipeline.dit.parameters(), lr=5e-5, weight_decay=0.01)
        end_times = []
        for sample in islice(samples, TRAINING_STEP_COUNT):
            inputs = {name: x.to(self.device) if torch.is_tensor(x) else x for name, x in sample.items()}
            FlowMatchSFTLoss(self.pipeline, **inputs, use_gradient_checkpointing=True).backward()
            optimizer.step()
            optimizer.zero_grad()
            end_times.append(get_synchronized_time())
        # The backward pass costs 2 forward passes of a linear layer, and 2.5 of an attention.
        flops = self._count_block_flops(linear_factor=3, attention_factor=3.5)
        return Measurement(compute_median_interval(end_times), flops=flops)

    def _count_block_flops(self, linear_factor: float, attention_factor: float) -> float:
        """Count the FLOPs of all blocks, with the forward passes of linear layers and attention weighted by factors."""
        dit = self.pipeline.dit
        token_count = self._model_inputs["latents"][0, 0].numel() // CELLS_PER_TOKEN
        # A video token passes six attention projections and the FFN, and a text token two projections.
        video_multiplications = token_count * dit.dim * (6 * dit.dim + 2 * dit.blocks[0].ffn_dim)
        text_multiplications = TEXT_TOKENS * dit.dim * 2 * dit.dim
        linear_flops = 2 * (video_multiplications + text_multiplications)
        attention_flops = 4 * dit.dim * token_count * (token_count + TEXT_TOKENS)
        return len(dit.blocks) * (linear_factor * linear_flops + attention_factor * attention_flops)

    def _create_random_text_encoder(self) -> WanTextEncoder:
        sizes = {} if self.device.type == "cuda" else CPU_TEXT_ENCODER_SIZES
        with torch.device("meta"):
            encoder = WanTextEncoder(dim=self.text_dim, **sizes).to(self.dtype)
        encoder.to_empty(device=self.device).requires_grad_(False).eval()
        for parameter in encoder.parameters():
            parameter.normal_(std=0.02)
        return encoder

    def _encode_clip(self, clip: Sample, with_text: bool) -> Sample:
        """Run the pipeline's preprocessing units, and return the model's inputs."""
        video = clip["video"]
        shared_inputs = {
            "input_video": video,
            "input_image": video[0],
            "num_frames": len(video),
            "height": self.bench.height,
            "width": self.bench.width,
            "tiled": False,
            "cfg_scale": 1,
            "cfg_merge": False,
            "rand_device": self.device,
        }
        prompt_inputs: Sample = {"prompt": PROMPT}
        for unit in self.pipeline.units:
            if with_text or not isinstance(unit, WanVideoUnit_PromptEmbedder):
                shared_inputs, prompt_inputs, _ = self.pipeline.unit_runner(
                    unit, self.pipeline, shared_inputs, prompt_inputs, {}
                )
        return {name: value for name, value in (shared_inputs | prompt_inputs).items() if name in MODEL_INPUT_NAMES}

    @cached_property
    def _model_inputs(self) -> Sample:
        """The first clip's latents, with a random text context."""
        with torch.no_grad():
            inputs = self._encode_clip(self._open_video_dataset()[0], with_text=False)
        context = torch.randn(1, TEXT_TOKENS, self.text_dim, device=self.device, dtype=self.dtype)
        return inputs | {"context": context}

    def _open_video_dataset(self) -> UnifiedDataset:
        bench = self.bench
        metadata_path = bench.directory / "reference-metadata.csv"
        video_names = sorted(path.name for path in bench.recordings.glob("*.mp4"))
        pd.DataFrame({"video": video_names}).to_csv(metadata_path)
        operator = UnifiedDataset.default_video_operator(
            str(bench.recordings), height=bench.height, width=bench.width, num_frames=bench.frames
        )
        return UnifiedDataset(
            str(bench.recordings), str(metadata_path), repeat=4, data_file_keys=("video",), main_data_operator=operator
        )


def _iterate_dataset(dataset: UnifiedDataset) -> Iterator[Sample]:
    # DiffSynth's data sets contain lambdas, so their workers must be forked. Windows cannot fork, and has no workers.
    worker_options: dict[str, Any] = {}
    if "fork" in multiprocessing.get_all_start_methods():
        worker_options = {"num_workers": WORKER_COUNT, "multiprocessing_context": "fork"}
    return iter(DataLoader(dataset, batch_size=None, collate_fn=lambda sample: sample, **worker_options))
