"""`dvdp.fuse`, against the stock models in float64."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dvdp
import dvdp_kernels as dk
from dvdp.fusion import graph_key
from dvdp_kernels.ops import convolution

diffusers = pytest.importorskip("diffusers")
from diffusers.models import attention_processor as processors  # noqa: E402
from diffusers.models.resnet import ResnetBlock2D  # noqa: E402

SMALL = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
PLAIN = SMALL | {
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
}
TEXT = SMALL | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
TEXT |= {"cross_attention_dim": 16, "attention_head_dim": 2}
TEXT_UNET = TEXT | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
CODER = SMALL | {"down_block_types": ("DownEncoderBlock2D",) * 2, "sample_size": 8}
CODER |= {"up_block_types": ("UpDecoderBlock2D",) * 2}
XL = {"use_linear_projection": True, "addition_embed_type": "text_time"}
XL |= {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 32}
ADM = {"resnet_time_scale_shift": "scale_shift", "mid_block_scale_factor": 1.5}
ADM |= {"downsample_type": "resnet", "upsample_type": "resnet"}
ADM |= {"down_block_types": ("AttnDownBlock2D",) * 2, "up_block_types": ("AttnUpBlock2D",) * 2}
SKIPS = {"down_block_types": ("SkipDownBlock2D", "AttnSkipDownBlock2D")}
SKIPS |= {"block_out_channels": (32, 32), "norm_num_groups": 8}
SKIPS |= {"up_block_types": ("AttnSkipUpBlock2D", "SkipUpBlock2D")}
MODELS = {
    "ddpm": ("UNet2DModel", PLAIN | {"downsample_padding": 0, "attention_head_dim": None}),
    "adm": ("UNet2DModel", PLAIN | ADM),
    "odd": ("UNet2DModel", PLAIN | {"block_out_channels": (12, 20), "attention_head_dim": 5}),
    "mish": ("UNet2DModel", PLAIN | {"act_fn": "mish"}),
    "ncsn": ("UNet2DModel", PLAIN | SKIPS | {"time_embedding_type": "fourier"}),
    "sd": ("UNet2DConditionModel", TEXT_UNET),
    "xl": ("UNet2DConditionModel", TEXT_UNET | XL),
    "control": ("ControlNetModel", TEXT | {"conditioning_embedding_out_channels": (16, 16)}),
    "kl": ("AutoencoderKL", CODER),
    "vq": ("VQModel", CODER),
    "movq": ("VQModel", CODER | {"norm_type": "spatial", "block_out_channels": (32, 32)}),
}


def build(name):
    kind, config = MODELS[name]
    torch.manual_seed(0)
    model = getattr(diffusers, kind)(**config).eval()
    for parameter in model.parameters():  # Norms start at one, and ControlNet's outputs at zero.
        parameter.data.add_(0.05 * torch.randn_like(parameter))
    return model


def call(model, dtype=torch.float32, side=(8, 12), device="cpu"):
    generator = torch.Generator().manual_seed(1)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    x, t = draw(2, model.config.in_channels, *side), torch.tensor([3, 700])
    t = t.to(x.device)
    if isinstance(model, diffusers.UNet2DModel):
        return model(x, t).sample
    if isinstance(model, diffusers.AutoencoderKL):
        return model(x).sample
    if isinstance(model, diffusers.VQModel):
        return model.decode(model.encode(x).latents, force_not_quantize=True).sample
    if isinstance(model, diffusers.ControlNetModel):
        down, middle = model(x, t, draw(2, 7, 16), draw(2, 3, 16, 24), return_dict=False)
        return torch.cat([part.flatten() for part in (*down, middle)])
    added = {"text_embeds": draw(2, 8), "time_ids": draw(2, 6)}
    return model(x, t, draw(2, 7, 16), added_cond_kwargs=added).sample


def with_gradients(model, dtype=torch.float32, **options):
    y = call(model, dtype, **options)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y.dtype)
    trained = [p for p in model.parameters() if p.requires_grad]
    grads = torch.autograd.grad(y, trained, grad, materialize_grads=True)
    return y.detach(), torch.cat([g.flatten() for g in grads])


def error(found, exact):
    return float((found.double() - exact.double()).norm() / exact.double().norm())


def assert_same(fused, stock, **options):
    pairs = zip(with_gradients(fused, **options), with_gradients(stock, **options), strict=True)
    assert all(error(*pair) < 2e-5 for pair in pairs)
    with torch.no_grad():
        assert error(call(fused, **options), call(stock, **options)) < 2e-5


@pytest.fixture
def torch_calls(monkeypatch):
    """The names of torch's functions that ran, of those that fusing should spare."""
    names = []
    for name in ("group_norm", "interpolate", "scaled_dot_product_attention"):
        function = getattr(F, name)

        def spy(*args, name=name, function=function, **kwargs):
            names.append(name)
            return function(*args, **kwargs)

        monkeypatch.setattr(F, name, spy)
    return names


@pytest.mark.parametrize("name", MODELS)
def test_is_the_same_function(name):
    stock = build(name)
    fused = dvdp.fuse(copy.deepcopy(stock))
    assert_same(fused, stock)
    assert call(fused).is_contiguous()


@pytest.mark.parametrize("name", ["adm", "sd", "kl"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_accurate_as_stock(name, dtype, autocast):
    stock = build(name).to(dtype).float()
    exact, found = with_gradients(copy.deepcopy(stock).double(), torch.float64), []
    stock, given_dtype = (stock, torch.float32) if autocast else (stock.to(dtype), dtype)
    for model in (dvdp.fuse(copy.deepcopy(stock)), stock):
        with torch.autocast("cpu", dtype, autocast):
            results = with_gradients(model, given_dtype)
            with torch.no_grad():
                found.append([*results, call(model, given_dtype)])
    for ours, theirs, wanted in zip(*found, [*exact, exact[0]], strict=True):
        assert ours.dtype == theirs.dtype
        assert error(ours, wanted) < 2 * error(theirs, wanted)


@pytest.mark.parametrize("name", ["sd", "kl"])
def test_odd_sizes(name):
    assert_same(dvdp.fuse(build(name)), build(name), side=(7, 9))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    groups=st.integers(1, 8),
    sizes=st.tuples(st.integers(1, 6), st.integers(1, 6), st.integers(2, 7), st.integers(2, 7)),
    options=st.fixed_dictionaries(
        {
            "eps": st.sampled_from([1e-6, 0.3]),
            "time_embedding_norm": st.sampled_from(["default", "scale_shift"]),
            "skip_time_act": st.booleans(),
            "output_scale_factor": st.sampled_from([1.0, 2**0.5]),
            "conv_shortcut_bias": st.booleans(),
        }
    ),
    times=st.sampled_from([1, 3]),
)
def test_any_residual_block(groups, sizes, options, times):
    torch.manual_seed(sum(sizes))
    inputs, outputs = (2 * groups * size for size in sizes[:2])
    holder = diffusers.UNet2DModel.__new__(diffusers.UNet2DModel)
    nn.Module.__init__(holder)
    holder.block = ResnetBlock2D(
        in_channels=inputs, out_channels=outputs, temb_channels=5, groups=groups, **options
    )
    x, time = torch.randn(3, inputs, *sizes[2:]), torch.randn(times, 5)
    exact = copy.deepcopy(holder.block).double()(x.double(), time.double()).detach()
    assert error(dvdp.fuse(holder).block(x, time).detach(), exact) < 2e-6


def test_dropout_keeps_its_rate():
    stock = diffusers.UNet2DModel(**PLAIN, dropout=0.3)
    fused = dvdp.fuse(copy.deepcopy(stock))
    x, time = torch.randn(1, 16, 8, 8).expand(400, -1, -1, -1), torch.randn(1, 64)
    ours, theirs = (m.down_blocks[0].resnets[0](x, time).detach() for m in (fused, stock))
    assert float(ours.var(0).mean() / theirs.var(0).mean()) == pytest.approx(1, abs=0.03)
    assert_same(fused.eval(), stock.eval())


@pytest.mark.skipif(not convolution.kernel_for(torch.float32), reason="no matrix kernels")
@pytest.mark.parametrize("name", ["ddpm", "sd", "kl"])
def test_runs_our_kernels_until_it_is_undone(name, torch_calls):
    model = build(name)
    kinds = [*map(type, model.modules())]
    with torch.no_grad():
        before = call(model)
        torch_calls.clear()
        call(dvdp.fuse(dvdp.fuse(model)))
        assert not torch_calls
        assert [*map(type, dvdp.unfuse(model).modules())] == kinds
        assert torch.equal(call(model), before)


def test_a_gpus_route_in_tritons_interpreter(monkeypatch):
    monkeypatch.setattr(convolution, "_FEWEST_FOLDED_PIXELS", 0)
    monkeypatch.setattr("dvdp.fusion.blocks._adds_bias_freely", lambda x: False)
    with dk.use_backend("triton"):
        assert_same(dvdp.fuse(build("ddpm")), build("ddpm"), side=(4, 4))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_on_a_gpu(name):
    stock = build(name).cuda()
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False, enabled=True):
        fused = dvdp.fuse(copy.deepcopy(stock))
        assert error(call(fused, device="cuda"), call(stock, device="cuda")) < 2e-5


def test_a_saved_model_loads_without_us(tmp_path):
    stock, fused = build("sd"), dvdp.fuse(build("sd"))
    assert [*fused.state_dict()] == [*stock.state_dict()]
    for name, model in (("stock", stock), ("fused", fused)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "fused" / file.name).read_bytes()


def test_copies_casts_and_edits():
    stock, fused, file = build("ddpm"), dvdp.fuse(build("ddpm")), io.BytesIO()
    torch.save(fused, file)
    file.seek(0)
    for other in (copy.deepcopy(fused), torch.load(file, weights_only=False)):
        assert dvdp.fusion_report(other) == dvdp.fusion_report(fused)
        assert torch.equal(call(other), call(fused))
    for model in (stock, fused):
        model.mid_block.resnets[0].conv1.weight.data.mul_(2)
        model.to(memory_format=torch.channels_last)
    assert_same(fused, stock)
    assert error(*(call(m.double(), torch.float64).detach() for m in (fused, stock))) < 1e-12


@pytest.mark.parametrize("order", ["before", "after"])
def test_lora(order):
    peft = pytest.importorskip("peft")
    targets = ["to_q", "to_v", "conv1", "conv2", "conv", "proj_out", "time_emb_proj"]
    stock, fused = build("sd"), build("sd")
    if order == "after":
        dvdp.fuse(fused)
    for model in (stock, fused):
        torch.manual_seed(3)
        model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    if order == "before":
        dvdp.fuse(fused)
    assert_same(fused, stock)
    adapted = call(stock).detach()
    assert error(adapted, call(build("sd")).detach()) > 0.01
    assert graph_key(fused) is None
    fused.fuse_lora()
    fused.unload_lora()
    assert error(call(fused).detach(), adapted) < 2e-5


class Halving(processors.AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states, encoder_hidden_states) / 2


def circular(model):
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.padding_mode = "circular"


def hook_leaves(model):
    for layer in model.modules():
        if not [*layer.children()]:
            layer.register_forward_hook(lambda _, __, y: y + 0.1)


CHANGES = {
    "own processor": lambda m: m.set_attn_processor(Halving()),
    "old processor": lambda m: m.set_attn_processor(processors.AttnProcessor()),
    "slicing": lambda m: m.set_attention_slice(1),
    "one projection": lambda m: m.fuse_qkv_projections(),
    "checkpointing": lambda m: m.train().enable_gradient_checkpointing(),
    "freeu": lambda m: m.enable_freeu(0.9, 0.2, 1.2, 1.4),
    "circular": circular,
    "hooks": hook_leaves,
}


@pytest.mark.parametrize("change", CHANGES)
def test_follows_changes(change):
    stock, fused = build("sd"), dvdp.fuse(build("sd"))
    key = graph_key(fused)
    assert key == graph_key(fused) is not None
    for model in (stock, fused):
        CHANGES[change](model)
    assert_same(fused, stock, side=(8, 8))
    assert graph_key(fused) != key


def test_a_mask_and_a_patched_class(monkeypatch):
    stock, fused = build("sd"), dvdp.fuse(build("sd"))
    inputs, mask = (torch.randn(2, 4, 8, 8), 5, torch.randn(2, 7, 16)), torch.rand(2, 7) > 0.5
    with torch.no_grad():
        assert error(*(m(*inputs, encoder_attention_mask=mask)[0] for m in (fused, stock))) < 2e-5
    forward = ResnetBlock2D.forward
    monkeypatch.setattr(ResnetBlock2D, "forward", lambda *args: 2 * forward(*args))
    assert_same(fused, stock)


def offload(model, how):
    if how == "accelerate":
        pytest.importorskip("accelerate").cpu_offload(model, "cpu")
    elif how == "casting":
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    else:
        blocks = 1 if how == "block_level" else None
        cpu = torch.device("cpu")
        model.enable_group_offload(cpu, cpu, offload_type=how, num_blocks_per_group=blocks)


@pytest.mark.parametrize("how", ["accelerate", "leaf_level", "block_level", "casting"])
@torch.no_grad()
def test_offloading(how):
    stock, early, late = build("ddpm"), dvdp.fuse(build("ddpm")), build("ddpm")
    for model in (stock, early, late):
        offload(model, how)
    for model in (early, dvdp.fuse(late)):
        assert error(call(model), call(stock)) < 2e-5
    assert error(call(dvdp.unfuse(early)), call(stock)) < 2e-5


@torch.no_grad()
def test_vae_tiling_and_slicing():
    stock, fused = build("kl"), dvdp.fuse(build("kl"))
    whole = call(stock, side=(20, 14))
    for model in (stock, fused):
        model.enable_tiling()
        model.enable_slicing()
    assert error(call(fused, side=(20, 14)), tiled := call(stock, side=(20, 14))) < 2e-5
    assert error(tiled, whole) > 0.01


@torch.no_grad()
def test_compiles_to_one_graph():
    fused, graphs = dvdp.fuse(build("sd")), []
    expected = call(fused)
    fused.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert error(call(fused), expected) < 2e-5
    assert len(graphs) == 1


def test_a_pipeline_and_its_report():
    unet, vae = build("sd"), build("kl")
    unet.mid_block.resnets[0].nonlinearity = nn.Mish()
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionPipeline(
        vae, None, None, unet, scheduler, *[None] * 3, False
    )
    prompts = dict(
        zip(("prompt_embeds", "negative_prompt_embeds"), torch.randn(2, 1, 7, 16), strict=True)
    )

    def draw():
        options = {"generator": torch.Generator().manual_seed(0), "output_type": "pt"}
        return pipeline(height=16, width=16, num_inference_steps=2, **prompts, **options).images

    before = draw()
    assert None not in dvdp.fusion_report(pipeline).values()
    assert dvdp.fuse(pipeline) is pipeline
    assert error(draw(), before) < 1e-4
    report = dvdp.fusion_report(pipeline)
    assert report["vae.decoder.mid_block.resnets.0"] is report["unet.mid_block.resnets.1"] is None
    assert "unet.mid_block.resnets.0: its activation is Mish" in str(report)
    assert "LayerNorm has no fused form" in str(report)


def test_what_holds_no_known_model_is_refused():
    for other in (nn.Linear(2, 2), "google/ddpm-cifar10-32"):
        with pytest.raises(TypeError, match="cannot fuse"):
            dvdp.fuse(other)
    ours = dvdp.UNet.from_preset("tiny")
    assert dvdp.unfuse(dvdp.fuse(ours)).fast_path() is not None


@pytest.mark.network
@torch.no_grad()
def test_the_real_models():
    for kind, name in (
        (diffusers.UNet2DModel, "google/ddpm-cifar10-32"),
        (diffusers.AutoencoderKL, "stabilityai/sd-vae-ft-mse"),
    ):
        model = kind.from_pretrained(name)
        before = call(model, side=(64, 96))
        assert error(call(dvdp.fuse(model), side=(64, 96)), before) < 2e-5
