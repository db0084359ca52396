import shutil

import pytest
import torch
import xxhash
from diffsynth.core.loader.file import hash_state_dict_keys
from diffsynth.models.wan_video_text_encoder import HuggingfaceTokenizer, WanTextEncoder
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, processors

from stateplay_models import open_backbone
from stateplay_models.backbones.base import CACHED_PARTS
from stateplay_models.backbones.tiny import PixelDecoder, PixelEncoder
from stateplay_models.backbones.wan import files as wan_files
from stateplay_models.backbones.wan.modules import DiTSize, build_dit, build_text_encoder, build_vae, infer_dit_size
from stateplay_models.backbones.wan.vae import WanDecoder, WanEncoder
from stateplay_models.backbones.wan.vae_encoder import WholeClipEncoder
from stateplay_models.errors import UserError
from stateplay_models.weight_files import DIGEST_CHUNK_SIZE, compute_tensor_digest

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("build", "published"),
    [
        (lambda: build_dit(DiTSize()), "1f5ab7703c6fc803fdded85ff040c316"),
        (lambda: build_vae().model, "e1de6c02cdac79f8b739f4d3698cd216"),
        (build_text_encoder, "9c8818c2cbea55eca56c7b447df170da"),
    ],
)
def test_full_size_modules_have_the_published_key_hashes(build, published):
    with torch.device("meta"):
        assert hash_state_dict_keys(build().state_dict()) == published


def get_shapes(module):
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


def test_sizes_read_from_full_size_tensors_are_the_published_ones(tmp_path):
    with torch.device("meta"):
        assert infer_dit_size(get_shapes(build_dit(DiTSize())), tmp_path / "config.json") == DiTSize()
        shapes = get_shapes(build_text_encoder())
        assert get_shapes(build_text_encoder(shapes)) == shapes


@pytest.fixture
def frames():
    return torch.randint(256, (9, 32, 64, 3), dtype=torch.uint8)


@pytest.fixture
def encoder(wan_directory):
    encoder = open_backbone(str(wan_directory)).load_encoder(CPU)
    encoder.fast_encoder = WholeClipEncoder(encoder.vae, fused=False)
    return encoder


def encode_with_diffsynth(wan_directory, frames):
    vae = build_vae(8, 8)
    vae.model.load_state_dict(torch.load(wan_directory / wan_files.VAE))
    with torch.no_grad():
        return vae.encode([frames.permute(3, 0, 1, 2) / 127.5 - 1], "cpu")[0]


@pytest.mark.parametrize("fused", [False, True])
def test_the_whole_clip_encoder_matches_diffsynth(wan_directory, encoder, frames, fused):
    if fused:
        pytest.importorskip("triton")
        encoder.fast_encoder = WholeClipEncoder(encoder.vae, fused=True)
    torch.testing.assert_close(encoder.encode(frames), encode_with_diffsynth(wan_directory, frames), atol=1e-4, rtol=0)
    assert encoder.fast_encoder is not None


@pytest.mark.parametrize("name", ["tiny", "wan"])
def test_the_encoder_and_the_decoder_equal_those_of_the_full_vae(wan_directory, frames, name):
    backbone = open_backbone("tiny" if name == "tiny" else str(wan_directory))
    if name == "tiny":
        full_encoder = PixelEncoder(CPU)
        full_decoder = PixelDecoder(CPU)
    else:
        full_encoder = WanEncoder(backbone.open_vae(), CPU, torch.float32)
        full_decoder = WanDecoder(backbone.open_vae(), CPU, torch.float32)
    encoder = backbone.load_encoder(CPU)
    decoder = backbone.load_decoder(CPU)

    latents = encoder.encode(frames)
    assert latents.equal(full_encoder.encode(frames))
    last_latent = latents[:, -1:]
    assert encoder.encode_first_frame(last_latent, frames[-1]).equal(
        full_encoder.encode_first_frame(last_latent, frames[-1])
    )
    assert decoder.decode(latents).equal(full_decoder.decode(latents))
    assert decoder.open_stream()(latents).equal(full_decoder.open_stream()(latents))


def test_wans_encoder_and_decoder_each_hold_only_their_half_of_the_vae(wan_directory):
    backbone = open_backbone(str(wan_directory))
    assert not any(".decoder." in name for name in backbone.load_encoder(CPU).vae.state_dict())
    assert not any(".encoder." in name for name in backbone.load_decoder(CPU).vae.state_dict())


def test_the_vae_is_frozen(encoder):
    assert not any(parameter.requires_grad for parameter in encoder.vae.parameters())


def test_latent_frame_zero_is_the_first_frames_latent(encoder, frames):
    torch.testing.assert_close(encoder.encode(frames[:1]), encoder.encode(frames)[:, :1], atol=1e-5, rtol=0)


@pytest.mark.parametrize("failure", ["one latent frame is wrong", "not finite", "no memory"])
def test_a_failing_fast_encoder_falls_back_to_diffsynths(wan_directory, encoder, frames, failure, capsys):
    fast = encoder.fast_encoder

    def encode_incorrectly(video):
        if failure == "no memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        latents = fast(video)
        latents[:, -1] *= 1.06 if failure == "one latent frame is wrong" else torch.nan
        return latents

    encoder.fast_encoder = encode_incorrectly
    torch.testing.assert_close(encoder.encode(frames), encode_with_diffsynth(wan_directory, frames), atol=1e-4, rtol=0)
    assert encoder.fast_encoder is None
    assert "slower VAE encoder" in capsys.readouterr().err


def test_prompt_embeddings_are_diffsynths_without_the_padding(wan_directory):
    prompt = "Ken  throws\na fireball."
    tokenizer = HuggingfaceTokenizer(str(wan_directory / wan_files.TEXT_TOKENIZER), 512, "whitespace")
    ids, mask = tokenizer(prompt, return_mask=True, add_special_tokens=True)
    encoder = WanTextEncoder(tokenizer.vocab_size, 32, 32, 64, 2, 1).eval()
    encoder.load_state_dict(torch.load(wan_directory / wan_files.TEXT_ENCODER))
    actual = open_backbone(str(wan_directory)).load_text_encoder(CPU)(prompt)
    torch.testing.assert_close(actual, encoder(ids, mask)[0, : mask.sum()], atol=1e-4, rtol=0)


def test_clean_tokens_are_the_dits_patch_embedding(wan_directory):
    backbone = open_backbone(str(wan_directory))
    latents = torch.randn(2, 48, 3, 4, 6).half()
    expected = backbone.open_dit().patch_embedding(latents.float()).flatten(2).transpose(1, 2)
    torch.testing.assert_close(backbone.load_patch_embedding()(latents), expected.half())


def test_the_base_variable_finds_the_model_and_a_tokenizer_in_a_sibling_directory(wan_directory, tmp_path, monkeypatch):
    model = shutil.copytree(wan_directory, tmp_path / wan_files.REPOSITORY)
    (tmp_path / wan_files.TOKENIZER_REPOSITORY).mkdir()
    (model / "google").rename(tmp_path / wan_files.TOKENIZER_REPOSITORY / "google")
    monkeypatch.setenv(wan_files.BASE_VARIABLE, str(tmp_path))
    assert open_backbone().load_text_encoder(CPU)("hi").shape == (3, 32)


def test_wan_loads_as_diffsynth_downloads_it(wan_directory, tmp_path):
    model = shutil.copytree(wan_directory, tmp_path / wan_files.REPOSITORY)
    converted = tmp_path / wan_files.CONVERTED_REPOSITORY
    converted.mkdir(parents=True)
    for path in model.glob("*.pth"):
        save_file(torch.load(path), converted / path.with_suffix(".safetensors").name)
        path.unlink()
    for directory in (tmp_path, model):
        backbone = open_backbone(str(directory))
        assert all(
            backbone.compute_digest(part) == open_backbone(str(wan_directory)).compute_digest(part)
            for part in CACHED_PARTS
        )
        assert backbone.load_encoder(CPU) and backbone.load_text_encoder(CPU)("hi").shape == (3, 32)


@pytest.mark.parametrize(
    ("file", "layout"), [("transformer/config.json", "diffusers"), ("split_files/vae/x", "ComfyUI")]
)
def test_other_layouts_are_named(tmp_path, file, layout):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    with pytest.raises(UserError, match=f"{layout}'s layout.*hf download"):
        open_backbone(str(tmp_path)).compute_digest("vae")


def test_a_character_that_the_vocabulary_lacks_is_its_own_unknown_token(wan_directory, tmp_path):
    directory = shutil.copytree(wan_directory, tmp_path / "wan")
    umt5 = Tokenizer(models.Unigram([(piece, 0.0) for piece in ("<pad>", "</s>", "<s>", "<unk>", "a")], unk_id=3))
    umt5.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    umt5.save(str(directory / wan_files.VOCABULARY))
    (directory / wan_files.TEXT_TOKENIZER / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer"}')
    tokenize = open_backbone(str(directory)).tokenize
    assert tokenize("a🕹") == tokenize("a\ud83d") == [4, 3, 1]
    assert tokenize("a" * 600) == [4] * 511 + [1]


@pytest.mark.parametrize("failure", ["missing shard", "truncated shard", "extra tensor"])
def test_loading_is_strict(wan_directory, tmp_path, failure):
    directory = shutil.copytree(wan_directory, tmp_path / "wan")
    shard = directory / wan_files.DIT_SHARDS[2]
    if failure == "missing shard":
        shard.unlink()
    elif failure == "truncated shard":
        shard.write_bytes(shard.read_bytes()[:-100])
    else:
        save_file(load_file(wan_directory / shard.name) | {"img_emb.weight": torch.ones(1)}, shard)
    with pytest.raises(UserError, match=r"is missing|damaged|corrupt|img_emb.weight is unexpected"):
        open_backbone(str(directory)).open_dit()


def test_the_tiny_codec_keeps_every_fourth_frame_and_inverts():
    solid_frames = torch.randint(256, (9, 1, 1, 3), dtype=torch.uint8).expand(9, 32, 64, 3)
    encoder = open_backbone("tiny").load_encoder(CPU)
    latents = encoder.encode(solid_frames)
    assert latents.shape == (48, 3, 2, 4)
    torch.testing.assert_close(latents[::16, :, 0, 0].T, solid_frames[::4, 0, 0] / 255 * 4 - 2)
    decoded = open_backbone("tiny").load_decoder(CPU).decode(latents)
    assert decoded.shape == solid_frames.shape
    assert decoded[::4].equal(solid_frames[::4])


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 1), (3, DIGEST_CHUNK_SIZE - 1)])
def test_a_digest_is_of_the_float32_values_in_order_however_large(shape):
    tensor = torch.randn(shape).bfloat16()
    tensor = tensor.t() if shape else tensor
    values = xxhash.xxh3_128_hexdigest(tensor.float().numpy().tobytes())
    assert compute_tensor_digest([("w", tensor)]) == xxhash.xxh3_128_hexdigest(
        f"w{tuple(tensor.shape)}{values}".encode()
    )


def test_a_long_prompt_is_truncated_as_diffsynth_truncates_it_and_is_named(wan_directory, capsys):
    backbone = open_backbone(str(wan_directory))
    reference = HuggingfaceTokenizer(str(wan_directory / "google/umt5-xxl"), 512, "whitespace")
    longest_prompt = "Start".ljust(511, "x")  # one token a character, and one for the end
    assert len(backbone.tokenize(longest_prompt)) == 512
    assert not capsys.readouterr().err

    for ending in ("red", "blue"):
        assert backbone.tokenize(longest_prompt + ending) == reference(longest_prompt + ending)[0].tolist()
        message = capsys.readouterr().err
        assert "starts with 'Startxx" in message
        assert f"truncated before '{ending}'" in message
