"""A CUDA graph's rules on a CPU: a recording runs nothing, and a replay runs no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "is_nonzero"}


class Recorded(TorchDispatchMode):
    """Stands in for `Graph`. Every operator is replayed on the memory that it first had."""

    replays = 0

    def __init__(self, function, inputs, pool=None):
        super().__init__()
        self.inputs, self.calls, self.overwritten = inputs, [], []
        with self:
            self.output = function()
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert operator.overloadpacket.__name__ not in READS, operator
        for declared, value in zip(operator._schema.arguments, arguments, strict=False):
            if declared.alias_info and declared.alias_info.is_write:
                self.overwritten += [(t.data, t.data.clone()) for t in tree_leaves(value)]
        result = operator(*arguments, **keywords or {})
        if not (operator.is_view or operator.namespace == "profiler"):
            call = operator, arguments, keywords or {}, result
            self.calls.append(tree_map_only(torch.Tensor, lambda t: t.data, call))
        return result

    def __call__(self, values):
        Recorded.replays += 1
        for static, value in zip(self.inputs, values, strict=True):
            static.copy_(value)
        for operator, arguments, keywords, result in self.calls:
            made = tree_leaves(operator(*arguments, **keywords))
            for old, new in zip(tree_leaves(result), made, strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.output.clone()

    def pool(self):
        return None


class Reads(TorchDispatchMode):
    """Notes each operator whose result a GPU's host would have to wait for."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        masks = name.startswith("index") and any(
            torch.is_tensor(leaf) and leaf.dtype == torch.bool
            for leaf in tree_leaves(arguments[1:2])
        )
        if name in READS or masks or name == "_linalg_eigh":
            self.found.append(name)
        return operator(*arguments, **keywords or {})
