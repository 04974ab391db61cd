"""`loopfold plan`"""

import logging
from dataclasses import replace

from loopfold.config.cost import cost
from loopfold.config.encoder import EncoderConfig
from loopfold.config.footprint import Footprint
from loopfold.config.presets import names_preset, preset_training
from loopfold.config.recipe import Recipe
from loopfold.config.schedule import Visit, schedule
from loopfold.jobs.configure import DEFAULT_VOCABULARY, from_layout, from_preset, override
from loopfold.jobs.options import Plan, Result, takes
from loopfold.report.diagram import diagram

log = logging.getLogger(__name__)

DEFAULT_WIDTH = 256


@takes(Plan)
def plan(options: Plan) -> Result:
    """A layout's or preset's diagram, parameters, MACs and cache size, and what training needs."""
    recipe = Recipe()
    if names_preset(options.layout):
        config = from_preset(options.layout, options, options.vocab_size)
        recipe, _ = preset_training(options.layout)
    else:
        width = DEFAULT_WIDTH if options.width is None else options.width
        vocabulary = DEFAULT_VOCABULARY if options.vocab_size is None else options.vocab_size
        config = from_layout(options.layout, options, width, vocabulary)
    if options.encoder and config.encoder is None:
        config = replace(config, encoder=EncoderConfig())
    if config.shapes[-1].stride > 1 and config.encoder is None:
        log.warning(
            "A language model must end at stride 1, as %s-1 does. For an encoder add --encoder.",
            config.layout,
        )
    counted = cost(config, options.loops, options.recompute)
    recipe = override(recipe, batch_size=options.batch_size, optimizer=options.optimizer)
    rows = recipe.rows_for_each(options.processes)
    at_once = min(options.micro_batch or rows, rows)
    activations = at_once * config.context * counted.activation_bytes_per_token
    footprint = Footprint(config, recipe.optimizer, options.processes, options.shard)
    micro_batches = -(-rows // at_once)
    return {
        "diagram": diagram(config, options.loops),
        "layout": config.layout,
        "width": config.width,
        "vocab_size": config.vocab_size,
        "context": config.context,
        "block_visits": sum(isinstance(step, Visit) for step in schedule(config, options.loops)),
        "parameters": counted.parameters,
        "macs_per_token": counted.macs_per_token,
        "cache_bytes_per_token": counted.cache_bytes_per_token,
        "batch_size": recipe.batch_size,
        "training_bytes_per_process": footprint.peak_bytes(activations, micro_batches),
        "sent_bytes_per_step": footprint.sent_bytes(micro_batches),
    }
