"""Seeded random layout strings and checkpoints: each is right, or is refused as the caller's fault.

test_c_abi, test_cli, test_jit and test_tuning do the same for what they cover.
"""

import random

import numpy as np
import pytest
from support import assert_close

import dlops
from dlops import reference

REFUSALS = (dlops.InvalidValueError, dlops.InvalidTypeError, dlops.UnsupportedError)
RNG = np.random.default_rng(0)
X, WEIGHT = (RNG.standard_normal(shape, np.float32) for shape in [(2, 4, 5, 6), (7, 4, 2, 3)])


def shuffled(rng, array, letters):
    order = rng.sample(range(array.ndim), array.ndim)
    spelled = "".join(rng.choice([letters[axis], letters[axis].lower()]) for axis in order)
    return array.transpose(order), spelled, order


def test_any_order_and_case_of_a_layout():
    rng, expected = random.Random(0), reference.conv(X, WEIGHT)
    for _ in range(150):
        x, layout, order = shuffled(rng, X, "NCHW")
        weight, weight_layout, _ = shuffled(rng, WEIGHT, "OIHW")
        result = dlops.conv(x, weight, layout=layout, weight_layout=weight_layout)
        assert_close(result, expected.transpose(order), magnitude=50)


@pytest.mark.parametrize(("name", "letters"), [("layout", "NCHW"), ("weight_layout", "OIHW")])
def test_a_damaged_layout_is_refused(name, letters):
    rng = random.Random(0)
    strangers = [*' \t\0%{\\"1ß\u017f\u0131\ufeff\udc80😀', "\r\n", "%n%s", "H" * 100_000]
    for _ in range(500):
        text = rng.sample(letters, 4)
        for _ in range(rng.randint(1, 2)):
            at = rng.randint(0, len(text))
            text[at : at + rng.randint(0, 1)] = [rng.choice(strangers)]
        with pytest.raises(REFUSALS, match=name) as raised:
            dlops.conv(X, WEIGHT, **{name: "".join(text)})
        assert len(str(raised.value)) < 1000


@pytest.mark.parametrize("name", ["sd", "wan"])
def test_a_checkpoint_with_a_wrong_shape_is_refused_before_it_is_read(name):
    from vae_models import GROUPS, model

    rng = random.Random(0)
    whole = {key: tensor.numpy() for key, tensor in model(name).state_dict().items()}
    keys = [key for key in whole if key.startswith(("decoder", "post_quant"))]
    ends = [key for key in keys if "conv_out" in key or "post_quant" in key]
    for key in [*ends * 8, *rng.choices(keys, k=40)]:
        shape = list(whole[key].shape)
        at = rng.randrange(len(shape))
        shape[at : at + 1] = rng.choice([[], [0], [1 << 40], [1 << 40], [shape[at], 2]])
        state = {**whole, key: np.broadcast_to(np.float32(0), shape)}
        with pytest.raises(REFUSALS, match="has the shape"):
            dlops.vae.load_decoder(state, like=X, norm_groups=GROUPS)
