"""Users' own losses beside PyTorch's autograd, and inside the other libraries."""

import io
import pickle
import random
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import torch
from scipy import special

import cylos
import cylos.torch
from cylos.boosting import LightGBMObjective, XGBoostObjective
from examples import own_loss
from tests.support.pickles import asymmetric

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports

NUMPY = SimpleNamespace(
    **vars(np) | {n: getattr(special, n) for n in ["expit", "log_expit", "xlogy", "gammaln"]}
)
TORCH = SimpleNamespace(
    **vars(torch)
    | {"expit": torch.sigmoid, "log_expit": torch.nn.functional.logsigmoid, "gammaln": torch.lgamma}
)
# Each keeps to its domain and stays moderate, so that they can follow each other in any order.
STEPS = [
    lambda m, a, b, c: a + b,
    lambda m, a, b, c: a - b * c,
    lambda m, a, b, c: a * b - c,
    lambda m, a, b, c: c + a * m.tanh(b),
    lambda m, a, b, c: 0.5 - a,
    lambda m, a, b, c: -a * -b,
    lambda m, a, b, c: a / (1 + m.square(b)),
    lambda m, a, b, c: m.tanh(a) ** 3,
    lambda m, a, b, c: (1 + m.abs(a)) ** m.tanh(b),
    lambda m, a, b, c: (1 + a * a) ** -0.5,
    lambda m, a, b, c: m.where((a < b) | ~(c >= 0.1), a, c),
    lambda m, a, b, c: m.where((a > 0.1) & (b <= c), -b, 0.3),
    lambda m, a, b, c: m.clip(a, -0.77, 0.61),
    lambda m, a, b, c: m.maximum(a, b) - m.minimum(b, c),
    lambda m, a, b, c: m.sign(a - 0.123) * b,
    lambda m, a, b, c: m.sqrt(0.5 + a**2),
    lambda m, a, b, c: m.exp(-a * a) + m.expm1(m.tanh(b)),
    lambda m, a, b, c: m.log(2 + m.tanh(a)) * m.log1p(b * b),
    lambda m, a, b, c: m.logaddexp(a, b),
    lambda m, a, b, c: m.expit(a) * m.log_expit(-a),
    lambda m, a, b, c: m.xlogy(a, 1 + m.expit(b)),
    lambda m, a, b, c: m.gammaln(3 + 2 * m.tanh(a)),
]


def random_formula(seed, library):
    def formula(x, y, z, *, k=0.7):
        draw, values = random.Random(seed), [k + 0 * library.tanh(z) if library is TORCH else k]
        values += [x, y, z]
        for _ in range(draw.randint(1, 12)):
            step = draw.choice(STEPS)
            values.append(step(library, values[-1], *draw.sample(values[:-1], 2)))
        return values[-1] * library.tanh(x + y) + values[-2]

    return formula


@pytest.mark.parametrize("seed", range(200))
def test_a_random_formula_has_autograd_s_derivatives(seed):
    arrays = np.random.default_rng(seed).standard_normal((3, 200))
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    value = random_formula(seed, TORCH)(*tensors)
    grads = torch.autograd.grad(value.sum(), tensors, create_graph=True, materialize_grads=True)
    [hessian] = torch.autograd.grad(grads[0].sum(), tensors[0])
    loss = cylos.custom_loss(random_formula(seed, NUMPY))
    found, found_grads = loss.value_and_grad(*arrays, reduction="none", wrt=("x", "y", "z"))
    found = found, *found_grads, loss.grad_and_hessian_diag(*arrays, reduction="none")[1]
    # PyTorch's trigamma has nine digits.
    for ours, theirs, rtol in zip(
        found, (value, *grads, hessian), [1e-11] * 4 + [1e-7], strict=True
    ):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=rtol, atol=rtol)


@cylos.custom_loss
def scaled(mean, observed, scale, *, ν):
    return np.log1p(((mean - observed) / scale) ** 2 / ν) + np.log(scale)


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    shapes = (4, 3), (4, 3), (3,)
    return [(1 + torch.rand(shape, dtype=torch.float64)).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_wrapped_loss_passes_gradcheck(tensors, reduction):
    loss = cylos.torch.wrap(scaled)
    assert torch.autograd.gradcheck(lambda *t: loss(*t, ν=3, reduction=reduction), tensors)


def test_a_wrapped_loss_compiles_and_batches(tensors):
    loss = cylos.torch.wrap(asymmetric)
    per_row = torch.func.vmap(torch.func.grad(lambda x, t: loss(x, t, under=5.0)))
    x, t = (tensor.detach() for tensor in tensors[:2])
    wanted = torch.from_numpy(cylos.vmap(asymmetric).grad(x.numpy(), t.numpy(), under=5.0))
    compiled = torch.compile(per_row, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close([per_row(x, t), compiled(x, t)], [wanted] * 2)


def test_a_model_that_holds_one_can_be_saved():
    model, file = torch.nn.Linear(1, 1), io.BytesIO()
    model.loss = cylos.torch.wrap(asymmetric)
    torch.save(model, file)
    file.seek(0)
    assert torch.load(file, weights_only=False).loss(torch.zeros(1), torch.ones(1)) == 3


def test_equal_formulas_keep_their_own_defaults():
    def with_default(default):
        return cylos.torch.wrap(cylos.custom_loss(lambda x, y, *, k=default: k * x))

    assert [with_default(k)(torch.ones(1), torch.ones(1)) for k in (2, 3)] == [2, 3]
    assert cylos.torch.wrap(cylos.mse_loss) is cylos.torch.mse_loss
    with pytest.raises(TypeError, match="custom_loss"):
        cylos.torch.wrap(np.add)


def test_dask_s_workers_need_not_import_the_function(rng):
    loss, (x, t) = cylos.custom_loss(lambda x, t: abs(x - t) ** 3), rng.random((2, 50))
    lazy = loss.value_and_grad(da.from_array(x, 20), t)
    value, grad = da.compute(*pickle.loads(pickle.dumps(lazy)))
    assert value == pytest.approx(loss(x, t))
    np.testing.assert_allclose(grad, loss.grad(x, t))


@cylos.custom_loss
def welsch(score, label, *, weight=1.0):
    return -np.expm1(-weight * (score - label) ** 2)


@cylos.custom_loss
def poisson(score, count):
    return np.exp(score) - count * score


@pytest.mark.parametrize("kind", [LightGBMObjective, XGBoostObjective])
def test_an_objective_s_curvature_is_positive_where_the_loss_is_concave_or_flat(kind):
    labels, scores = np.zeros(5), np.float32([0, 0.5, 2, 100, 1])
    grad, curvature = kind(welsch, weight=2)(labels, scores, sample_weight=[1, 1, 1, 1, 0])
    exact = welsch.grad(scores, labels, weight=2, reduction="sum")
    np.testing.assert_allclose(grad[:4] / grad[1], exact[:4] / exact[1], rtol=1e-5)
    assert grad[1] > 0
    assert (curvature > 0).tolist() == [True] * 4 + [False]
    # No step is longer than both its row's distance and the width, twice the median distance.
    assert (abs(grad) <= 1.000001 * curvature * np.maximum(scores, 1)).all()


def test_an_objective_s_start_link_and_pickle():
    assert LightGBMObjective(welsch).starting_score([1e3, 1e3, 5e3]) == pytest.approx(1e3)
    objective = pickle.loads(pickle.dumps(XGBoostObjective(poisson, inverse_link=np.exp)))
    assert objective.inverse_link([objective.starting_score([1e6, 3e6])]) == pytest.approx(2e6)
    with pytest.raises(TypeError, match="link of its own"):
        XGBoostObjective(cylos.mse_loss, inverse_link=np.exp)
    with pytest.raises(TypeError, match="scale is missing"):
        XGBoostObjective(scaled)


def test_the_example_s_loss_trains_all_four_past_its_outliers():
    errors = own_loss.errors()
    assert len(errors) == 4
    for robust, squared in errors.values():
        assert robust < squared / 3
