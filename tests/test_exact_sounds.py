"""Sounds, alone and among other media, against stock vLLM."""

import base64
import io

import numpy as np
import pytest
import soundfile

from tokenside.client import CallError
from tokenside.core.fast_paths import ALL_PATHS
from tokenside.providers.upstream.version import at_least

from .support import folders
from .support.bodies import chat, image, picture, prose, text
from .support.clips import asking, claiming, clip, part, sound
from .support.memory import watch_peak
from .support.processes import SIDECAR, Sidecar
from .support.setups import on

MODELS = ("omni", "qwen2-audio")
SOUNDS = {
    "wav": {"seconds": 1.37},
    "mp3": {"seconds": 2.1, "kind": "mp3", "rate": 44_100},
    "flac": {"seconds": 0.73, "kind": "flac"},
    "stereo": {"channels": 2, "rate": 48_000},
    "8 kHz": {"seconds": 2, "rate": 8000},
    "over 30 s": {"seconds": 33, "kind": "flac"},
}


def listen(*files, **fields):
    return asking(*(part("audio", file) for file in files), **fields)


@on(*MODELS)
@pytest.mark.parametrize("name", SOUNDS)
def test_a_sound_is_laid_out_with_no_spectrogram(pair, name):
    pair.lays_out(listen(sound(**SOUNDS[name])))


@on(*MODELS)
def test_each_way_to_send_a_sound_and_each_payload(pair):
    file = sound(1.5, 330)
    spoken = {"data": base64.b64encode(file).decode(), "format": "wav"}
    pair.lays_out(asking({"type": "input_audio", "input_audio": spoken}), typed=False)
    pair.lays_out(listen(file, clip(), file, payload="metadata"))  # The clip for its sound track.
    pair.renders(listen(file, file, payload="tensors"))
    features = pair.client.chat(
        listen(file, sound()), media_payload="MEDIA_PAYLOAD_SOURCE"
    ).features
    assert [one.source for one in features] == [file, sound()]


@on("qwen2-audio")
def test_a_resent_sound_is_not_decoded_again(pair):
    messages = [[part("audio", sound(4, 550)), text("What is this?")]]
    pair.lays_out(chat(*messages, mm_payload="none"))
    for turn in range(2):
        messages += {"role": "assistant", "content": "A tone."}, f"And at second {turn}?"
        body = chat(*messages, mm_payload="none")
        assert pair.lookups(lambda body=body: pair.lays_out(body))["files"] == (3, 0)


@on(*MODELS)
def test_a_file_that_is_no_sound_or_too_short_is_refused(pair):
    for file in (b"junk", sound(0.001)):
        pair.refuses(listen(file))
    pair.lays_out(listen(sound()))


@on("omni")
def test_a_small_file_that_is_or_claims_to_be_huge_is_refused_in_little_memory(pair):
    soundfile.write(hour := io.BytesIO(), np.zeros(8000 * 3600, np.int16), 8000, format="flac")
    cases = {"DURATION_S": hour.getvalue(), "--max-clip-frames": claiming(10**8, clip())}
    for words, file in cases.items():
        peak_mib = watch_peak(*(process.pid for process in pair.sidecar.processes()))
        with pytest.raises(CallError, match=f"INVALID_ARGUMENT.*{words}"):
            pair.client.chat(listen(file))
        assert peak_mib() < 100


@on("omni")
@pytest.mark.parametrize("modality", ["video", "audio"])
def test_a_playlist_opens_no_other_file(pair, tmp_path, modality):
    (tmp_path / "own.mp4").write_bytes(clip())
    named = tmp_path / "own.mp4"
    for playlist in (
        f"ffconcat version 1.0\nfile {named}\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{named}\n#EXT-X-ENDLIST\n",
    ):
        with pytest.raises(CallError, match="INVALID_ARGUMENT"):
            pair.client.chat(asking(part(modality, playlist.encode())))


@pytest.mark.families
@pytest.mark.same_encoder
def test_a_missing_decoder_stops_the_start(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['soundfile'] = None")
    how = {"launcher": SIDECAR, "env": {"PYTHONPATH": str(tmp_path)}}
    sidecar = Sidecar(folders.model("qwen2-audio"), **how)
    try:
        assert sidecar.popen.wait(120) != 0
    finally:
        sidecar.stop()
    assert "a package for them is missing (import of soundfile" in sidecar.log


@on("omni")
def test_all_modalities_in_one_prompt(pair):
    parts = part("audio", sound()), image(picture()), part("video", clip()), part("audio", sound(2))
    pair.renders(asking(*parts), may_step_aside=["image_layout"])


@on("omni")
@pytest.mark.parametrize("opening", [[], [prose()[:5000], {"role": "assistant", "content": "So."}]])
def test_a_request_may_ask_for_a_clips_sound_too(pair, opening):
    body = chat(*opening, [part("video", clip()), text("What is this?")], mm_payload="none")
    for wanted in (False, True, False):
        options = {"mm_processor_kwargs": {"use_audio_in_video": wanted}}
        # The spans of a clip and of its sound overlap, which only stock vLLM's reply can check.
        is_taken = at_least(0, 35) or not wanted  # Older versions refuse any overlap.
        reply = pair.renders_if(is_taken, body | options, typed=None, may_step_aside=ALL_PATHS)
        assert not is_taken or ("audio" in reply["features"]["mm_hashes"]) == wanted
