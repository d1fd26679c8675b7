"""The objectives on their own: derivatives, starting scores, pickles and errors."""

import pickle

import numpy as np
import pytest
import xgboost
from scipy.special import expit, softmax

import cylos
from cylos.boosting import LightGBMObjective, XGBoostObjective
from tests.peers.test_boosting import TRAINABLE, per_row, problem
from tests.support.processes import output_of

each_trainable = pytest.mark.parametrize(
    ("loss", "options", "kind"), [case[:3] for case in TRAINABLE], ids=str
)


@each_trainable
def test_whole_weights_repeat_rows(loss, options, kind, rng):
    _, y, truth = problem(kind)
    objective, counts = XGBoostObjective(loss, **options), rng.integers(0, 3, len(y))
    rows = np.repeat(np.arange(len(y)), counts)
    for weighted, repeated in zip(
        objective(y, truth, counts), objective(y[rows], truth[rows]), strict=True
    ):
        summed = np.zeros_like(truth)
        np.add.at(summed, rows, repeated)
        np.testing.assert_allclose(weighted, summed, rtol=1e-12)
    assert objective.metric(y, truth, counts) == pytest.approx(
        objective.metric(y[rows], truth[rows]), rel=1e-12
    )


@each_trainable
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_steps_follow_the_gradient_with_positive_curvature(loss, options, kind, dtype, rng):
    _, y, truth = problem(kind)
    scores = np.asfortranarray(rng.uniform(-12, 12, truth.shape), dtype)
    scores.flags.writeable = False  # LightGBM reuses this buffer
    grad, curvature = XGBoostObjective(loss, **options)(y.astype(np.float32), scores)
    assert grad.dtype == curvature.dtype == dtype
    assert (curvature > 0).all()
    exact = loss.grad(scores, y.astype(np.float32), reduction="sum", **options)
    factor = abs(grad).sum() / abs(exact).sum()
    np.testing.assert_allclose(grad, factor * exact, rtol=1e-5)


@each_trainable
def test_no_nearby_constant_beats_the_starting_score(loss, options, kind, rng):
    _, y, _ = problem(kind)
    weight = rng.uniform(0, 2, len(y))
    objective = XGBoostObjective(loss, **options)
    start = objective.starting_score(y, sample_weight=weight)
    least = objective.metric(y, per_row(start, len(y)), weight)
    for nudge in 1e-4 * np.eye(np.size(start)).reshape(-1, *np.shape(start)):
        for nearby in start - nudge, start + nudge:
            assert objective.metric(y, per_row(nearby, len(y)), weight) > least


@pytest.mark.parametrize(
    ("loss", "options", "y", "prediction"),
    [
        (cylos.mse_loss, {}, [[1, 10], [2, 30]], [1.5, 20]),
        (cylos.l1_loss, {}, [1, 2, 1e9], 2),
        (cylos.l1_loss, {}, [7, 7], 7),
        (cylos.binary_cross_entropy_with_logits, {"pos_weight": 3}, [True, False], 0.75),
        (cylos.binary_cross_entropy_with_logits, {}, [0, 0], 0),
        (cylos.soft_margin_loss, {}, [1, -1, -1, -1], 0.25),
        (cylos.poisson_nll_loss, {}, [0, 0], 0),
        (cylos.tweedie_loss, {}, [0, 4e9], 2e9),
        (cylos.cross_entropy, {}, [0, 2, 2, 2, -100], [0.25, 0, 0.75]),
        (cylos.cross_entropy, {"ignore_index": 255}, [0, 1, 255], [0.5, 0.5]),
        (cylos.cross_entropy, {"weight": [1, 3, 5]}, [0, 1], [0.25, 0.75, 0]),
    ],
    ids=str,
)
def test_known_starting_scores(loss, options, y, prediction):
    objective = XGBoostObjective(loss, **options)
    start = objective.starting_score(y)
    assert np.isfinite(start).all()
    np.testing.assert_allclose(objective.inverse_link(start), prediction, rtol=1e-13, atol=1e-15)


def test_inverse_links_hold_in_the_tails():
    scores = np.array([[-1000.0, -40.0, 0.0], [3.0, 40.0, 1000.0]])
    binary, classes = map(XGBoostObjective, (cylos.sigmoid_focal_loss, cylos.cross_entropy))
    np.testing.assert_allclose(binary.inverse_link(scores), expit(scores), rtol=1e-15)
    np.testing.assert_allclose(classes.inverse_link(scores), softmax(scores, 1), rtol=1e-14)


@pytest.mark.parametrize("weight", [None, [0, 0]])
def test_a_perfect_fit_stays_put(weight):
    grad, curvature = XGBoostObjective(cylos.l1_loss)([1.0, 2.0], [1.0, 2.0], weight)
    assert (grad.tolist(), curvature.tolist()) == ([0, 0], weight or [1, 1])


# Written by the first release. Never regenerate these: add one for each new format.
STORED_PICKLES = {
    "XGBoostObjective(cylos.huber_loss, delta=2.0)": (
        b"\x80\x03ccylos.boosting\nXGBoostObjective\nq\x00)\x81q\x01}q\x02(X\x06\x00\x00\x00for"
        b"matq\x03K\x01X\x04\x00\x00\x00lossq\x04X\n\x00\x00\x00huber_lossq\x05X\x07\x00\x00"
        b"\x00optionsq\x06}q\x07X\x05\x00\x00\x00deltaq\x08G@\x00\x00\x00\x00\x00\x00\x00sub."
    ),
    "LightGBMObjective(cylos.cross_entropy, weight=[1.0, 2.0]).metric": (
        b"\x80\x03cbuiltins\ngetattr\nq\x00ccylos.boosting\nLightGBMObjective\nq\x01)\x81q\x02}"
        b"q\x03(X\x06\x00\x00\x00formatq\x04K\x01X\x04\x00\x00\x00lossq\x05X\r\x00\x00\x00cross"
        b"_entropyq\x06X\x07\x00\x00\x00optionsq\x07}q\x08X\x06\x00\x00\x00weightq\t]q\n(G?\xf0"
        b"\x00\x00\x00\x00\x00\x00G@\x00\x00\x00\x00\x00\x00\x00esubX\x06\x00\x00\x00metricq"
        b"\x0b\x86q\x0cRq\r."
    ),
}


@pytest.mark.parametrize("description", STORED_PICKLES)
def test_stored_pickles_open(description):
    stored, new = pickle.loads(STORED_PICKLES[description]), eval(description)
    assert repr(stored) == description
    arguments = [0, 1], [[0.5, 3.0], [-1.0, 2.0]] if "cross_entropy" in description else [0.5, 9.0]
    np.testing.assert_equal(stored(*arguments), new(*arguments))


def test_the_state_is_plain_and_keeps_no_reference_to_its_options():
    weight = np.float32([1, 2])
    objective = XGBoostObjective(cylos.huber_loss, delta=np.float32(2), weight=weight)
    weight[:] = 0
    state = {"format": 1, "loss": "huber_loss", "options": {"delta": 2.0, "weight": [1.0, 2.0]}}
    assert objective.__getstate__() == state
    assert b"numpy" not in pickle.dumps(objective)


def test_a_pickle_of_a_later_format_is_refused():
    later = next(iter(STORED_PICKLES.values())).replace(b"formatq\x03K\x01", b"formatq\x03K\x63")
    with pytest.raises(ValueError, match=r"has format 99, .*upgrade cylos"):
        pickle.loads(later)


def test_no_booster_is_imported():
    code = "import sys, cylos.boosting; print({'xgboost', 'lightgbm', 'sklearn'} & {*sys.modules})"
    assert output_of(code) == "set()\n"


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (cylos.binary_cross_entropy, {}, "use binary_cross_entropy_with_logits"),
        (cylos.hinge_embedding_loss, {}, "use soft_margin_loss"),
        (cylos.kl_div, {}, "use cross_entropy"),
        (cylos.nll_loss, {}, "no Hessian: use cross_entropy"),
        (cylos.multi_margin_loss, {}, "no Hessian: use cross_entropy"),
        (cylos.linear_cross_entropy, {}, "no Hessian: use cross_entropy"),
        (cylos.triplet_margin_loss, {}, "no Hessian"),
        (cylos.margin_ranking_loss, {}, "compares two scores"),
        (cylos.multilabel_margin_loss, {}, "use multilabel_soft_margin_loss"),
        (cylos.poisson_nll_loss, {"log_input": False}, "use log_input=True"),
        (cylos.sigmoid_cross_entropy_with_logits, {"log_D_trick": True}, "use binary_cross"),
        (cylos.sigmoid_cross_entropy_with_logits, {"unjoined_lr_loss": True}, "use binary_cross"),
        (cylos.cross_entropy, {"softcap": 30}, "max_delta_step"),
        (cylos.cross_entropy, {"z_loss": 1e-4}, "use label_smoothing"),
        (cylos.pinball_loss, {"quantile": 1}, "use a quantile between 0 and 1"),
        (cylos.smooth_l1_loss, {"beta": np.inf}, "use mse_loss"),
        (cylos.huber_loss, {"delta": -1}, "delta is -1.0, expected a positive"),
        (cylos.huber_loss, {"weight": [1, -1]}, r"weight\[1\] is -1, expected a finite"),
        (cylos.huber_loss, {"weight": [[1], [2]]}, r"weight has shape \(2, 1\)"),
    ],
    ids=str,
)
def test_refusals(loss, options, message):
    with pytest.raises(ValueError, match=message):
        XGBoostObjective(loss, **options)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        ("huber_loss", {}, "expected one of cylos's own"),
        (cylos.softmax, {}, "expected one of cylos's own"),
        (cylos.vmap(cylos.mse_loss), {}, "without vmap"),
        (cylos.huber_loss, {"beta": 1}, "beta is not an option .* takes delta, weight"),
        (cylos.huber_loss, {"delta": "1"}, "delta is '1', expected a real number"),
        (cylos.log_cosh_loss, {"reduction": "sum"}, "reduction is not an option .* takes none"),
        (cylos.mse_loss, {"sample_weight": [1]}, "sample_weight is not an option"),
        (cylos.cross_entropy, {"axis": 0}, "axis is not an option"),
    ],
    ids=["name", "operator", "vmap", "unknown", "text", "reduction", "sample_weight", "axis"],
)
def test_wrong_kinds_of_argument(loss, options, message):
    with pytest.raises(TypeError, match=message):
        LightGBMObjective(loss, **options)


@pytest.mark.parametrize(
    ("loss", "options", "y", "weight", "message"),
    [
        (cylos.soft_margin_loss, {}, [1, 2], None, r"target\[1\] is 2.*expected 1, or -1"),
        (cylos.poisson_nll_loss, {}, [1, -2], None, r"target\[1\] is -2.*non-negative"),
        (cylos.multilabel_soft_margin_loss, {}, [1, -1], None, r"target\[1\] is -1"),
        (cylos.mse_loss, {"weight": [1, 2]}, [0, 1], None, "give the booster sample weights"),
        (cylos.mse_loss, {}, [0, 1], [1, -1], r"sample_weight\[1\] is -1"),
        (cylos.mse_loss, {}, [0, 1], [1], r"expected one per row, \(2,\)"),
    ],
    ids=str,
)
def test_bad_samples(loss, options, y, weight, message):
    objective = XGBoostObjective(loss, **options)
    for function in objective, objective.metric:
        with pytest.raises(ValueError, match=message):
            function(y, [0.0, 0.0], sample_weight=weight)
    with pytest.raises(ValueError, match=message):
        objective.starting_score(y, sample_weight=weight)


@pytest.mark.parametrize(
    ("loss", "y", "weight", "message"),
    [
        (cylos.mse_loss, [], None, "not empty"),
        (cylos.mse_loss, [1, np.nan], None, r"target\[1\] is nan"),
        (cylos.mse_loss, [1, 2], [0, 0], "sample_weight is all 0"),
        (cylos.cross_entropy, [0, 0], None, "target has one class"),
        (cylos.cross_entropy, [1, -100], [0, 1], "every row is ignored"),
    ],
    ids=str,
)
def test_targets_without_a_starting_score(loss, y, weight, message):
    with pytest.raises(ValueError, match=message):
        XGBoostObjective(loss).starting_score(y, sample_weight=weight)


def test_class_names_must_be_encoded():
    with pytest.raises(TypeError, match="target has dtype <U3, expected real numbers"):
        LightGBMObjective(cylos.cross_entropy).starting_score(["cat", "dog", "eel"])


def test_weights_come_from_one_place():
    data = xgboost.DMatrix(np.eye(2), [0, 1], nthread=1)
    with pytest.raises(TypeError, match="holds its own weights"):
        XGBoostObjective(cylos.mse_loss)(np.zeros(2), data, sample_weight=[1, 2])
