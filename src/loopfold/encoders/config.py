"""The changes that pretraining and tasks make to an encoder's config."""

from dataclasses import replace
from typing import Any, cast

from loopfold.config.attention import Heads
from loopfold.config.encoder import Head
from loopfold.config.model import ModelConfig
from loopfold.config.parts import FeedForwardPart
from loopfold.config.stage import Loop, StageConfig

DECODER_BLOCKS = 2


def generator_of(config: ModelConfig) -> ModelConfig:
    """ELECTRA's generator: the same layout at a quarter of the size, on the same embeddings."""
    assert config.encoder

    def quarter(stage: StageConfig) -> StageConfig:
        attention, feed_forward = cast(tuple[Heads, FeedForwardPart], stage.parts)
        heads, size = attention.shape
        fewer = max(1, heads // 4)
        sizes: dict[str, Any] = {"head_size": max(2, heads * size // (4 * fewer))}
        sizes |= {field: fewer for field, option in attention.flags.items() if option == "heads"}
        feed_forward = replace(feed_forward, hidden=max(1, (feed_forward.hidden or 0) // 4))
        return replace(stage, attention=replace(attention, **sizes), feed_forward=feed_forward)

    head = Head(task="masked", activation="gelu_tanh")
    return replace(
        config,
        width=max(2, config.width // 4),
        stages=tuple(map(quarter, config.stages)),
        encoder=replace(config.encoder, head=head, embed_width=config.embed_width),
    )


def with_decoder(config: ModelConfig) -> ModelConfig:
    """Adds blocks like the first at full length, unless the model ends there already."""
    if config.shapes[-1].stride == 1:
        return config
    stage = replace(config.stages[0], loop=Loop())
    layout = f"{config.layout}-{DECODER_BLOCKS}{'e' if config.shapes[0].experts else ''}"
    return replace(config, layout=layout, stages=(*config.stages, stage))


def without_decoder(config: ModelConfig) -> ModelConfig:
    """Ends with the last of the coarsest stages."""
    shapes = config.shapes
    kept = 1 + max(range(len(shapes)), key=lambda index: (shapes[index].stride, index))
    return replace(config, layout="-".join(map(str, shapes[:kept])), stages=config.stages[:kept])
