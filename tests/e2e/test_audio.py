"""The front end alone: from a file's bytes to features."""

import re
import subprocess

import numpy as np
import pytest
from harness import BUILD, TIME_LIMIT
from recordings import (
    CTC,
    ID3,
    NOTE,
    RATE,
    TDT,
    amr,
    chunk,
    ffmpeg_forms,
    lossless_forms,
    resample,
    save,
    speech,
    spoken_wav,
    wav,
    with_flac_length,
    without_first_frame,
)


def run_front_end(file, bins=80):
    command = [BUILD / "tests/features", str(bins), "-"]
    return subprocess.run(command, input=file, capture_output=True, timeout=TIME_LIMIT)


def features(file, bins=80):
    done = run_front_end(file, bins)
    assert done.returncode == 0, done.stderr
    return np.frombuffer(done.stdout, np.float32).reshape(-1, bins)


def timed_features(file):
    """Also gives the recording's length, and the silence before what the model hears."""
    done = run_front_end(file)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(b"\n") == 1, done.stderr
    times = re.search(rb"(\S+) s of audio, heard from (\S+) s", done.stderr)
    return np.frombuffer(done.stdout, np.float32).reshape(-1, 80), float(times[1]), float(times[2])


def seconds(file):
    return timed_features(file)[1]


def by_definition(x, bins):
    y = np.pad(x - 0.97 * np.pad(x, (1, 0))[:-1], 200)
    frames = np.stack([y[160 * t : 160 * t + 400] for t in range(len(x) // 160)])
    power = np.abs(np.fft.rfft(frames * np.hanning(400), 512)) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), bins + 2)[:, None]
    edges = np.where(mels < 15, 200 * mels / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    low, peak, high, hertz = edges[:-2], edges[1:-1], edges[2:], 31.25 * np.arange(257)
    heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    logs = np.log(power @ (heights.clip(0) * 2 / (high - low)).T + 2.0**-24)
    return (logs - logs.mean(0)) / (logs.std(0, ddof=1) + 1e-5)


def test_features_are_the_references():
    """The first values are those that transformers gives for the fixtures' shortest clips."""
    for model, bins, first in (
        (CTC, 80, [-2.856, -2.018, -1.928]),
        (TDT, 128, [-0.303, -0.464, -0.207]),
    ):
        got = features((model / "clip0.wav").read_bytes(), bins)
        assert got[0, :3] == pytest.approx(first, abs=1e-3)
        # Around the ends of a group of frames, and of a block of samples.
        for length in (1279, 1280, 1319, 1320, 1321, 1440, 16384, 16385, 48000):
            x = (speech()[-length:] if length > 2000 else speech()[3000 : 3000 + length]).copy()
            x[[0, -1]] = 1 / 128
            assert np.abs(features(wav(x), bins) - by_definition(x, bins)).max() < 1e-3, length


def test_lossless_forms_have_the_same_bits():
    original = features(wav(speech()))
    assert len(original) == 300
    for name, file in lossless_forms().items():
        assert np.array_equal(features(file), original), name


def smooth_speech():
    """A step at either end would ring, and each resampler has its own idea of what lies beyond."""
    samples = speech().copy()
    samples[[0, -1]] = 2**-15
    return samples


def at_rate(rate, container="WAV", subtype="FLOAT", channels=1, **options):
    samples = np.stack([resample(smooth_speech(), RATE, rate)] * channels, 1)
    return save(samples, container, subtype, rate, **options)


def distance(got, original):
    """Features have a deviation of 1. A frame's delay gives 0.5, and another clip's 1.1."""
    assert got.shape == original.shape
    return np.abs(got - original).mean()


def test_resampled_and_lossy_forms_are_close():
    original = features(wav(smooth_speech()))
    forms = {  # with the bins below the form's highest frequency, and the bound
        "22.05 kHz": (at_rate(22050), 78, 0.001),
        "44.1 kHz stereo FLAC": (at_rate(44100, "FLAC", "PCM_24", 2), 78, 0.001),
        "48 kHz": (at_rate(48000), 78, 0.001),
        "192 kHz": (at_rate(192000), 78, 0.001),
        "16,001 Hz": (at_rate(16001), 78, 0.001),
        "8 kHz": (at_rate(8000), 58, 0.001),
        "mu-law": (save(speech(), subtype="ULAW"), 80, 0.1),
        "Vorbis": (at_rate(44100, "OGG", "VORBIS", 2), 80, 0.2),
        "Opus": (at_rate(48000, "OGG", "OPUS"), 80, 0.2),
        "MP3": (ID3 + at_rate(44100, "MP3", "MPEG_LAYER_III", 2) + b"TAG" + bytes(125), 80, 0.2),
    }
    for name, (file, bins, bound) in forms.items():
        got = features(file)
        apart = distance(got[:, :bins], original[:, :bins])
        print(f"{name}: {apart:.5f} in {bins} bins, {distance(got, original):.5f} in all")
        assert apart < bound, name
    print(f"a frame late: {distance(original[1:], original[:-1]):.5f}")
    assert distance(original[1:], original[:-1]) > 0.3


def test_sound_above_8_khz_does_not_fold_down():
    samples = resample(speech(), RATE, 48000)
    time = np.arange(len(samples)) / 48000
    whistle = 0.2 * np.sin(2 * np.pi * 13000 * time) * np.sin(np.pi * time) ** 2
    plain, mixed = (features(save(x, "WAV", "FLOAT", 48000)) for x in (samples, samples + whistle))
    assert np.abs(plain - mixed).max() < 0.01


def test_files_with_no_length_are_read_to_their_end():
    assert seconds(spoken_wav()) == pytest.approx((len(spoken_wav()) - 44) / 2 / 22050, abs=1e-4)
    # A guess from the first frame, which is the densest, would drop most of this.
    noise = np.random.default_rng(1).uniform(-0.5, 0.5, RATE // 2)
    samples = np.concatenate([noise, np.zeros(5 * RATE)])
    mp3 = save(samples, "MP3", "MPEG_LAYER_III", bitrate_mode="VARIABLE", compression_level=0.1)
    assert seconds(mp3) == 5.5
    assert 5.5 <= seconds(without_first_frame(mp3)) <= 5.65
    assert 11 <= seconds(mp3 + mp3) <= 11.3
    assert seconds(ID3 + mp3 + ID3 + mp3 + ID3) == 11
    x = speech()
    rf64, aiff = save(x, "RF64"), save(x, "AIFF")
    for file in (
        wav(x[:4000]) + wav(x[4000:])[44:],  # the recorder stopped before it mended the header
        wav(x, size=0) + wav(x)[:44],  # it could not seek, and wrote the header again
        rf64[:20] + bytes(24) + rf64[44:],
        aiff[:4] + b"\x7f\0\0\x50" + aiff[8:22] + b"\x3f\x80\0\0" + aiff[26:],
    ):
        assert seconds(file) == 3


def test_phone_recordings_and_films_are_read_whole():
    original, forms = features(wav(speech())), ffmpeg_forms()
    exact = "alac.m4a cover.flac pcm.caf alac.caf flac.ogg pcm.mov flac.mkv tracks.mkv"
    for name in exact.split():
        assert np.array_equal(features(forms[name]), original), name
    # These say how long the encoder's delay is, so the speech keeps its place.
    in_step = "phone.m4a cover.m4a cover.mp3 phone.3gp voice.opus browser.webm adpcm.wav"
    for name in [*in_step.split(), "moov-last.mp4", "moov-first.mp4", "film.webm"]:
        got, length, _ = timed_features(forms[name])
        assert 2.99 <= length < 3.07, name
        assert distance(got[:298], original[:298]) < 0.25, name
    for name in ["bare.aac", "windows.wma", "surround.ac3", "fragments.mp4", "film.avi", "film.ts"]:
        got, length, _ = timed_features(forms[name])
        assert 2.95 <= length < 3.15, name
        assert likeness(got, original) > 0.8, name
    assert seconds(forms["bare.aac"] + b"TAG" + bytes(125)) == seconds(forms["bare.aac"])
    assert seconds(amr(25, 50)) == 2


def likeness(got, original):
    """The best correlation of two seconds, with a delay of up to 0.15 s either way."""
    middle = original[20:220].ravel()
    return max(np.corrcoef(got[t : t + 200].ravel(), middle)[0, 1] for t in range(5, 36))


def test_mp3_in_wav_is_read_whole():
    for name in ("variable-mp3.wav", "constant-mp3.wav"):
        got = features(ffmpeg_forms()[name])
        assert 300 <= len(got) <= 312, name
        assert likeness(got, features(wav(speech()))) > 0.8, name


def test_rare_forms_of_wav_and_aiff_are_read():
    original = features(wav(speech()))
    assert np.array_equal(features(save(speech(), "AIFF", "PCM_24", endian="LITTLE")), original)
    for container, subtype, endian in (
        ("WAV", "ULAW", "BIG"),
        ("WAV", "G721_32", "FILE"),
        ("WAV", "NMS_ADPCM_32", "FILE"),
        ("AIFF", "GSM610", "FILE"),
    ):
        got = features(save(speech(), container, subtype, endian=endian))
        assert distance(got[:299], original[:299]) < 0.4, subtype


def test_a_films_sound_keeps_time_with_its_picture():
    got, length, lead = timed_features(ffmpeg_forms()["late.mkv"])
    assert (length, lead) == (5, 2)
    assert np.array_equal(got, features(wav(speech())))
    assert seconds(ffmpeg_forms()["gap.mkv"]) == pytest.approx(5, abs=0.002)


def test_joined_files_are_all_read():
    x, forms = speech(), ffmpeg_forms()
    twice = features(wav(np.tile(x, 2)))
    exact = [wav(x), wav(x, size=0xFFFFFFFF), save(x, "AIFF"), ID3 + save(x, "FLAC")]
    for file in exact + [forms[name] for name in ("alac.m4a", "pcm.caf", "flac.ogg", "flac.mkv")]:
        assert np.array_equal(features(file + file), twice), file[:12]
    for name in ("cover.mp3", "voice.opus", "bare.aac", "browser.webm", "windows.wma", "film.ts"):
        assert seconds(forms[name] * 2) == pytest.approx(2 * seconds(forms[name]), abs=0.01), name
    assert seconds(amr(25, 50) * 2) == 4
    for form in (("WAV", "PCM_16"), ("OGG", "VORBIS"), ("MP3", "MPEG_LAYER_III")):
        got, length, _ = timed_features(at_rate(RATE, *form) + at_rate(44100, *form, channels=2))
        assert 6 <= length < 6.15, form
        assert likeness(got[300:], twice) > 0.8, form


def test_joined_files_of_different_formats_are_all_read():
    """Each format comes once before another and once after another."""
    x, forms = speech(), ffmpeg_forms()
    names = "phone.m4a cover.mp3 fragments.mp4 browser.webm voice.opus windows.wma film.avi pcm.caf"
    files = [forms[name] for name in names.split()]
    files += [save(x, "FLAC"), wav(x), save(x, "AIFF"), wav(x, size=0), amr(25, 50), files[0]]
    assert seconds(b"".join(files)) == pytest.approx(sum(map(seconds, files)), abs=0.001)


def test_a_signature_within_a_file_starts_no_other():
    samples = np.frombuffer(b"RIFFfLaCID3\4ftypFORM", "<i2") / 32768
    x = np.concatenate([speech(), samples, speech()])
    assert np.array_equal(features(wav(x, size=0)), features(wav(x)))
    avi = ffmpeg_forms()["film.avi"]  # past 1 GB, such a file goes on in further RIFF chunks
    assert seconds(avi + chunk(b"RIFF", b"AVIX" + chunk(b"LIST", b"movi" + NOTE * 4))) == seconds(
        avi
    )


def test_an_inverted_channel_does_not_cancel_the_others():
    x = speech()
    original = features(wav(x))
    for channels in ([x, -x], [x, -x, x, -x]):
        assert np.array_equal(features(save(np.stack(channels, 1))), original)
    hiss = np.random.default_rng(3).normal(0, 0.0005, len(x))
    for channels in (
        [x, hiss - 0.9 * x],
        [0 * x, x],
        [x, 0 * x, -x],
        [0 * x] * 2 + [x] + [hiss] * 3,
    ):
        assert likeness(features(save(np.stack(channels, 1))), original) > 0.97


def test_digital_silence_at_the_ends_changes_no_feature():
    for rate, before, after in ((RATE, 6400, 0), (RATE, 1, 6400), (44100, 12345, 2**20 + 99)):
        x = resample(speech(), RATE, rate)
        got, length, lead = timed_features(save(np.pad(x, (before, after)), rate=rate))
        assert np.array_equal(got, features(save(x, rate=rate)))
        assert (length, lead) == pytest.approx(
            (3 + (before + after) / rate, before / rate), abs=1e-4
        )
    x = speech()
    original = features(wav(x))
    dither = np.random.default_rng(4).integers(-1, 2, RATE) / 32768
    assert np.array_equal(features(wav(np.concatenate([dither, x, dither]))), original)
    padded = ffmpeg_forms()["padded.opus"], ffmpeg_forms()["padded.m4a"]
    for file in (*padded, save(np.pad(x, RATE), subtype="ALAW")):
        got, _, lead = timed_features(file)
        assert 0.9 < lead <= 1.01
        assert 298 <= len(got) <= 315
    paused = np.concatenate([x, np.zeros(5000), dither, np.zeros(5000), x])
    assert np.abs(features(wav(paused)) - by_definition(paused, 80)).max() < 1e-3


def test_a_quiet_recording_loses_its_padding_and_none_of_its_speech():
    for gain in (2**-11, 2**-12, 2**-20):
        x = speech() * gain
        hiss = np.random.default_rng(4).integers(-1, 2, RATE) * gain / 32768
        got, length, lead = timed_features(save(np.concatenate([hiss, x, 0 * x]), subtype="FLOAT"))
        assert (len(got), length, lead) == (300, 7, 1), gain
        assert np.array_equal(got, features(save(x, subtype="FLOAT"))), gain
    late = np.concatenate([speech() / 32, speech()])  # its peak shows only after 3 s
    assert np.abs(features(wav(late)) - by_definition(late, 80)).max() < 1e-3


def test_silence_and_the_shortest_clips_have_no_nan():
    got, length, _ = timed_features(wav(np.zeros(RATE)))
    assert (got.size, length) == (0, 1)
    for file in (b"", wav(np.zeros(0)), wav(np.zeros(0), after=NOTE), wav(speech()[:319])):
        assert features(file).size == 0
    loud = save(speech() * 2**31, subtype="FLOAT")
    for file, frames in ((wav(np.full(320, 0.5)), 2), (loud, 300)):
        assert np.isfinite(features(file)).sum() == frames * 80


def with_sample(value):
    samples = speech().copy()
    samples[24000] = value
    return save(samples, subtype="FLOAT")


def with_hole(file, size=200):
    middle = len(file) // 2
    return file[:middle] + bytes(size) + file[middle + size :]


def test_damage_is_refused_with_its_cause():
    x = speech()
    flac, ogg = save(x, "FLAC"), save(np.tile(x, 4), "OGG", "VORBIS")
    mp3 = save(x, "MP3", "MPEG_LAYER_III")
    forms = ffmpeg_forms()
    cut = "moov-first.mp4 fragments.mp4 browser.webm bare.aac pcm.caf film.avi variable-mp3.wav"
    before_bare_mp3 = "phone.m4a voice.opus adpcm.wav pcm.caf"
    holed = "phone.m4a fragments.mp4 browser.webm bare.aac film.avi constant-mp3.wav"
    for file, cause in (
        *((forms[name][: len(forms[name]) * 2 // 3], "is cut short") for name in cut.split()),
        *((with_hole(forms[name], 4000), "damaged") for name in holed.split()),
        (forms["moov-last.mp4"][:20000], "the MP4 file cannot be read: moov atom not found"),
        (forms["mute.mp4"], "the MP4 file has no audio track"),
        (forms["unknown-codec.mkv"], "a codec that cannot be read: tta"),
        (amr(25, 50)[:-5], "the AMR file is cut short"),
        (save(x, subtype="ULAW", endian="BIG")[:20000], "the WAV file is cut short"),
        *((forms[name] + mp3, "joined to one of mp3 format") for name in before_bare_mp3.split()),
        (wav(x) + save(x, "AU"), "joined to one of au format"),
        (wav(x) + wav(x)[:50000], "joined file 2: the WAV file is cut short"),
        (b"just some text", "unknown format; the formats that can be read are WAV"),
        (b"\0\0\0\x20ftypM4A " + bytes(40), "the MP4 file cannot be read"),
        (wav(x)[:36], "the WAV file cannot be read"),
        (wav(x)[:50000], "cut short: it has 50000 bytes, but its header needs 96044"),
        (wav(x)[:44], "cut short"),
        (save(x, "RF64")[:50000], "WAV file is cut short"),
        (save(x, "AIFF")[:50000], "AIFF file is cut short"),
        (wav(x, rate=0), "the WAV file cannot be read"),
        (wav(x, rate=1), "the sample rate is 1 Hz, but must be from 1000 to 768000"),
        (wav(x, rate=2**31 - 1), "the sample rate is 2147483647 Hz"),
        (with_sample(np.nan), r"the sample at 1\.500 s is -?nan, but samples must be finite"),
        (with_sample(-np.inf), "is -inf"),
        (with_sample(1e30), r"is 1e\+30"),
        (flac[:30], "the FLAC file cannot be read"),
        (flac[: len(flac) // 2], "the FLAC file is (cut short|damaged)"),
        (with_hole(flac), "the FLAC file is (cut short or )?damaged"),
        (with_flac_length(flac, 160000), r"it has 3\.00 s of the 10\.00 s"),
        (with_flac_length(flac, 2**36 - 1), r"lasts 4294967\.30 s, but the limit is 10800\.00 s"),
        (ogg[:-100], "the Ogg file is cut short"),
        (with_hole(ogg), "the Ogg file is (cut short or )?damaged"),
        (mp3[: len(mp3) // 2], "the MP3 file is cut short"),
        (mp3[:20], "the MP3 file cannot be read"),
        (ID3, "the MP3 file cannot be read"),
    ):
        done = run_front_end(file)
        assert done.returncode == 1, cause
        assert re.search(cause, done.stderr.decode()), done.stderr
        assert done.stderr.count(b"\n") == 1, done.stderr
