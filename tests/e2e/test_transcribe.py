"""Speech as users reach it: batch lines, `transcribe`, `bench` and Riva's own client."""

import json
import os
import re
import shutil

import grpc
import numpy as np
import pytest
import riva.client
import soundfile
from harness import TIME_LIMIT, TINY, Server, as_batch, gramline, json_lines, start
from recordings import (
    CTC,
    RATE,
    TDT,
    ffmpeg_forms,
    lossless_forms,
    save,
    speech,
    wav,
    with_flac_length,
)
from riva.client.proto import riva_asr_pb2

CPU = ("--device", "cpu", "--threads", 1, "--dtype", "f32")
GOLDENS = {case["id"]: case["expected"] for case in json_lines((TDT / "cases.jsonl").read_text())}
CLIP1, CLIP3 = TDT / "clip1.wav", TDT / "clip3.wav"
TEXT1, TEXT3 = GOLDENS["clip1-full"]["text"], GOLDENS["clip3-full"]["text"]


@pytest.fixture(scope="module")
def server():
    with Server(TDT, *CPU, "--max-context", 125) as running:  # ten seconds
        yield running


def write_all(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)


def test_every_lossless_form_gives_one_transcript(tmp_path):
    forms = lossless_forms()
    write_all(tmp_path, forms)
    batch = tmp_path / "batch.jsonl"
    batch.write_text(as_batch({"id": name, "audio": name, "logprobs": 0} for name in forms))
    results = start("run", CTC, "--input", batch, *CPU).succeed().results
    assert [result.pop("id") for result in results] == list(forms)
    assert all(result == results[0] for result in results)
    first = results[0]
    assert len(first["words"]) > 3
    assert [word["word"] for word in first["words"]] == first["text"].split()
    times = [word[edge] for word in first["words"] for edge in ("start", "end")]
    assert times == sorted(times)
    assert {round(word["start"] / 0.08) for word in first["words"]} <= set(first["frames"])
    assert times[-1] <= first["duration"] == 3
    assert first["attention"] == "full"


def test_bad_lines_fail_alone(server, tmp_path):
    long = np.tile(speech(), 4)
    write_all(
        tmp_path,
        {
            "silence.wav": wav(np.zeros(RATE)),
            "empty.wav": wav(np.zeros(0)),
            "short.wav": wav(speech()[:319]),
            "longest.wav": wav(long[: 10 * RATE]),
            "long.wav": wav(long),
            "long.flac": with_flac_length(save(long, "FLAC"), 0),
            "nan.wav": save(np.full(400, np.nan), subtype="FLOAT"),
        },
    )
    os.mkfifo(tmp_path / "pipe")
    clip = {"audio": str(CLIP1)}
    refused = [
        ({"audio": "long.wav"}, "audio: the recording lasts 12.00 s, but the limit is 10.00 s"),
        ({"audio": "long.flac"}, "audio: the recording lasts longer than the limit of 10.00 s"),
        ({"audio": "nan.wav"}, "samples must be finite"),
        ({"audio": "batch.jsonl"}, "unknown format"),
        ({"audio": "absent.wav"}, "absent.wav: No such file"),
        ({"audio": "pipe"}, "not a regular file"),
        ({"audio": ""}, "audio must be the path of a file"),
        ({"prompt": "Hello"}, "prompt needs a text model, but this is a speech model"),
        ({"prompt_ids": [1], **clip}, "prompt_ids needs a text model"),
        ({"attention": "full"}, "audio is missing"),
        ({"attention": "local:3", **clip}, 'attention is "local:3", but must be "full"'),
        ({"max_tokens": 3, **clip}, "max_tokens does not apply to audio"),
        ({"logprobs": 2, **clip}, "logprobs above 0 does not apply"),
    ]
    fine = [{"audio": f"{name}.wav"} for name in ("empty", "short", "silence", "longest")]
    lines = [line for line, _ in refused] + [{**line, "logprobs": 0} for line in [*fine, clip]]
    (tmp_path / "batch.jsonl").write_text(as_batch(lines))
    done = gramline("submit", "--server", server.address, "--input", tmp_path / "batch.jsonl")
    assert done.returncode == 1
    *errors, empty, short, silence, longest, last = done.results
    for result, (_, cause) in zip(errors, refused, strict=True):
        assert result["error"]["code"] == "INVALID_ARGUMENT"
        assert cause in result["error"]["message"]
    for result in (empty, short, silence):
        assert (result["text"], result["frames"], result["words"]) == ("", [], [])
    assert silence["duration"] == 1
    assert longest["duration"] == 10
    assert last["text"] == TEXT1


def test_padding_changes_no_word_and_shifts_the_times(server, tmp_path):
    x = soundfile.read(CLIP3)[0]
    write_all(tmp_path, {"padded.wav": wav(np.pad(x, (6400, 9600)))})
    lines = [{"audio": str(path), "logprobs": 0} for path in (CLIP3, tmp_path / "padded.wav")]
    plain, padded = server.generate(lines)
    assert (padded["text"], padded["logprobs"]) == (TEXT3, plain["logprobs"])
    assert padded["frames"] == [frame + 5 for frame in plain["frames"]]
    assert padded["duration"] == pytest.approx(plain["duration"] + 1, abs=1e-3)
    for edge in ("start", "end"):
        shifted = [word[edge] + 0.4 for word in plain["words"]]
        assert [word[edge] for word in padded["words"]] == pytest.approx(shifted, abs=1e-3)


def test_phone_recordings_and_films_are_transcribed(server, tmp_path):
    names = ["alac.m4a", "pcm.mov", "phone.m4a", "moov-last.mp4", "film.webm", "bare.aac"]
    files = {"plain.wav": wav(speech())} | {name: ffmpeg_forms()[name] for name in names}
    write_all(tmp_path, files)
    log = server.stderr
    paths = [tmp_path / name for name in files]
    results = (
        start("transcribe", "--server", server.address, "--format=json", *paths).succeed().results
    )
    assert results[0]["text"] == results[1]["text"] == results[2]["text"]
    assert [bool(result["text"]) and 2.99 < result["duration"] < 3.1 for result in results] == [
        True
    ] * 7
    assert server.stderr == log


def test_a_text_model_refuses_audio():
    lines = [{"audio": str(CLIP1)}, {"prompt_ids": [1], "max_tokens": 1}]
    refused, served = gramline("run", TINY, "--input", "-", *CPU, stdin=as_batch(lines)).results
    assert "audio needs a speech model, but this is a text model" in refused["error"]["message"]
    assert served["token_ids"]
    done = gramline("transcribe", TINY, CLIP1)
    assert (done.returncode, done.stdout) == (2, "")
    assert "is a text model" in done.stderr


def test_transcribe_keeps_order_and_goes_on_after_a_failure():
    files = [CLIP3, "absent.wav", "-", *[CLIP1] * 200]
    done = gramline("transcribe", TDT, *files, *CPU, stdin=CLIP3.read_bytes())
    assert done.returncode == 1
    expected = [f"{CLIP3}\t{TEXT3}", f"-\t{TEXT3}", *[f"{CLIP1}\t{TEXT1}"] * 200]
    assert done.stdout.splitlines() == expected
    assert "absent.wav: No such file" in done.stderr
    assert "transcribed 202 of 203 recordings" in done.stderr


def test_transcribe_writes_each_format(server, tmp_path):
    def transcribe(*args):
        return start("transcribe", "--server", server.address, *args)

    assert transcribe(CLIP1).succeed().stdout == TEXT1 + "\n"
    (result,) = transcribe(CLIP3, "--format=json", "--attention", "local:5,2").succeed().results
    assert (result["id"], result["attention"]) == (str(CLIP3), "local:5,2")
    assert result["frames"] == GOLDENS["clip3-local-5-2"]["frames"]

    folder = tmp_path / "new"
    transcribe(CLIP1, CLIP3, "--format", "srt", "--output-dir", folder).succeed()
    assert sorted(os.listdir(folder)) == ["clip1.srt", "clip3.srt"]
    srt = (folder / "clip3.srt").read_text()
    cues = re.findall(r"(\d+)\n(\d\d:\d\d:\d\d,\d{3}) --> (\S{12})\n((?:.+\n)+)\n", srt)
    assert " ".join(cue[3] for cue in cues).split() == TEXT3.split()
    vtt = "".join(f"{a} --> {b}\n".replace(",", ".") + text + "\n" for _, a, b, text in cues)
    assert transcribe(CLIP3, "--format", "vtt").succeed().stdout == "WEBVTT\n\n" + vtt

    own = shutil.copy(CLIP1, tmp_path)
    for args, cause in (
        ((CLIP3, "--format=srt", "--output-dir", folder), "clip3.srt exists; give --overwrite"),
        ((CLIP1, own, "--output-dir", folder), "would both be written to"),
        ((own, "--output", own, "--overwrite"), "is one of the recordings"),
        ((CLIP1, CLIP3, "--format=vtt"), "need --output-dir"),
        ((CLIP1, "--attention", "near"), "--attention takes"),
        ((CLIP1, "--workers", 2), "no option of serve"),
        ((), "FILE is missing"),
    ):
        done = transcribe(*args).wait()
        assert done.returncode == 2
        assert cause in done.stderr
    assert (folder / "clip3.srt").read_text() == srt
    assert (tmp_path / "clip1.wav").read_bytes() == CLIP1.read_bytes()


@pytest.fixture
def asr(server):
    auth = riva.client.Auth(uri=server.address, options=[("grpc.enable_http_proxy", 0)])
    with auth.channel:
        yield riva.client.ASRService(auth)


def recognize(asr, audio, **config):
    settings = riva.client.RecognitionConfig(language_code="en-US", max_alternatives=1, **config)
    riva.client.add_word_boosting_to_config(settings, ["ferry"], 4.0)
    (result,) = asr.offline_recognize(audio, settings, future=True).result(TIME_LIMIT).results
    return result


def test_rivas_client_gets_words_and_times(server, asr):
    (ours,) = server.generate([{"audio": str(CLIP3)}])
    result = recognize(asr, CLIP3.read_bytes(), enable_word_time_offsets=True)
    (best,) = result.alternatives
    print(best.transcript, [(word.word, word.start_time, word.end_time) for word in best.words])
    assert best.transcript == TEXT3
    assert len(best.words) == len(TEXT3.split()) > 3
    assert [(word.word, word.start_time, word.end_time) for word in best.words] == [
        (word["word"], round(1000 * word["start"]), round(1000 * word["end"]))
        for word in ours["words"]
    ]
    assert best.confidence == pytest.approx(np.mean(GOLDENS["clip3-full"]["logprobs"]), abs=1e-3)
    assert result.audio_processed == pytest.approx(63999 / RATE)

    request = riva_asr_pb2.RecognizeRequest(audio=CLIP3.read_bytes(), id={"value": "mine"})
    request.config.custom_configuration["attention"] = "local:5,2"
    reply = asr.stub.Recognize(request, timeout=TIME_LIMIT)
    (best,) = reply.results[0].alternatives
    assert (reply.id.value, len(best.words)) == ("mine", 0)
    assert best.transcript == GOLDENS["clip3-local-5-2"]["text"]

    request = riva_asr_pb2.RivaSpeechRecognitionConfigRequest()
    (model,) = asr.stub.GetRivaSpeechRecognitionConfig(request, timeout=TIME_LIMIT).model_config
    assert (model.parameters["type"], model.parameters["language_code"]) == ("offline", "en-US")


def test_rivas_encodings_and_errors(asr):
    def text(audio, **config):
        return recognize(asr, audio, **config).alternatives[0].transcript

    x = speech()
    expected = text(wav(x))
    bare = {"encoding": "LINEAR_PCM", "sample_rate_hertz": RATE}
    assert text(wav(x), encoding="LINEAR_PCM", sample_rate_hertz=8000) == expected
    assert text(save(x, "RAW"), **bare) == expected
    assert text(save(np.stack([x, x], 1), "RAW"), audio_channel_count=2, **bare) == expected
    assert text(save(x, "FLAC"), encoding="FLAC") == expected
    assert text(ffmpeg_forms()["alac.m4a"], **bare) == expected
    for encoding, subtype in (("MULAW", "ULAW"), ("ALAW", "ALAW")):
        got = text(save(x, "RAW", subtype), encoding=encoding, sample_rate_hertz=8000)
        assert got == text(save(x, "WAV", subtype, 8000))
    assert text(b"", **bare) == ""

    invalid, unimplemented = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNIMPLEMENTED
    for audio, config, code, cause in (
        (bytes(CLIP1), {}, invalid, "unknown format"),  # a path is only bytes
        (bytes(1000), {"encoding": "LINEAR_PCM"}, invalid, "sample_rate_hertz is 0"),
        (bytes(1000), {"audio_channel_count": -1, **bare}, invalid, "audio_channel_count is -1"),
        (bytes(400000), bare, invalid, "the limit is 10.00 s"),
        (wav(x), {"diarization_config": {"enable_speaker_diarization": 1}}, unimplemented, "diar"),
    ):
        with pytest.raises(grpc.RpcError) as caught:
            text(audio, **config)
        assert caught.value.code() == code
        assert cause in caught.value.details()


def test_a_recording_on_standard_input_is_not_overwritten(server, tmp_path):
    clip = shutil.copy(CLIP1, tmp_path / "a.wav")
    words = ("transcribe", "--server", server.address, "-", "--output", clip, "--overwrite")
    refused = gramline(*words, launcher=["sh", "-c", 'exec "$@" <"$0"', clip])
    assert refused.returncode == 2 and "is one of the recordings" in refused.stderr
    assert clip.read_bytes() == CLIP1.read_bytes()


def test_bench_reads_the_recordings_of_a_batch_file(server, tmp_path):
    batch = tmp_path / "batch.jsonl"
    batch.write_text(as_batch([{"audio": "a.wav"}]))
    words = ("bench", "--server", server.address, "--input", batch, "--runs", 1, "--no-limits")
    missing = gramline(*words)
    assert missing.returncode == 2 and "line 1: audio: cannot read" in missing.stderr
    shutil.copy(CLIP1, tmp_path / "a.wav")
    (case,) = json.loads(start(*words, "--json").succeed().stdout)["cases"]
    (result,) = server.generate([{"audio": str(CLIP1)}])
    assert case["warm"]["audio_seconds"] == pytest.approx(result["duration"], rel=1e-4)


def test_bench_gives_times_real_time(server, tmp_path):
    page = tmp_path / "report.html"
    load = ("--audio-seconds", "2,4", "--concurrency", "1,3", "--runs", 1, "--no-warm-up")
    files = ("--html", page, "--trace", tmp_path / "trace.json")
    done = start("bench", CTC, *CPU, "--workers", 2, "--stages", 1, *load, *files, "--no-limits")
    assert re.search(r"4 s +3 +3 at once \| +\d+\.\d ", done.succeed().stdout)
    assert "times real time" in page.read_text()

    load = ("--audio-seconds", 4, "--concurrency", 2, "--runs", 1, "--no-warm-up", "--json")
    report = json.loads(start("bench", "--server", server.address, *load).succeed().stdout)
    (case,) = report["cases"]
    run = case["warm"]
    assert (case["audio_seconds"], run["audio_seconds"], run["prompt_tokens"]) == (4, 8, 100)
    assert run["times_real_time"] == pytest.approx(8 / run["total"]["seconds"], rel=1e-4)
    # The layers' matrices, two operations a weight and a frame, are most of the arithmetic.
    sizes = json.loads((TDT / "config.json").read_text())["encoder_config"]
    width, hidden = sizes["hidden_size"], sizes["intermediate_size"]
    matrices = 100 * 2 * sizes["num_hidden_layers"] * width * (7 * width + 4 * hidden)
    counted = run["total"]["arithmetic_share"] * run["limits"]["flops"] * run["total"]["seconds"]
    assert matrices < counted < 3 * matrices

    for args, cause in (
        (("--server", server.address, "--prompt-tokens", 8), "this is a speech model"),
        (("--server", server.address, "--audio-seconds", 11), "exceeds the limit of 10 s"),
        ((CTC, "--simulate"), "only text models can be simulated"),
    ):
        done = gramline("bench", *args)
        assert done.returncode == 2
        assert cause in done.stderr
