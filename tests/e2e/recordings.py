"""Speech from espeak-ng, and the many ways in which people save it."""

import functools
import io
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from harness import FIXTURES, TIME_LIMIT

CTC, TDT = FIXTURES / "parakeet-ctc-tiny", FIXTURES / "parakeet-tdt-tiny"
RATE = 16000
SENTENCE = "The ferry leaves at six, so pack the sandwiches tonight."


@functools.cache
def spoken_wav():
    """As espeak-ng pipes it: 22,050 Hz, and a header that does not know the length."""
    command = ["espeak-ng", "--stdout", SENTENCE]
    return subprocess.run(command, capture_output=True, check=True, timeout=TIME_LIMIT).stdout


def resample(samples, rate, new_rate):
    """Exactly, by the Fourier transform, and so not by the library under test."""
    count = len(samples) * new_rate // rate
    return np.fft.irfft(np.fft.rfft(samples)[: count // 2 + 1], count) * count / len(samples)


@functools.cache
def speech():
    """Three seconds at 16 kHz, over a room's noise. Even 8 bits hold each sample exactly."""
    samples, rate = soundfile.read(io.BytesIO(spoken_wav()))
    samples = resample(np.resize(samples, 3 * rate), rate, RATE)
    samples += np.random.default_rng(0).normal(0, 0.004, len(samples))
    # The Fourier transform joins the ends, where a jump would ring into the first frame.
    fade = np.linspace(0, 1, 160)
    samples[: len(fade)] *= fade
    samples[-len(fade) :] *= fade[::-1]
    samples[[0, -1]] = 0.01  # zeros at the ends would be trimmed
    return np.round(samples * 100) / 128


def save(samples, container="WAV", subtype="PCM_16", rate=RATE, **options):
    file = io.BytesIO()
    if subtype.startswith("PCM"):  # integers are shifted, where floats would be scaled and rounded
        samples = np.round(samples * 2**31).astype(np.int32)
    soundfile.write(file, samples, rate, subtype, format=container, **options)
    return file.getvalue()


def chunk(name, body, size=None):
    return (
        name + struct.pack("<I", len(body) if size is None else size) + body + bytes(len(body) % 2)
    )


def wav(samples, before=b"", after=b"", size=None, rate=RATE):
    """16-bit mono, with other chunks around the samples. `size` replaces both lengths."""
    layout = chunk(b"fmt ", struct.pack("<HHIIHH", 1, 1, rate, 2 * rate % 2**32, 2, 16))
    data = chunk(b"data", np.round(samples * 32768).astype("<i2").tobytes(), size)
    return chunk(b"RIFF", b"WAVE" + layout + before + data + after, size)


def with_flac_length(flac, samples):
    """The length is the last 36 of the eight bytes from byte 18."""
    fields = int.from_bytes(flac[18:26], "big") >> 36 << 36 | samples
    return flac[:18] + fields.to_bytes(8, "big") + flac[26:]


ID3 = b"ID3\4\0\0\0\0\1\0" + bytes(128)
NOTE = chunk(b"LIST", b"INFO" + chunk(b"ICMT", b"a note\0")) + chunk(b"junk", b"odd")


def lossless_forms():
    x = speech()
    flac = save(x, "FLAC")
    return {
        "16.wav": wav(x),
        "8.wav": save(x, subtype="PCM_U8"),
        "24.wav": save(x, subtype="PCM_24"),
        "32.wav": save(x, subtype="PCM_32"),
        "float.wav": save(x, subtype="FLOAT"),
        "double.wav": save(x, subtype="DOUBLE"),
        "extensible.wav": save(x, "WAVEX", "PCM_24"),
        "extensible-float.wav": save(x, "WAVEX", "FLOAT"),
        "big-endian.wav": save(x, endian="BIG"),
        "rf64.wav": save(x, "RF64"),
        "chunks.wav": wav(x, before=NOTE, after=NOTE),
        "length-0.wav": wav(x, before=NOTE, size=0),
        "length-max.wav": wav(x, size=0xFFFFFFFF),
        "length-sox.wav": wav(x, size=0x7FFFF000),
        "stereo.wav": save(np.stack([x + x[::-1] / 8, x - x[::-1] / 8], 1)),
        "6-channels.wav": save(np.stack([x] * 6, 1), "WAVEX"),
        "16.flac": flac,
        "24.flac": save(x, "FLAC", "PCM_24"),
        "stereo.flac": save(np.stack([x, x], 1), "FLAC"),
        "length-0.flac": with_flac_length(flac, 0),
        "tagged.flac": ID3 + flac + b"TAG" + bytes(125),
        "16.aiff": save(x, "AIFF"),
    }


def without_first_frame(mp3):
    """That is where the length is. The next frame starts with the same two bytes."""
    return mp3[mp3.index(mp3[:2], mp3.index(b"LAME")) :]


VIDEO = "-map 1:v -map 0:a -c:v mpeg4"
FFMPEG_FORMS = {
    "phone.m4a": "-map 0:a -ar 44100 -b:a 96k",
    "alac.m4a": "-map 0:a -c:a alac",
    "cover.m4a": "-map 0:a -map 2:v -c:v png -disposition:v attached_pic",
    "cover.mp3": "-map 0:a -map 2:v -c:v png -b:a 64k",
    "cover.flac": "-map 0:a -map 2:v -c:v png -disposition:v attached_pic",
    "phone.3gp": "-map 0:a -c:a aac",
    "bare.aac": "-map 0:a",
    "pcm.caf": "-map 0:a",
    "alac.caf": "-map 0:a -c:a alac",
    "voice.opus": "-map 0:a",
    "flac.ogg": "-map 0:a -c:a flac",
    "browser.webm": "-map 0:a -live 1",
    "windows.wma": "-map 0:a",
    "surround.ac3": "-map 0:a -ar 48000 -ac 6",
    "variable-mp3.wav": "-map 0:a -c:a libmp3lame -q:a 4",
    "constant-mp3.wav": "-map 0:a -c:a libmp3lame -b:a 64k",
    "adpcm.wav": "-map 0:a -c:a adpcm_ima_wav",
    "moov-last.mp4": VIDEO,
    "moov-first.mp4": f"{VIDEO} -movflags faststart",
    "fragments.mp4": f"{VIDEO} -g 2 -movflags frag_keyframe+empty_moov",
    "pcm.mov": f"{VIDEO} -c:a pcm_s16le",
    "flac.mkv": f"{VIDEO} -c:a flac",
    "film.webm": "-map 1:v -map 0:a -c:v libvpx",
    "film.avi": f"{VIDEO} -c:a libmp3lame",
    "film.ts": f"{VIDEO} -c:a aac",
    "mute.mp4": "-map 1:v -c:v mpeg4",
    "tracks.mkv": "-map 0:a -map 0:a -filter:a:0 areverse -c:a flac"
    " -disposition:a:0 0 -disposition:a:1 default",
    "late.mkv": f"{VIDEO} -c:a flac -af asetpts=PTS+2/TB",
    "gap.mkv": f"{VIDEO} -c:a flac -af asetpts=PTS+gte(T\\,1)*2/TB -frame_size 1600",
    "unknown-codec.mkv": "-map 0:a -c:a tta",
    "padded.opus": "-map 0:a -af adelay=1000,apad=pad_dur=1",
    "padded.m4a": "-map 0:a -af adelay=1000,apad=pad_dur=1",
}


@functools.cache
def ffmpeg_forms():
    """One run makes them all, since ffmpeg is slow to start."""
    with tempfile.TemporaryDirectory() as folder:
        picture = "-f lavfi -i testsrc=size=32x32:rate=5:duration="
        outputs = " ".join(f"{flags} {name}" for name, flags in FFMPEG_FORMS.items())
        command = f"ffmpeg -v error -i - {picture}3 {picture}0.2 {outputs}".split()
        subprocess.run(command, input=wav(speech()), cwd=folder, check=True, timeout=TIME_LIMIT)
        return {name: Path(folder, name).read_bytes() for name in FFMPEG_FORMS}


def amr(speech_frames, pause_frames):
    """Debian's ffmpeg has no AMR encoder, but any bits make a frame of 20 ms."""
    rng = np.random.default_rng(2)
    frames = b"".join(b"\x3c" + rng.bytes(31) for _ in range(speech_frames))
    return b"#!AMR\n" + frames + b"\x44" + bytes(5) + b"\x7c" * (pause_frames - 1) + frames
