"""The audio jobs: decode ten seconds of CD-quality stereo, and bring it to 16 kHz mono."""

import random
from functools import partial

from benchmarks import peers
from benchmarks.job import Job, epochs_of

COUNT, BATCH, SECONDS = 64, 8, 10
FILE_RATE, RATE = 44_100, 16_000
TORCHCODEC = ("torch", "torchcodec.decoders")
in_epochs = partial(epochs_of, COUNT // BATCH)


def write_sounds(extension, folder):
    """Notes with overtones above a little noise, which FLAC halves, as it does music."""
    import numpy as np
    import torch
    from torchcodec.encoders import AudioEncoder

    time = np.arange(SECONDS * FILE_RATE) / FILE_RATE
    for number in range(BATCH):
        rng = np.random.default_rng(number)
        pitch = rng.uniform(100, 600, (2, 4 * SECONDS))[:, (4 * time).astype(int)]
        notes = sum(np.sin(2 * np.pi * n * pitch * time) / n for n in range(1, 6))
        samples = 0.3 * notes * np.exp(-12 * (time % 0.25)) + rng.normal(0, 0.002, notes.shape)
        encoder = AudioEncoder(torch.from_numpy(samples).float(), sample_rate=FILE_RATE)
        data = encoder.to_tensor(extension).numpy()
        for copy in range(number, COUNT, BATCH):
            (folder / f"{copy:02}.{extension}").write_bytes(data)


def ours(extension, folder, workers):
    import spdl_nodes as sn
    from spdl_nodes import media

    files = sn.list_files(folder, f"*.{extension}").map(lambda file: {"audio": file})
    steps = [media.DecodeAudio(RATE, channels=1)]
    loader = files.shuffle(seed=0).batch(BATCH).fields(audio=steps, workers=workers).prefetch(2)
    return lambda: (batch["audio"] for batch in loader)


def torchcodec_decoder(extension):
    import torch
    from torchcodec.decoders import AudioConverter, AudioDecoder, RawAudioSamples, WavDecoder

    def any_file(path):
        return AudioDecoder(path, sample_rate=RATE, num_channels=1).get_all_samples().data

    def wav_file(path):
        """Nearly twice as fast, because FFmpeg does not probe the file."""
        read, converter = WavDecoder(path).get_all_samples(), AudioConverter(RATE, 1)
        raw = RawAudioSamples(read.data.contiguous(), read.sample_rate, 0, 0.0, SECONDS)
        return torch.cat([converter.convert(raw).data, converter.drain().data], 1)

    return wav_file if extension == "wav" else any_file


def spdl_decoder(extension):
    import spdl.io

    filters = spdl.io.get_audio_filter_desc(sample_rate=RATE, num_channels=1)
    # For WAV: no probing for compressed audio inside, and large packets.
    quick = {"max_probe_packets": "1", "max_size": "262144"} if extension == "wav" else None
    config = spdl.io.demux_config(format=extension, format_options=quick)
    load = partial(spdl.io.load_audio, filter_desc=filters, demux_config=config)
    return lambda path: spdl.io.to_torch(load(path))


def batch_reader(decoder, extension, folder):
    import torch

    torch.set_num_threads(1)  # The workers are the parallelism.
    decode, paths = decoder(extension), sorted(map(str, folder.glob(f"*.{extension}")))
    return lambda _: torch.stack([decode(path) for path in random.sample(paths, BATCH)])


def in_processes(decoder, extension, folder, workers):
    return in_epochs(peers.dataloader(batch_reader(decoder, extension, folder), workers))


def in_spdl(decoder, extension, folder, workers):
    from itertools import count

    from spdl.pipeline import PipelineBuilder

    read = batch_reader(decoder, extension, folder)
    builder = PipelineBuilder().add_source(count()).pipe(read, concurrency=workers)
    pipeline = builder.add_sink(2).build(num_threads=workers)
    pipeline.start()
    return in_epochs(pipeline)


def audio_job(extension):
    job = Job(
        title=f"{COUNT} {extension.upper()} files, 10 s of 44.1 kHz stereo -> 16 kHz mono",
        items=COUNT,
        make_data=partial(write_sounds, extension),
        describe=lambda batch: f"{batch.dtype} {tuple(batch.shape)}",
        expected=f"torch.float32 {(BATCH, 1, SECONDS * RATE)}",
    )
    job.loader("spdl_nodes", imports=(*TORCHCODEC, "spdl_nodes.media._audio_fields"))(
        partial(ours, extension)
    )
    for name, run, decoder, imports in [
        ("dataloader-torchcodec", in_processes, torchcodec_decoder, TORCHCODEC),
        ("spdl-torchcodec", in_spdl, torchcodec_decoder, (*TORCHCODEC, "spdl.pipeline")),
        ("spdl-io", in_spdl, spdl_decoder, ("torch", "spdl.pipeline", "spdl.io")),
    ]:
        job.loader(name, imports=imports)(partial(run, decoder, extension))
    return job
