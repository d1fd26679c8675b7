"""cylos's losses for PyTorch: drop-ins for those of `torch.nn.functional` and `torch.nn`."""

from importlib.util import find_spec as _find_spec

if _find_spec("torch") is None:
    raise ImportError("cylos.torch needs PyTorch: install cylos[torch]")

from cylos.torch import _functional
from cylos.torch._catalogue import CATALOGUE as _CATALOGUE
from cylos.torch._custom import wrap
from cylos.torch._fusion.heads import fuse_head
from cylos.torch._fusion.layers import FusedLinear as FusedLinear  # for pickles
from cylos.torch._modules import MODULES as _MODULES
from cylos.torch._transformers import causal_lm_loss

_PUBLIC = {name: getattr(_functional, name) for name in _CATALOGUE}
_PUBLIC |= {each.__name__: each for each in (*_MODULES.values(), causal_lm_loss, fuse_head, wrap)}
globals().update(_PUBLIC)
# This is the name that a pickled model stores.
causal_lm_loss.__module__ = fuse_head.__module__ = wrap.__module__ = __name__
__all__ = sorted(_PUBLIC)
