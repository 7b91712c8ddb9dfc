"""The loops over a clip in diffusers' Wan and Qwen-Image VAEs, whose next calls can be foreseen.

Their encoders and decoders are causal, so several chunks at once give what they give one by one.
That transforms and copies each layer's earlier frames less often. And nobody reads the cache that
the last chunk leaves. A model with a foreign or patched part has neither guarantee.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .watchers import having, modules_of, watcher

CACHE = "feat_cache"
_CLASSES = ("AutoencoderKLWan", "AutoencoderKLQwenImage", "AutoencoderKLQwenImage21")
_PLAIN = (nn.Conv2d, nn.Dropout, nn.Identity, nn.ModuleList, nn.Sequential, nn.SiLU, nn.ZeroPad2d)
_TIME = 2
# Chunks at once. Their number times a frame's pixels is limited, which bounds the memory.
_COUNTS, _MOST_PIXELS = (4, 2), 1 << 21


class UnforeseenError(Exception):
    """The loop is not the known one, and the call must start again without a `Loop`."""


def _is_stock(kind: type, *methods: str) -> bool:
    functions = (getattr(kind, name, nn.Module.forward) for name in methods)
    homes = (getattr(each, "__globals__", {}).get("__name__", "") for each in functions)
    return all(home.startswith(("torch.", "diffusers.")) for home in homes)


def _is_patched(modules: Sequence[nn.Module], *methods: str) -> bool:
    has_own = any([*having(modules, name)] for name in methods)
    return has_own or not all(_is_stock(kind, *methods) for kind in {*map(type, modules)})


def _place(x: Tensor) -> Any:
    return x.data_ptr(), x.shape, x.stride(), x.dtype


class Loop:
    def __init__(self, part: nn.Module, clip: Tensor, gathers: bool) -> None:
        self.part, self._clip, self._gathers = part, clip, gathers
        self._cache: Any = None
        self._frames = self._calls = self._count = 0
        self._ready = deque[tuple[Any, Tensor]]()  # each with the place of its chunk

    @classmethod
    def of(cls, vae: nn.Module, method: str, clip: Any, gathers: bool) -> "Loop | None":
        """For a call of `encode` or `decode`. Unless it `gathers`, chunks run one by one."""
        home = type(vae).__module__
        if type(vae).__name__ not in _CLASSES or not home.startswith("diffusers."):
            return None
        if not isinstance(clip, Tensor) or clip.ndim != 5 or getattr(vae, "use_tiling", False):
            return None
        if not _is_stock(type(vae), method) or _is_patched([vae], f"_{method}", "clear_cache"):
            return None
        part = vae.get_submodule(f"{method}r")
        modules = modules_of(part)
        if not all(kind.__module__ == home or kind in _PLAIN for kind in {*map(type, modules)}):
            return None
        if _is_patched(modules, "forward", "_conv_forward") or watcher(modules):
            return None
        if any(isinstance(x, nn.Dropout) and x.p for x in modules if x.training):
            return None
        return cls(part, clip, gathers)

    def step(self, run: Callable[[Tensor, bool], Any], x: Tensor, cache: Any) -> Any:
        """One call of the part. `run` takes some chunks, and whether their cache is wanted."""
        frames = self._clip.shape[_TIME]
        if self._ready:
            place, result = self._ready.popleft()
            if cache is not self._cache or _place(x) != place:
                raise UnforeseenError
            return result
        if cache is not self._cache:  # the first chunk, of the next sample too
            self._cache, self._frames, self._calls, self._count = cache, 0, 0, 1
        length = x.shape[_TIME]
        if not 0 < length <= frames - self._frames:
            raise UnforeseenError
        left = (frames - self._frames) // length
        count = min(self._count, left)
        # A chunk like the one before it keeps its cache, which spares it a trace of its own.
        is_last = count == left and (self._calls < 2 or count < self._count)
        chunks = _widened(x, count)
        result = run(chunks, not is_last)
        self._frames = frames if is_last else self._frames + count * length
        if self._gathers and not self._calls:
            pixels = len(x) * max(each.shape[-2] * each.shape[-1] for each in (x, result))
            self._count = next((n for n in _COUNTS if n * pixels <= _MOST_PIXELS), 1)
        self._calls += 1
        if count == 1:
            return result
        places = map(_place, chunks.chunk(count, _TIME))
        self._ready.extend(zip(places, result.chunk(count, _TIME), strict=True))
        return self._ready.popleft()[1]

    def finish(self) -> None:
        if self._ready:
            raise UnforeseenError


def _widened(x: Tensor, count: int) -> Tensor:
    """With the chunks that follow it in its clip."""
    if count == 1:
        return x
    shape = [extent * count if axis == _TIME else extent for axis, extent in enumerate(x.shape)]
    last = x.storage_offset() + sum((n - 1) * s for n, s in zip(shape, x.stride(), strict=True))
    if last * x.element_size() >= x.untyped_storage().nbytes():
        raise UnforeseenError
    return x.as_strided(shape, x.stride())
