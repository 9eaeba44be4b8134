"""Tone-map HDR and wide-gamut video to sRGB.

FFmpeg's scaler can do this too, but takes seconds to build a table for each video, and clips the highlights.
"""

import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc

WHITE_NITS = 203  # diffuse white, by ITU-R BT.2408
HLG_PEAK_NITS = 1000
KNEE = 0.6  # of white; brighter light is squeezed into the rest of the range
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_SRGB: dict[int, list[list[float]]] = {  # in linear light
    ColorPrimaries.BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    ColorPrimaries.SMPTE432: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)


def exceeds_srgb(transfer: int, primaries: int) -> bool:
    """Return whether frames with these colour tags are HDR or wide-gamut."""
    return transfer in _HDR or primaries in _TO_SRGB


def to_srgb(pixels: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert 16-bit RGB or RGBA pixels of shape [H, W, C] to 8-bit sRGB."""
    signal = pixels.astype(np.float32) / 65535
    light = _to_linear(signal[..., :3], transfer)
    matrix = _TO_SRGB.get(ColorPrimaries.BT2020 if primaries == ColorPrimaries.UNSPECIFIED else primaries, np.eye(3))
    light = np.einsum("hwc,dc->hwd", light, np.asarray(matrix, np.float32)).clip(0)
    if transfer in _HDR:  # by the brightest channel, which keeps the hue
        peak = np.maximum(light.max(-1, keepdims=True), KNEE)
        over = (peak - KNEE) / (1 - KNEE)
        light *= (KNEE + (1 - KNEE) * over / (1 + over)) / peak
    signal[..., :3] = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (signal.clip(0, 1) * 255).round().astype(np.uint8)


def _to_linear(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Convert a signal to linear light, with diffuse white at 1. PQ and HLG follow ITU-R BT.2100."""
    if transfer == ColorTrc.SMPTE2084:
        power = signal ** (1 / 78.84375)
        return ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (8192 / 1305) * (10000 / WHITE_NITS)
    if transfer == ColorTrc.ARIB_STD_B67:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return scene * (scene * _BT2020_LUMA).sum(-1, keepdims=True) ** 0.2 * (HLG_PEAK_NITS / WHITE_NITS)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
