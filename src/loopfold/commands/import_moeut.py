"""`loopfold import moeut`"""

from dataclasses import replace

from loopfold.commands.options import ImportMoeut
from loopfold.config.cost import cost
from loopfold.config.options import Result, takes
from loopfold.data.text.tokenizer import given_tokenizer
from loopfold.folders import exclusive
from loopfold.interop.moeut import read_moeut
from loopfold.models.folder import write_model
from loopfold.training.run_folder import require_no_model


@takes(ImportMoeut)
def import_moeut(options: ImportMoeut) -> Result:
    """Writes a checkpoint of the MoEUT authors' code as a model folder."""
    require_no_model(options.out)  # before the long read
    model = read_moeut(options.file, options.depth, options.ff_active, options.attention_active)
    if options.tokenizer is not None:
        tokenizer = given_tokenizer(options.tokenizer)
        model.config.require_vocabulary(tokenizer.size, options.tokenizer)
        model.tokenizer_json = tokenizer.to_json()
        model.config = replace(model.config, end_token=tokenizer.end)
    with exclusive(options.out):
        require_no_model(options.out)
        write_model(model, model.state_dict(), options.out)
    return {
        "out": str(options.out),
        "layout": model.config.layout,
        "width": model.config.width,
        "parameters": cost(model.config).parameters,
    }
