"""int8 state as docs/saving.md describes it, decoded with floating-point arithmetic."""

import torch

SLOTS = dict(momentum_buffer=0, exp_avg=0, displacement=0, direction=1, exp_avg_sq=1, trend=2)


def fractions(is_signed):
    """What each code from 0 on stands for, as a fraction of its block's power of two."""
    half = 64 if is_signed else 128
    values, power = [1.0], 1.0
    for step in range(2 * half - 2):
        if values[-1] == power:
            power /= 2
        values.append(values[-1] - power / (16 if step < half else 4))
    return torch.tensor([0.0, *reversed(values)], dtype=torch.float64)


FRACTIONS = {is_signed: fractions(is_signed) for is_signed in (True, False)}


def decoded(codes, scales, is_signed):
    """`scales` has one entry for each 32 codes, in the order in which those lie in memory."""
    flat = codes.cpu().as_strided((codes.numel(),), (1,)).long()
    powers = 2.0 ** (scales.cpu().double() - 127).repeat_interleave(32)[: len(flat)]
    sizes = FRACTIONS[is_signed][flat.abs() if is_signed else flat % 256] * powers
    return (sizes * (flat.sign() if is_signed else 1)).as_strided(codes.shape, codes.stride())


def in_numbers(entry):
    """A parameter's state, with its values in place of any codes and scales."""
    values = {key: value for key, value in entry.items() if not key.endswith("block_scales")}
    for key, codes in entry.items():
        if getattr(codes, "dtype", None) is torch.int8:
            name = key.removeprefix("corrected_")
            scales = entry[key.removesuffix(name) + "block_scales"].reshape(-1, 3)[:, SLOTS[name]]
            values[key] = decoded(codes, scales, name != "exp_avg_sq").to(codes.device)
    return values
