"""The elementwise op: every function, view and type, and its expression's grammar."""

import ml_dtypes
import numpy as np
import pytest
from support import accepting, assert_close, canaried

import dlops
from dlops import reference
from dlops.reference.expression import BINARY, UNARY

RANDOM = np.random.default_rng(0)
MAGNITUDES = np.concatenate([np.geomspace(1e-30, 1e30, 61), np.geomspace(1e-3, 88, 190), [1, 0.75]])
VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES, [0, np.inf, -np.inf, np.nan]]).astype(np.float32)
# The epilogues' own, whose error is small beside their input and not beside their result.
GATES = ("silu", "gelu", "gelu_tanh")


def kernels_for(device, *tensors, **options):
    return [*accepting(dlops.elementwise, *tensors, **options), "reference"]


def test_each_function_keeps_its_relative_precision_and_its_special_values(device):
    for function in (*UNARY, *BINARY):
        a = VALUES[np.isfinite(VALUES) | np.isnan(VALUES)] if function in GATES else VALUES
        b = np.roll(a, 101)
        expression = f"a = {function}({'a, b' if function in BINARY else 'a'})"
        expected = reference.elementwise(a, b, expression=expression)
        magnitude = {"sigmoid": 1 / 8, **dict.fromkeys(GATES, a / 8)}.get(function, expected / 8)
        tensors = device.put(a), device.put(b)
        for kernel in kernels_for(device, *tensors, expression=expression):
            result = dlops.elementwise(*tensors, expression=expression, kernel=kernel)
            try:
                assert_close(device.get(result), expected, magnitude=magnitude)
            except AssertionError as error:
                pytest.fail(f"{expression} by {kernel}: {error}")


@pytest.mark.parametrize("function", ["sin", "cos"])
def test_sines_keep_their_relative_precision_beside_their_zeros(device, function):
    a = (np.pi / 2 * np.array([*range(-40, 40), 4001, 41720, 41721, 10**6])).astype(np.float32)
    result = dlops.elementwise(device.put(a), expression=f"a={function}(a)")
    assert_close(device.get(result), UNARY[function](a.astype(np.float64)))


def test_denormal_logarithms(device):
    a = np.array([1e-45, 3e-42, 1e-38], np.float32)
    result = dlops.elementwise(device.put(a), expression="a=log(a)")
    assert_close(device.get(result), np.log(a.astype(np.float64)))


@pytest.mark.parametrize("shape", [(2, 16, 3, 8), (3, 5, 2, 7), (1, 2, 3, 2, 3, 9), (21,), ()])
def test_views_of_any_type_broadcast(device, shape):
    expression = "e = mul(a, b); f = sub(d, e); a = max(f, c); b = div(3, 2); a = leaky_relu(a, b)"
    types = [np.float32, np.float16, ml_dtypes.bfloat16]
    for trial in range(4):

        def view(extents, dtype, trial=trial):
            values = RANDOM.standard_normal(extents).astype(dtype)
            if trial == 0 or not extents:
                return values
            return canaried(values, RANDOM.permutation(len(extents)), trial % 2)

        others = [
            tuple(RANDOM.choice([1, size], p=[0.3, 0.7]) for size in shape)[n // 2 :]
            for n in range(3)
        ]
        arrays = [
            view(extents, types[(trial + n) % 3]) for n, extents in enumerate([shape, *others])
        ]
        expected = reference.elementwise(*arrays, expression=expression)
        out = device.put(view(shape, types[trial // 2 % 3 - trial % 2]))
        dlops.elementwise(*map(device.put, arrays), expression=expression, out=out)
        assert_close(device.get(out), expected, magnitude=4)


def test_random_expressions_use_their_registers_rightly(device):
    arrays = [RANDOM.uniform(-1, 1, 19).astype(np.float32) for _ in range(4)]
    for trial in range(24):
        count = 1 + trial % 4
        filled, steps = [*"abcd"[:count]], []
        for _ in range(RANDOM.integers(1, 17)):
            function = RANDOM.choice(["sub", "mul", "min", "tanh", "neg", "copy"])
            terms = RANDOM.choice([*filled, ".5"], 2 if function in BINARY else 1)
            filled.append(RANDOM.choice([*"abcdef"[: 2 if trial % 3 == 0 else 6]]))
            steps.append(f"{filled[-1]}={function}({','.join(terms)})")
        options = {"expression": ";".join(steps)}
        result = dlops.elementwise(*map(device.put, arrays[:count]), **options)
        assert_close(
            device.get(result), reference.elementwise(*arrays[:count], **options), magnitude=4
        )


@pytest.mark.parametrize("trial", range(6))
def test_the_chain_kernel_reads_each_tensor_at_its_step(gpu, trial):
    types = [np.float32, np.float16, ml_dtypes.bfloat16]
    shapes = [(3, 23, 72), (3, 1, 72), (72,), (3, 23, 72)]
    arrays = [
        RANDOM.uniform(-2, 2, shape).astype(types[(trial + n) % 3])
        for n, shape in enumerate(shapes)
    ]
    steps = [f"e=sub({RANDOM.choice([*'abcd'])},a)"]
    for function in RANDOM.choice(["sub", "mul", "max", "add", "leaky_relu"], 3):
        terms = RANDOM.permutation(["e", RANDOM.choice([*"abcde", ".5"])])
        steps.append(f"e={function}({','.join(terms)})")
    last = ("gelu", "silu", "gelu_tanh", "sigmoid", "relu", "abs")[trial]
    expression = ";".join([*steps, f"e={last}(e)"])
    expected, tensors = (
        reference.elementwise(*arrays, expression=expression),
        [*map(gpu.put, arrays)],
    )
    dlops.elementwise(*tensors, expression=expression, out=tensors[3], kernel="elementwise_chain")
    assert_close(gpu.get(tensors[3]), expected, magnitude=16)


@pytest.mark.parametrize(
    ("columns", "expression", "is_chain"),
    [
        (64, "a=gelu(a)", True),
        (64, "b=mul(a,2);a=add(a,b)", True),
        (64, "b=mul(a,2);a=relu(a);a=add(a,b)", False),
        (64, "a=log(a)", False),
        (63, "a=gelu(a)", False),
    ],
)
def test_long_chains_of_whole_vectors_take_the_chain_kernel(columns, expression, is_chain):
    a = np.empty((1 << 19, 64), np.float16)[:, :columns]
    plan = dlops.explain(dlops.elementwise, a, expression=expression, arch="sm_90a")
    assert (plan.kernel == "elementwise_chain") == is_chain


def test_in_place_and_cut_into_launches(device, monkeypatch):
    monkeypatch.setenv("DLOPS_OFFSET_LIMIT", "100")
    a, b = (RANDOM.standard_normal((7, 43)).astype(np.float16) for _ in range(2))
    out = device.put(b.copy())
    dlops.elementwise(device.put(a), out, expression="a = sub(b, a)", out=out)
    assert_close(device.get(out), b.astype(np.float64) - a)


def test_in_place_needs_one_type():
    wide = np.zeros(8, np.float32)
    with pytest.raises(dlops.InvalidValueError, match="out overlaps a"):
        dlops.elementwise(wide.view(np.float16)[:8], expression="a=neg(a)", out=wide)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("", "a register from a to f at byte 0"),
        ("g = neg(a)", "a register from a to f"),
        ("a = cbrt(a)", "functions at byte 4"),
        ("a = add(a)", "','"),
        ("a = neg(a, a)", r"'\)'"),
        ("a = add(a, b)", "holds a tensor or an earlier step's value at byte 11"),
        ("a = add(a, 1x)", "a register or a number"),
        ("a = neg(a) b", "';'"),
        (";".join(["a=neg(a)"] * 17), "after 16 steps"),
        ("a=neg(a)" + " " * 248, "over 255 bytes"),
        (None, "missing"),
    ],
)
def test_a_wrong_expression_is_refused(expression, message):
    with pytest.raises(dlops.InvalidValueError, match=message):
        dlops.elementwise(np.zeros(3, np.float32), expression=expression)


def test_the_first_tensor_gives_the_shape():
    with pytest.raises(dlops.InvalidValueError, match=r"b has the shape \(2, 3\).*largest"):
        dlops.elementwise(np.zeros(3, "f4"), np.zeros((2, 3), "f4"), expression="a=add(a,b)")
