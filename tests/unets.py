"""Small UNets with no zero weights, and diffusers' network on their weights."""

import torch

from dvdp import UNet, UNetConfig

SMALL = {
    "width": 16,
    "multipliers": (1, 2, 2),
    "blocks": 1,
    "attention_levels": (1,),
    "head_channels": 16,
}


def random_unet(**changes):
    torch.manual_seed(0)
    unet = UNet(UNetConfig(**SMALL | changes))
    with torch.no_grad():
        for parameter in unet.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return unet


def as_diffusers(unet):
    """The peer in float64, and each of its parameters as a differentiable function of ours."""
    from unet.peer import peer_unet

    peer, sources = peer_unet(unet.config).to(unet.stem.weight.device).double(), {}
    names = {module: name for name, module in peer.named_modules()}

    def give(layer, weight, bias):
        sources[f"{names[layer]}.weight"], sources[f"{names[layer]}.bias"] = weight, bias

    downs, ups, middle = peer.down_blocks, peer.up_blocks, peer.mid_block
    pairs = [
        (peer.conv_in, unet.stem),
        (peer.time_embedding.linear_1, unet.time1),
        (peer.time_embedding.linear_2, unet.time2),
        (peer.conv_norm_out, unet.norm),
        (peer.conv_out, unet.head),
        *zip([level.downsamplers[0].conv for level in downs[:-1]], unet.down, strict=True),
        *zip([level.upsamplers[0].conv for level in ups[:-1]], unet.up, strict=True),
    ]
    levels, blocks = (*downs, middle, *ups), (*unet.encoder, *unet.middle, *unet.decoder)
    sizes = [2 * block.features for block in blocks]
    tables = zip(
        unet.modulation.weight.split(sizes), unet.modulation.bias.split(sizes), strict=True
    )
    resnets = [resnet for level in levels for resnet in level.resnets]
    for theirs, ours, table in zip(resnets, blocks, tables, strict=True):
        pairs += [
            (getattr(theirs, n), getattr(ours, n)) for n in ("norm1", "conv1", "norm2", "conv2")
        ]
        give(theirs.time_emb_proj, *table)
        if ours.shortcut is not None:
            give(theirs.conv_shortcut, ours.shortcut.weight, torch.zeros(ours.features))
    attentions = [attention for level in levels for attention in getattr(level, "attentions", ())]
    for theirs, ours in zip(attentions, [b.attention for b in blocks if b.attention], strict=True):
        pairs += [(theirs.group_norm, ours.norm), (theirs.to_out[0], ours.out)]
        layers = (theirs.to_q, theirs.to_k, theirs.to_v)
        for parts in zip(layers, ours.qkv.weight.chunk(3), ours.qkv.bias.chunk(3), strict=True):
            give(*parts)
    for theirs, ours in pairs:
        give(theirs, ours.weight, ours.bias)
    if unet.label is not None:
        sources["class_embedding.weight"] = unet.label.weight
    peer.load_state_dict(sources)
    return peer, sources
