"""Files that torchcodec's scan cannot index."""

from numbered_videos import COUNT, ffmpeg, folder, numbers, video

from spdl_nodes import media


def test_frames_before_time_zero_are_kept():
    # MPEG-TS's clock wraps after 2**33 ticks, and FFmpeg counts back from there.
    ffmpeg(f"-i {video('b_frames.mp4').name} -c copy -output_ts_offset 95441.5 wraps.ts")
    path = folder() / "wraps.ts"
    loaded = media.load_video(path)
    assert loaded.pts[0] < 0 < loaded.pts[-1]
    assert numbers(loaded.data) == list(range(COUNT))
    assert numbers(media.load_video(path, [39, 0, 14]).data) == [39, 0, 14]


def test_an_avi_from_a_pipe_whose_header_claims_a_billion_frames():
    piped = ffmpeg(f"-i {video('mjpeg.avi').name} -c copy -f avi -")
    assert numbers(media.load_video(piped, [-1, 0, 14]).data) == [39, 0, 14]
