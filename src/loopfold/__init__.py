"""Looped, sparse and folded transformers, described by one layout string.

A layout is stages joined by "-", each BLOCKS[xLOOPS][e][/STRIDE]. In "1-2x4e/2-1", the second stage
has two blocks with experts, which run four times on a sequence that is pooled by 2.

Start with the help of `train_lm`, `compare`, `load`, `evaluate` or `ModelConfig`.
"""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in __init__.pyi. Each is imported on first use, so that
# `import loopfold` loads no torch.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
_NEED_AN_EXTRA = "HarnessLM", "SentenceModule", "TransformersConfig", "TransformersModel"
__all__ = [name for name in _names if name not in _NEED_AN_EXTRA]
