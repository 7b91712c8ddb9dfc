"""The ops as `torch.ops.dlops.*`, and `optimize`. Importing this registers the ops; so does their
first use with autograd or `torch.compile`."""

from dlops.torch.library import register

register()
