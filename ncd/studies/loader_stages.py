"""The loader's stages as separate workloads. Only the stages that run DALI import it."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count

from ncd.studies.timing import Work
from pipeline import Loader
from pipeline.pack.reader import Records
from pipeline.transforms import Transform, transform_records


def _create_feed_work(get_records: Callable[[], Records], batch_size: int) -> Work:
    """Return work in which DALI only copies compressed batches, as the source operator of the GPU pipeline does."""
    from nvidia.dali import Pipeline, fn

    from pipeline.dali_graph import get_inflate_inputs

    with Pipeline(batch_size=batch_size, num_threads=1, device_id=None) as pipeline:
        pipeline.set_outputs(*fn.external_source(lambda: get_inflate_inputs(get_records()), num_outputs=3))
    return lambda: len(pipeline.run()[0])


def _create_transform_work(loader: Loader, records: Records, transform: Transform) -> Work:
    if loader.decoder_gpu_index is None:
        return lambda: len(transform_records(records, transform))
    from pipeline.dali_graph import build_dali_pipeline, get_inflate_inputs

    inputs, batch_size = get_inflate_inputs(records), loader.batch_sampler.microbatch_size
    pipeline = build_dali_pipeline(
        lambda: inputs, transform, batch_size, inflate=True, device_id=loader.decoder_gpu_index, threads=loader.threads
    )
    return lambda: len(pipeline.run()[0])


def create_host_feed_work(loader: Loader) -> Work:
    """Return the host's part of GPU decoding for `loader`: sample, read, checksum and feed DALI. It needs no GPU."""
    batch_indices, read_records = count(), loader.create_reader()
    return _create_feed_work(lambda: read_records(next(batch_indices)), loader.batch_sampler.microbatch_size)


def create_loader_stages(loader: Loader, *, include_dali: bool) -> dict[str, Work]:
    """Return the stages of `loader`, with the host's DALI stages if `include_dali`. Transform stages are cumulative."""
    transform, read_records = loader.transform, loader.create_reader()
    records, sampler_indices, read_indices = read_records(0), count(), count()
    stages: dict[str, Work] = {
        "order": lambda: len(loader.batch_sampler.get_positions(next(sampler_indices))),
        "read and checksum": lambda: len(read_records(next(read_indices)).data),
    }
    if include_dali:
        stages["hand-over to DALI"] = _create_feed_work(lambda: records, loader.batch_sampler.microbatch_size)
    stages["decode"] = _create_transform_work(loader, records, Transform(transform.panel_size, transform.panel_size))
    stages["resize"] = _create_transform_work(loader, records, replace(transform, negatives=0))
    if transform.negatives:
        stages["resize and swap"] = _create_transform_work(loader, records, transform)
    if include_dali:
        stages["host cost of the GPU path"] = create_host_feed_work(loader)
    return stages
