import pytest
import soundfile
from audio_samples import ENCODINGS, RATE, ffmpeg, sound


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """A folder with `a.wav`, the same in each of `ENCODINGS`, and a short `film.mp4`."""
    folder = tmp_path_factory.mktemp("recordings")
    soundfile.write(folder / "a.wav", sound().T, RATE)
    outputs = [part for name, how in ENCODINGS.items() for part in (how, folder / name)]
    film = "-map 1 -map 0 -t 2 -c:v libx264 -preset veryfast -g 10 -pix_fmt yuv420p"
    ffmpeg("-i", folder / "a.wav", *outputs)
    pictures = "-f lavfi -i testsrc=size=64x48:rate=10"
    ffmpeg(
        *("-i", folder / "a.wav", pictures, film, folder / "film.mp4"),
        *("-map 1 -t 0.3 -c:v mpeg4", folder / "silent.mp4"),
    )
    return folder
