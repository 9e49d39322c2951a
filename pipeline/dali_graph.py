"""The DALI pipeline that decodes on a GPU: inflate, resize, and swap in negative candidates."""

from collections.abc import Callable
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn
from nvidia.dali.types import DALIInterpType

from pipeline.pack.format import LENGTH_BYTES
from pipeline.pack.reader import Records
from pipeline.problem import PANELS
from pipeline.sampler import get_swap_indices
from pipeline.transforms import Transform


def get_inflate_inputs(records: Records) -> list[Any]:
    """Return the inflate operator's inputs for `records`: their bytes, and each raw LZ4 block's offset and size."""
    sizes = records.blocks - LENGTH_BYTES
    return [records.data, records.blocks.cumsum(axis=1, dtype=np.int32) - sizes, sizes]


def _resize_panels(panels: Any, transform: Transform, batch_size: int) -> Any:
    input_size, output_size = transform.panel_size, transform.image_size
    if output_size == input_size:
        return panels
    options: dict[str, Any] = {"interp_type": DALIInterpType.INTERP_LINEAR, "antialias": True}
    if not transform.smooth:
        # DALI samples pixel centers. Shifting the ROI by half an output pixel gives floor(i * input / output).
        start = -0.5 * input_size / output_size + min(1e-3, 0.5 / output_size)
        roi = {"roi_start": [start] * 2, "roi_end": [input_size + start] * 2}
        options = {"interp_type": DALIInterpType.INTERP_NN, "antialias": False, **roi}
    return fn.resize(panels, size=[output_size] * 2, minibatch_size=min(batch_size * PANELS, 1024), **options)


def _swap_negatives(panels: Any, inputs: list[Any], negatives: int) -> Any:
    """Replace each problem's last `negatives` candidates by those of the problem that `inputs[-1]` indexes."""
    if not negatives:
        return panels
    start = PANELS - negatives
    return fn.cat(panels[:start], fn.permute_batch(panels[start:], indices=inputs[-1]), axis=0)


def build_dali_pipeline(
    feed_inputs: Callable[[], list[Any]],
    transform: Transform,
    batch_size: int,
    *,
    inflate: bool = False,
    device_id: int | None = None,
    threads: int = 1,
    depth: int = 2,
) -> Pipeline:
    """Build a pipeline that applies `transform` to up to `batch_size` problems, and outputs uint8 [B, 16, S, S].

    With `inflate`, `feed_inputs` returns the result of `get_inflate_inputs`, and all operators run on GPU `device_id`.
    Inflate has no CPU backend, so without it `feed_inputs` returns one input, the decoded pixels, which DALI does not
    copy. `threads` is DALI's thread count, and `depth` the number of batches in flight.
    """

    def get_inputs() -> list[Any]:
        inputs = feed_inputs()
        return [*inputs, get_swap_indices(len(inputs[0]))] if transform.negatives else inputs

    layouts = ["", "", ""] if inflate else ["CHW"]
    if transform.negatives:
        layouts.append("")
    pipeline = Pipeline(batch_size=batch_size, num_threads=threads, device_id=device_id, prefetch_queue_depth=depth)
    with pipeline:
        panels, *inputs = fn.external_source(get_inputs, num_outputs=len(layouts), layout=layouts, no_copy=not inflate)
        if inflate:
            panels = fn.decoders.inflate(
                panels.gpu(),
                shape=[transform.panel_size] * 2,
                chunk_offsets=inputs[0],
                chunk_sizes=inputs[1],
                layout="HW",
                sequence_axis_name="C",
            )
        if transform.image_size < transform.panel_size:  # the swap copies, so it runs at the smaller resolution
            panels = _swap_negatives(_resize_panels(panels, transform, batch_size), inputs, transform.negatives)
        else:
            panels = _resize_panels(_swap_negatives(panels, inputs, transform.negatives), transform, batch_size)
        pipeline.set_outputs(panels)
    return pipeline
