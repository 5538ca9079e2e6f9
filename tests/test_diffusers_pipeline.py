import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from emu_gen import EmuError, EmuPipeline, InputError, Request
from emu_gen.pipeline import Done, Picture
from tests.photos import box_mask, changed, photo

SMALL = {"height": 32, "width": 48, "max_text_tokens": 0}


@pytest.fixture(scope="module")
def pipe(tiny):
    return EmuPipeline.from_pretrained(tiny, device="cpu")


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_it_gives_what_the_plain_pipeline_gives(pipe):
    output = pipe("a", negative_prompt="b", guidance_scale=2, generator=seeded(7), **SMALL)
    request = Request("a", negative_prompt="b", guidance=2, seed=7, size="48x32", max_text_tokens=0)
    result = pipe.pipeline.generate(request)
    assert isinstance(pipe, DiffusionPipeline) and "EmuPipeline" in repr(pipe)
    assert (output.tokens, output.segments) == ([result.tokens], [result.segments])
    assert output.images[0].tobytes() == result.images[0].tobytes()


def test_lists_of_prompts_and_generators(pipe):
    output = pipe(["a", "b"], num_images_per_prompt=2, generator=seeded(7), **SMALL)
    made = [(result.request.prompt, result.request.seed) for result in output.results]
    assert made == [("a", 7), ("a", 8), ("b", 9), ("b", 10)]
    assert (
        pipe(["b", "a"], generator=[seeded(9), seeded(8)], **SMALL).tokens == output.tokens[2:0:-1]
    )


def test_it_takes_a_logits_processor(pipe):
    output = pipe("a", seed=1, logits_processor=lambda c, u, places: c, **SMALL)
    unguided, guided = (pipe("a", seed=1, guidance_scale=scale, **SMALL) for scale in (1, None))
    assert output.tokens == unguided.tokens != guided.tokens


def test_a_generator_advances(pipe):
    def twice(generator):
        return [pipe("a", generator=generator, **SMALL).tokens for _ in range(2)]

    first, second = twice(seeded(1))
    assert first != second and twice(seeded(1)) == [first, second]


def test_references_for_all_prompts_or_for_each(pipe, caplog):
    wide, tall = Image.new("RGB", (40, 10)), Image.new("RGB", (10, 40))
    options = {"area": 1024, "max_text_tokens": 0}
    assert [i.size for i in pipe(["a", "b"], [wide, tall], **options).images] == [(64, 16)] * 2
    assert caplog.text.count("image=[[a], [b]]") == 1
    each = pipe(["a", "b"], [[wide], [tall]], **options)
    assert [image.size for image in each.images] == [(64, 16), (16, 64)]
    assert caplog.text.count("image=[[a], [b]]") == 1


def test_arrays_and_tensors_are_references(pipe):
    levels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), dtype=np.uint8)
    tensor = torch.from_numpy(levels / 255).permute(2, 0, 1)

    def codes(image):
        [result] = pipe("a", image, area=32 * 48, embed_references=True, **SMALL).results
        return result.settings[0].references

    expected = codes(Image.fromarray(levels))
    for image in (levels, levels[None] / 255, tensor, [tensor[None] * 2 - 1]):
        assert codes(image) == expected
    assert codes(torch.stack([tensor] * 2)) == expected * 2


def test_guidance_of_1_or_less_is_no_guidance(pipe):
    def tokens(prompt, scale):
        return pipe(prompt, guidance_scale=scale, seed=1, **SMALL).tokens

    assert tokens("a", 0) == tokens("a", 0.5) == tokens("a", 1) != tokens("a", 5)


def test_torchs_global_seed_fixes_the_picture(pipe):
    def twice():
        torch.manual_seed(0)
        return [pipe("a", **SMALL).tokens for _ in range(2)]

    first, second = twice()
    assert first != second and twice() == [first, second]


def test_what_means_nothing_here_gets_a_note(tiny, caplog):
    pipe = EmuPipeline.from_pretrained(tiny, use_safetensors=True, token=None, device="cpu")
    pipe.enable_model_cpu_offload()
    assert len(pipe("a", num_inference_steps=30, **SMALL).images) == 1
    for name in ("use_safetensors", "enable_model_cpu_offload", "num_inference_steps"):
        assert f"{name} has no effect" in caplog.text


def test_the_arguments_of_flux_and_qwen_scripts(pipe, caplog):
    usual = {"latents": None, "joint_attention_kwargs": None, "clip_skip": 2, "prompt_2": "b"}
    [result] = pipe("a", true_cfg_scale=4, guidance_scale=1, **usual, **SMALL).results
    assert result.request.guidance == 4 and pipe.to(torch_dtype=torch.float32) is pipe
    for name in ("guidance_scale", "clip_skip", "prompt_2"):
        assert f"{name} has no effect" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"guidance": 2, "guidance_scale": 3}, "guidance_scale sets this already"),
        ({"size": "64x64"}, "height sets this already"),
        ({"latents": torch.zeros(1)}, "latents: Emu3.5 is not a diffusion model"),
        ({"cross_attention_kwargs": {"scale": 0.5}}, "with set_adapters"),
        ({"generator": 3}, "must be a torch.Generator"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(pipe, arguments, message):
    with pytest.raises(InputError, match=message):
        pipe("a", **SMALL, **arguments)


def test_a_second_thread_waits_and_the_same_thread_is_refused(pipe):
    expected, calling = pipe("b", seed=2, **SMALL).tokens, threading.Event()

    def second():
        calling.set()
        return pipe("b", seed=2, **SMALL).tokens

    events = pipe.stream("a", window=1, **SMALL)
    next(events)
    with pytest.raises(EmuError, match="busy"):
        pipe("a", **SMALL)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(second)
        calling.wait()
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        assert isinstance(list(events)[-1], Done)
        assert waiting.result() == expected


def test_output_types(pipe):
    [picture], array, tensor = (
        pipe("a", seed=1, output_type=kind, **SMALL).images for kind in ("pil", "np", "pt")
    )
    assert np.array_equal((array * 255).round(), np.asarray(picture)[None])
    assert np.array_equal(tensor.permute(0, 2, 3, 1).numpy(), array)
    assert pipe("a", return_dict=False, **SMALL)[0][0].size == (48, 32)


def test_the_callback_sees_each_row_and_can_interrupt(pipe):
    calls = []
    pipe("a", window=1, callback_on_step_end=lambda *call: calls.append(call[1:3]), **SMALL)
    assert calls == [(0, 1), (1, 0)]
    for name in ("interrupt", "_interrupt"):
        stop = lambda pipe, *_, name=name: setattr(pipe, name, True)  # noqa: E731
        assert pipe("a", window=1, callback_on_step_end=stop, **SMALL).images == []
        assert pipe.interrupt
        assert len(pipe("a", **SMALL).images) == 1


def test_streaming(pipe):
    assert [type(event) for event in pipe.stream("a", **SMALL)][-2:] == [Picture, Done]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"height": 32}, "both height and width"),
        ({"latent_size": 30}, "unknown option 'latent_size'"),
        ({"guidance_scale": "high"}, "^guidance_scale: must be"),
        ({"image": torch.zeros(32, 48, 3)}, r"shape \[C, H, W\].*not \[32, 48, 3\]"),
        ({"image": np.full((32, 48, 3), 255.0)}, "floats from 0 to 1, not float64 from 255"),
        ({"image": np.full((32, 48, 3), np.nan)}, "floats from 0 to 1"),
        ({"output_type": "latent"}, "pil, np, pt"),
        ({"generator": [seeded(1)] * 2}, "generator has 2 items"),
    ],
)
def test_bad_arguments_are_refused(pipe, arguments, message):
    with pytest.raises(InputError, match=message):
        pipe("a", **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_saving_and_loading_twice_over(tiny, tmp_path, quantize):
    pipe = EmuPipeline.from_pretrained(tiny, quantize=quantize, device="cpu")
    expected = pipe("a", seed=1, **SMALL).tokens
    for name in ("first", "second"):
        pipe.save_pretrained(tmp_path / name)
        pipe = EmuPipeline.from_pretrained(tmp_path / name, device="cpu")
        assert pipe("a", seed=1, **SMALL).tokens == expected


def test_to(tiny):
    pipe = EmuPipeline.from_pretrained(tiny, torch_dtype=torch.float32, device="cpu")
    loaded = pipe.pipeline
    assert pipe.to("cpu") is pipe and pipe.pipeline is loaded
    assert pipe.to(torch.bfloat16).pipeline.engine.runner.placement.dtype == torch.bfloat16
    with pytest.raises(InputError):
        pipe.to("cuda:99")
    assert len(pipe("a", **SMALL).images) == 1


def test_a_mask_image_in_each_form_that_diffusers_takes(pipe):
    source, mask = photo(75, 50), box_mask((75, 50), (5, 5, 30, 25))
    options = {"area": "48x32", "seed": 1, "max_text_tokens": 0, "height": 50, "width": 75}
    [expected] = pipe("a", source, mask_image=mask, **options).images
    assert not changed(expected, source)[np.asarray(mask) == 0].any()
    array = np.asarray(mask, np.float32) / 255
    tensor = torch.from_numpy(array)
    for form in (array, array > 0, array[None], tensor, tensor[None], tensor[None, None], [mask]):
        assert not changed(pipe("a", source, mask_image=form, **options).images[0], expected).any()

    pair = torch.stack([tensor, 1 - tensor])
    first, second = pipe(["a", "a"], source, mask_image=pair, **options).images
    assert not changed(first, expected).any() and not changed(second, source)[array > 0].any()
    with pytest.raises(InputError, match="mask_image has 2 items, and 1 are needed"):
        pipe("a", source, mask_image=pair, **options)


@pytest.mark.slow
def test_importing_it_downloads_no_kernel(monkeypatch):
    """bitsandbytes asks for one on import, on a CPU with AVX-512's bfloat16."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # so that an attempt is refused, with a warning
    script = "from emu_gen import EmuPipeline"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "kernels-community" not in done.stderr, done.stderr


def test_a_mask_of_0_and_1_and_a_painted_one(pipe):
    source, inside = photo(48, 32), np.zeros((32, 48), np.uint8)
    inside[4:12, 8:20] = 1
    strokes = np.stack([255 * inside, 0 * inside, 0 * inside, 255 * inside], axis=2)
    options = {"area": 48 * 32, "seed": 1, "max_text_tokens": 0}
    with pytest.raises(InputError, match='mask_mode="painted"'):
        pipe("a", source, mask_image=strokes, **options)
    for mask, mode in ((inside, None), (torch.from_numpy(inside), None), (strokes, "painted")):
        [image] = pipe("a", source, mask_image=mask, mask_mode=mode, **options).images
        assert Image.fromarray(changed(image, source)).getbbox() == (8, 4, 20, 12)


WEIGHTS = {f"layer{n}.lora_A.weight": torch.ones(8, 64) for n in range(9)}
PICTURE = Image.new("RGB", (16, 16))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda pipe: pipe.load_lora_weights(WEIGHTS), "a state dict"),
        (lambda pipe: pipe.load_lora_weights([*WEIGHTS.values()]), "a hub id or a folder"),
        (lambda pipe: pipe.set_adapters([WEIGHTS]), "adapter_names"),
        (lambda pipe: pipe.from_pretrained(WEIGHTS), "a hub id or a folder"),
        (lambda pipe: pipe(torch.ones(9, 99)), "the prompt must be text"),
        (lambda pipe: pipe("a", {"image": PICTURE}), "not dict"),
        (lambda pipe: pipe.pipeline.score([PICTURE], "a"), "picture: .* not list"),
        (lambda pipe: pipe.pipeline.score(np.zeros((9, 9, 3)), "a"), "picture: .* not ndarray"),
        (lambda pipe: pipe.pipeline.score(PICTURE, ["a"]), "the prompt must be text"),
    ],
)
def test_an_argument_of_the_wrong_kind_gets_one_short_line(pipe, call, cause):
    with pytest.raises(InputError, match=cause) as caught:
        call(pipe)
    assert len(str(caught.value)) < 160 and "\n" not in str(caught.value)


def test_a_lag_is_an_option(pipe):
    square = SMALL | {"height": 96, "width": 96, "seed": 2}
    plain, wide, short = (pipe("a", lag=lag, **square).tokens for lag in ("off", 6, 1))
    assert plain == wide != short


def test_padding_mask_crop_and_a_source_with_alpha(pipe):
    source, mask = photo(150, 100).convert("RGBA"), box_mask((150, 100), (60, 30, 90, 60))
    source.putpixel((0, 0), (0, 0, 0, 0))
    options = {"mask_image": mask, "area": "32x32", "seed": 1, "max_text_tokens": 0}
    output = pipe("a", source, padding_mask_crop=5, output_type="np", **options)
    assert "the 40×40 pixels from x=55, y=25" in output.results[0].notes[0]
    assert output.images.shape == (1, 100, 150, 3) and (output.images[0, 0, 0] == 1).all()
    assert pipe("a", source, padding_mask_crop=None, **options).images[0].mode == "RGBA"
