"""Ten-second 340x256 H.264 files -> a random clip of 16 frames at stride 4, at 112x112."""

import random
import shutil
import subprocess
from itertools import count

from benchmarks import peers
from benchmarks.job import Job, epochs_of

FILES, ITEMS, BATCH = 8, 128, 8
FRAMES, STRIDE, SIZE = 16, 4, 112
#: The peers are told these, as a prepared list of files would tell them.
LENGTH, FPS = 300, 30
SPAN = (FRAMES - 1) * STRIDE + 1
PHOTOS = ("astronaut", "coffee", "chelsea", "rocket")


def make_data(root):
    """Film each photograph with a swaying camera and grain, while another crosses it."""
    import skimage.data
    from PIL import Image

    (root / "scenes").mkdir()
    for name in PHOTOS:
        Image.fromarray(getattr(skimage.data, name)()).resize((900, 680)).save(root / f"{name}.ppm")
    for n in range(FILES):
        behind, before = PHOTOS[n % 4], PHOTOS[(n + 1 + n // 4) % 4]
        graph = (
            "[0]format=yuv420p,loop=-1:1,"
            f"crop=680:512:110+100*sin(t*{0.5 + n / 8}):84+80*cos(t)[a];"
            "[1]scale=260:200,format=yuv420p,loop=-1:1[b];"
            f"[a][b]overlay=210+200*sin(t*1.7+{n}):150+140*cos(t*1.1),"
            "scale=340:256,noise=alls=4:allf=t"
        )
        inputs = [part for p in (behind, before) for part in ("-r", str(FPS), "-i", f"{p}.ppm")]
        # x264's defaults, but for the keyframes.
        coding = ["-c:v", "libx264", "-g", "60", "-sc_threshold", "0", "-frames:v", str(LENGTH)]
        command = ["ffmpeg", "-v", "error", *inputs, "-filter_complex", graph, *coding]
        subprocess.run([*command, f"scenes/{n:03}.mp4"], cwd=root, check=True)
    for n in range(FILES, ITEMS):
        shutil.copy(root / f"scenes/{n % FILES:03}.mp4", root / f"scenes/{n:03}.mp4")


job = Job(
    title=f"{FRAMES} frames at stride {STRIDE} from 340x256 H.264, at {SIZE}x{SIZE}",
    items=ITEMS,
    describe=lambda batch: f"{batch.dtype} {tuple(batch.shape)}",
    expected=f"torch.uint8 {(BATCH, FRAMES, 3, SIZE, SIZE)}",
    make_data=make_data,
)


@job.loader("spdl_nodes", imports=("torch", "torchcodec", "spdl_nodes.vision", "spdl_nodes.media"))
def ours(root, workers):
    import spdl_nodes as sn
    from spdl_nodes import media
    from spdl_nodes import vision as V

    loader = (
        sn.video_folder(root)
        .shuffle(seed=0)
        .batch(BATCH)
        .fields(video=[media.RandomClip(FRAMES, STRIDE), V.Resize((SIZE, SIZE))], workers=workers)
        .prefetch(2)
    )
    return lambda: (batch["video"] for batch in loader)


class Clips:
    """Gives `decode(path, first frame)` for a random clip of each file in turn."""

    def __init__(self, root, decode):
        self.paths, self.decode = sorted(map(str, root.glob("*/*.mp4"))), decode

    def __call__(self, index):
        return self.decode(self.paths[index % ITEMS], random.randint(0, LENGTH - SPAN))


def in_dataloader(clips, workers):
    from torch.utils.data import DataLoader

    loader = DataLoader(
        peers.Mapped(clips), BATCH, sampler=count(), num_workers=workers, in_order=False
    )
    return epochs_of(ITEMS // BATCH, loader)


def with_torchcodec(path, first):
    from torch.nn.functional import interpolate
    from torchcodec.decoders import VideoDecoder

    # At a constant rate no scan is needed. Resizing in torch beats the decoder's own Resize.
    decoder = VideoDecoder(path, seek_mode="approximate")
    frames = decoder.get_frames_in_range(first, first + SPAN, STRIDE).data
    return interpolate(frames, (SIZE, SIZE), mode="bilinear", antialias=True)


@job.loader("dataloader-torchcodec", imports=("torch", "torchcodec"))
def dataloader_torchcodec(root, workers):
    return in_dataloader(Clips(root, with_torchcodec), workers)


def with_pyav(path, first):
    """It skips the non-reference frames that are not wanted, and stops at the last that is."""
    import av
    import numpy as np
    import torch
    from av.video.reformatter import VideoReformatter

    clip, scaler = np.empty((FRAMES, SIZE, SIZE, 3), np.uint8), VideoReformatter()
    with av.open(path) as container:
        stream = container.streams.video[0]
        codec = stream.codec_context
        codec.thread_count = 1
        tick = round(1 / (FPS * stream.time_base))
        slots = {(first + STRIDE * slot) * tick: slot for slot in range(FRAMES)}
        container.seek(first * tick, stream=stream)

        def frames():
            unread = set(slots)
            for packet in container.demux(stream):
                codec.skip_frame = "DEFAULT" if packet.pts in unread else "NONREF"
                unread.discard(packet.pts)
                yield from codec.decode(packet)
                if not unread:
                    break
            yield from codec.decode(None)

        for frame in frames():
            if frame.pts in slots:
                small = scaler.reformat(frame, SIZE, SIZE, "rgb24", threads=1)
                clip[slots.pop(frame.pts)] = small.to_ndarray()
    assert not slots
    return torch.from_numpy(clip).permute(0, 3, 1, 2)


@job.loader("dataloader-pyav-skipping", imports=("torch", "av"))
def dataloader_pyav(root, workers):
    return in_dataloader(Clips(root, with_pyav), workers)


def in_spdl(clips, workers):
    import torch
    from spdl.pipeline import PipelineBuilder

    pipeline = (
        PipelineBuilder()
        .add_source(count())
        .pipe(clips, concurrency=workers)
        .aggregate(BATCH)
        .pipe(torch.stack)
        .add_sink(2)
        .build(num_threads=workers + 1)
    )
    pipeline.start()
    return epochs_of(ITEMS // BATCH, pipeline)


def with_spdl(path, first):
    import spdl.io

    # The window opens half a frame early, so that rounding cannot lose the first.
    window = (max(first - 0.5, 0) / FPS, (first + SPAN - 0.5) / FPS)
    packets = spdl.io.demux_video(path, timestamp=window)
    scale = spdl.io.get_video_filter_desc(
        scale_width=SIZE, scale_height=SIZE, scale_mode=None, scale_algo="bilinear"
    )
    wanted = f"trim=start={window[0]}:end={window[1]},select=not(mod(n\\,{STRIDE})),{scale}"
    frames = spdl.io.decode_packets(packets, filter_desc=wanted)
    return spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)


@job.loader("spdl-io", imports=("torch", "spdl.io", "spdl.pipeline"))
def spdl_loader(root, workers):
    return in_spdl(Clips(root, with_spdl), workers)


@job.loader("spdl-pyav-skipping", imports=("torch", "av", "spdl.pipeline"))
def spdl_pyav(root, workers):
    return in_spdl(Clips(root, with_pyav), workers)
