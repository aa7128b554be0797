"""Encode jobs, and the size of each encoder."""

from rayprh.config import EncoderSpec, Sweep
from rayprh.stages import encode
from rayprh.stages.encode import EncodeJobSpec
from rayprh.stages.job import Job, JobTags
from rayprh.store import Store, compute_cache_key
from rayprh.study.cost_model import EncoderSize
from rayprh.study.env_data import EnvData
from rayprh.study.feature_storage import order_shards
from rayprh.study.graph import Graph


def get_encoder_size(name: str, spec: EncoderSpec, store: Store, allow_loading: bool) -> EncoderSize:
    """Return the output shape and cost of the encoder `name`.

    With `allow_loading`, an encoder that is not built in is checked and measured once, and `store`
    records its shape. Otherwise the shape of an unrecorded encoder is a default estimate.
    """
    size = EncoderSize.from_name(name, spec.features)
    if not size.is_estimated:
        return size
    key = compute_cache_key(spec)
    record = store.read_record("encoder", key)
    if record is None and allow_loading:
        from rayprh.encoders.encoder import check_encoder, load_encoder

        record = dict(zip(("tokens", "width"), check_encoder(load_encoder(spec, "cpu")), strict=True))
        store.write_record("encoder", key, record)
    return (
        size._replace(tokens=record["tokens"], width=record["width"], is_estimated=False) if record else size
    )


def add_features(
    graph: Graph,
    sweep: Sweep,
    env_data: EnvData,
    name: str,
    encoder: EncoderSpec,
    size: EncoderSize,
    shard_count: int | None = None,
) -> Job[EncodeJobSpec]:
    """Add the job that stores the features of `shard_count` shards, held-out first; by default those only."""
    if shard_count is None:
        shard_count = sum(shard.startswith("val") for shard in env_data.lengths)
    shards = order_shards(env_data)[:shard_count]
    job = Job(
        encode.STAGE,
        f"{env_data.env}/{name}",
        EncodeJobSpec(encoder=encoder, precision=sweep.precision),
        tuple(shards),
        {"data": env_data.data},
        size.estimate_encoding_cost(sum(map(env_data.count_frames, shards))),
        tags=JobTags(env_data.env, name),
    )
    return graph.add(job)
