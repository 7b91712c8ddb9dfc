"""The ops inside XLA programs. Importing this registers them; so does their first use."""

from dlops.jax.ffi import register

register()
