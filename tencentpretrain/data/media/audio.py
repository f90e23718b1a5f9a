"""From a recording to the features [frames, bins] that a model reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tencentpretrain.arithmetic import ceil_div
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.options import Config, option, options_of
from tencentpretrain.data.example import Text
from tencentpretrain.errors import InputError, import_extra, suggest
from tencentpretrain.files.text import check_file

_WINDOW_SECONDS, _SHIFT_SECONDS = 0.025, 0.010
_LONGEST_SECONDS = 3600
_UNKNOWN_LENGTH = 2**63 - 1  # libsndfile's, for a FLAC file whose encoder wrote to a pipe.


@dataclass(frozen=True, kw_only=True)
class SpecAugment(Config):
    """Warps and masks features as Park et al. 2019 do, under the keys of the config's `specaugment`."""

    time_warp_W: int = option(0, minimum=0)
    freq_mask_N: int = option(0, minimum=0, maximum=10_000)
    freq_mask_F: int = option(0, minimum=0)
    time_mask_N: int = option(0, minimum=0, maximum=10_000)
    time_mask_T: int = option(0, minimum=0)
    time_mask_p: float = option(0.0, minimum=0, maximum=1)
    mask_value: float | None = option(None)

    @classmethod
    def of(cls, values: dict[str, Any] | None) -> "SpecAugment":
        """Build it from the config's values, and refuse an unknown key."""
        known = options_of(cls)
        if unknown := [key for key in values or {} if key not in known]:
            raise InputError(f"specaugment has the unknown key {unknown[0]!r}{suggest(unknown[0], known)}")
        return cls(**values or {})

    def __call__(self, features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        (frames, bins), reach = features.shape, self.time_warp_W
        fill = features.mean() if self.mask_value is None else self.mask_value
        if 0 < 2 * reach < frames:  # One frame moves, and both sides stretch to follow it.
            pivot = rng.integers(reach, frames - reach)
            moved = pivot + rng.integers(1 - reach, reach)
            places = np.interp(np.arange(frames), [0, moved, frames - 1], [0, pivot, frames - 1])
            before, share = places.astype(int), (places % 1)[:, None].astype(np.float32)
            features = features[before] * (1 - share) + features[np.minimum(before + 1, frames - 1)] * share
        features = features.copy()
        longest = min(self.time_mask_T, int(frames * self.time_mask_p))
        widest = min(self.freq_mask_F, bins)
        for view, count, limit in ((features.T, self.freq_mask_N, widest), (features, self.time_mask_N, longest)):
            for width in rng.integers(max(1, limit), size=count):
                start = rng.integers(len(view) - width)
                view[start : start + width] = fill
        return features


def open_audio(path: str | Path) -> tuple[np.ndarray, int]:
    """Return the mean of a recording's channels, and its rate."""
    soundfile = import_extra("soundfile", "speech", "reading recordings")
    try:
        with check_file(path, is_one_of_many=True).open("rb") as raw, soundfile.SoundFile(raw) as file:
            rate = file.samplerate
            samples = _read_samples(file, most=_LONGEST_SECONDS * rate)
    except (RuntimeError, ValueError, TypeError) as error:
        raise InputError(f"{path}: is damaged, or no recording in a format such as WAV or FLAC") from error
    if samples is None:
        raise InputError(f"{path}: is over the limit of {_LONGEST_SECONDS} seconds")
    if len(samples) < _WINDOW_SECONDS * rate + 1 or not np.isfinite(samples).all():
        raise InputError(f"{path}: is shorter than one frame of 25 ms, or holds values that are not finite")
    return samples, rate


def frames_in(seconds: float, config: ModelConfig) -> int:
    """Count the frames of features that a recording of this length gives."""
    if config.audio_feature_size == 1:
        return round(seconds * config.sampling_rate)
    return 1 + int((seconds - _WINDOW_SECONDS) / _SHIFT_SECONDS + 1e-6)


def speech_text(path: str | Path, config: ModelConfig, rng: np.random.Generator | None, resample: bool = True) -> Text:
    """Read a recording as the features of one sequence. Without `rng` nothing is augmented."""
    samples, rate = open_audio(path)
    if resample and rate != config.sampling_rate:
        samples = import_extra("soxr", "speech", "resampling").resample(samples, rate, config.sampling_rate)
        rate = config.sampling_rate
    bins = config.audio_feature_size
    features = samples[:, None] if bins == 1 else _filterbank(samples, rate, bins)
    steps = config.audio_preprocess if "ceptral_normalize" in config.audio_preprocess else ()
    deviation = np.sqrt(np.maximum(features.var(0), 1e-10)) if "normalize_vars" in steps else 1
    features = (features - (features.mean(0) if "normalize_means" in steps else 0)) / deviation
    if rng is not None and config.specaugment:
        features = SpecAugment.of(config.specaugment)(features, rng)
    stride = 2**config.conv_layers_num
    length = ceil_div(len(features), stride) if config.exact_speech_length else max(1, len(features) // stride)
    return Text(np.zeros(length, np.int64), media=features.astype(np.float32))


def _read_samples(file: Any, most: int) -> np.ndarray | None:
    """Return the mean of the channels, or None if there are more than `most` samples."""
    if file.frames != _UNKNOWN_LENGTH:
        return file.read(dtype="float32", always_2d=True).mean(1) if file.frames <= most else None
    file.seekable = lambda: False  # Or soundfile seeks after each read, which fails at an end that is not known.
    blocks, count = [np.zeros(0, np.float32)], 0
    while count <= most and len(block := file.read(2**16, dtype="float32", always_2d=True)):
        blocks.append(block.mean(1))
        count += len(block)
    return np.concatenate(blocks) if count <= most else None


def _filterbank(samples: np.ndarray, rate: int, bins: int) -> np.ndarray:
    kaldi = import_extra("kaldi_native_fbank", "speech", "computing filterbanks")
    options = kaldi.FbankOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither, options.mel_opts.num_bins = rate, 0, bins
    bank = kaldi.OnlineFbank(options)
    bank.accept_waveform(rate, (samples * 32768).tolist())
    bank.input_finished()
    return np.array([bank.get_frame(at) for at in range(bank.num_frames_ready)], np.float32)
