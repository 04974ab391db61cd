"""The encoder as a kind of model, and the changes that pretraining and tasks make to its config."""

from dataclasses import replace
from typing import Any, cast

from loopfold.config.attention import Heads
from loopfold.config.encoder import Head
from loopfold.config.kind import ModelKind
from loopfold.config.model import MAX_VOCABULARY, ModelConfig
from loopfold.config.parts import FeedForwardPart, PartCost
from loopfold.config.stage import Loop, StageConfig, norm_parameters
from loopfold.errors import require, require_range

DECODER_BLOCKS = 2


class EncoderKind(ModelKind):
    noun = "an encoder"
    model = "models.encoder:Encoder"
    evaluate = "encoders.evaluate:evaluate_encoder"
    predict = "encoders.evaluate:predict_file"
    export_format = "onnx"
    source = ", as from train mlm or the hub"

    def check(self, config: ModelConfig) -> None:
        encoder = config.encoder
        assert encoder
        require_range("vocab_size", config.vocab_size, 1, MAX_VOCABULARY)
        if encoder.head and encoder.head.per_token:
            config.require_full_length_output("a head for each token")
        if not (encoder.summarises_first_only or encoder.pools_each_token_once):
            config.require_full_length_output(f"a {encoder.summary} summary")
        if encoder.head and encoder.head.task == "masked" and not encoder.head.activation:
            require(config.embed_width == config.width, "this masked head needs a hidden layer")
        if config.learned_positions:
            require_range(
                "with learned positions, max_length", encoder.max_length, 1, config.context
            )

    def embedding_and_head_cost(self, config: ModelConfig) -> tuple[PartCost, PartCost]:
        assert config.encoder
        encoder, width, embed = config.encoder, config.width, config.embed_width
        projection = width if encoder.embed_width else 0
        tables = (config.vocab_size + encoder.token_types) * embed
        tables += norm_parameters(encoder.embed_norm, embed)
        input_map = PartCost(tables + (embed + 1) * projection, embed * projection, 0)
        layers = zip(encoder.summary_layers, encoder.summary_widths(width), strict=False)
        of_summary = sum(layer.parameters(inputs) for layer, inputs in layers)
        if encoder.head is None:
            return input_map, PartCost(of_summary, 0, 0)
        outputs, is_tied = encoder.head.outputs(config.vocab_size), encoder.head.task == "masked"
        inputs = embed if is_tied else width  # of the last layer
        hidden = inputs if encoder.head.activation else 0
        # A masked head has a norm after its hidden layer, and its last matrix is the embeddings.
        parameters = (width + 1) * hidden + outputs + (0 if is_tied else inputs * outputs)
        parameters += 2 * hidden if is_tied or encoder.head.norm else 0
        macs = width * hidden + inputs * outputs
        return input_map, PartCost(parameters + of_summary, macs, outputs // 2 + 3 * hidden)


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
