"""Training with the real boosters, through both of their APIs."""

import inspect
import pickle
import runpy
from dataclasses import dataclass
from functools import cache, partial

import lightgbm
import numpy as np
import pytest
import xgboost
from scipy.special import softmax
from sklearn import datasets
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import cylos
from cylos._core.declarations.arguments import Argument
from cylos._core.declarations.operator import Declaration
from cylos._core.interface import Interface
from cylos._core.loss import SecondOrderLoss
from cylos._core.planning.batching import Batching
from cylos.boosting import LightGBMObjective, XGBoostObjective
from tests.support.pages import ROOT, run_page

XGBOOST_VERSION = tuple(map(int, xgboost.__version__.split(".")[:2]))


class EarlierSoftmax:
    """XGBoost's multi:softprob before 3.5, which changed its curvature to |p - y|."""

    def parts(self, scores, data):
        is_label = np.arange(scores.shape[1]) == data.get_label()[:, None]
        weight = data.get_weight() if data.get_weight().size else np.ones(len(scores))
        return softmax(scores.astype(float), axis=1), is_label, weight

    def __call__(self, scores, data):
        p, is_label, weight = self.parts(scores, data)
        return (p - is_label) * weight[:, None], 2 * p * (1 - p) * weight[:, None]

    def metric(self, scores, data):
        p, is_label, weight = self.parts(scores, data)
        return "log_loss", np.average(-np.log(p[is_label]), weights=weight)


@dataclass
class Fit:
    scores: np.ndarray  # raw, on the training rows
    history: dict[str, list[float]]  # each metric, on those rows


def per_row(start, rows):
    return np.full((rows, *np.shape(start)), start)


def xgboost_native(objective, x, y, weight=None, start=0.0, rounds=10, rate=0.3):
    data = xgboost.DMatrix(x, y, weight=weight, base_margin=per_row(start, len(x)), nthread=1)
    params = {"nthread": 1, "max_depth": 3, "eta": rate, "disable_default_eval_metric": True}
    if np.ndim(start) == np.ndim(y):
        params["num_class"] = len(start)
    custom, history = {}, {}
    if callable(objective):
        custom = {"obj": objective, "custom_metric": objective.metric}
    else:
        params |= {"objective": objective, "disable_default_eval_metric": False}
    watch = {"evals": [(data, "train")], "evals_result": history, "verbose_eval": False}
    model = xgboost.train(params, data, rounds, **custom, **watch)
    return Fit(model.predict(data, output_margin=True), history["train"])


def xgboost_sklearn(objective, x, y, weight=None, start=0.0, rounds=10, rate=0.3):
    estimator = xgboost.XGBClassifier if y.dtype.kind == "i" else xgboost.XGBRegressor
    model = estimator(objective=objective, n_estimators=rounds, learning_rate=rate, max_depth=3)
    model.set_params(n_jobs=1, eval_metric=objective.metric, disable_default_eval_metric=True)
    margin = per_row(start, len(x))
    watch = {"sample_weight_eval_set": [weight], "base_margin_eval_set": [margin], "verbose": False}
    model.fit(x, y, sample_weight=weight, base_margin=margin, eval_set=[(x, y)], **watch)
    scores = model.predict(x, output_margin=True, base_margin=margin)
    return Fit(scores, model.evals_result()["validation_0"])


LIGHTGBM = {"n_jobs": 1, "num_leaves": 8, "verbose": -1, "force_col_wise": True}


def lightgbm_native(objective, x, y, weight=None, start=0.0, rounds=10, rate=0.3):
    data = lightgbm.Dataset(x, y, weight=weight, init_score=per_row(start, len(x)))
    params = LIGHTGBM | {"objective": objective, "learning_rate": rate, "num_class": np.size(start)}
    history = {}
    metric = objective.metric if callable(objective) else None
    callbacks = [lightgbm.record_evaluation(history)]
    model = lightgbm.train(params, data, rounds, [data], feval=metric, callbacks=callbacks)
    return Fit(start + model.predict(x, raw_score=True, num_threads=1), history["training"])


def lightgbm_sklearn(objective, x, y, weight=None, start=0.0, rounds=10, rate=0.3):
    estimator = lightgbm.LGBMClassifier if y.dtype.kind == "i" else lightgbm.LGBMRegressor
    model = estimator(objective=objective, n_estimators=rounds, learning_rate=rate, **LIGHTGBM)
    model.set_params(metric="None")
    margin = per_row(start, len(x))
    watch = {"eval_sample_weight": [weight], "eval_init_score": [margin]}
    has_eval_x = "eval_X" in inspect.signature(model.fit).parameters  # from LightGBM 4.7
    watch |= {"eval_X": x, "eval_y": y} if has_eval_x else {"eval_set": [(x, y)]}
    model.fit(x, y, sample_weight=weight, init_score=margin, eval_metric=objective.metric, **watch)
    (history,) = model.evals_result_.values()
    return Fit(start + model.predict(x, raw_score=True), history)


NATIVE = {XGBoostObjective: xgboost_native, LightGBMObjective: lightgbm_native}
SKLEARN = {XGBoostObjective: xgboost_sklearn, LightGBMObjective: lightgbm_sklearn}


@pytest.fixture(params=list(NATIVE), ids=["xgboost", "lightgbm"])
def make(request):
    return request.param


@pytest.fixture(params=[NATIVE, SKLEARN], ids=["native", "sklearn"])
def train(request, make):
    return request.param[make]


@cache
def bundled(name):
    return getattr(datasets, f"load_{name}")(return_X_y=True)


BUILT_IN = {
    cylos.mse_loss: {XGBoostObjective: "reg:squarederror", LightGBMObjective: "regression"},
    cylos.binary_cross_entropy_with_logits: {
        XGBoostObjective: "binary:logistic",
        LightGBMObjective: "binary",
    },
    cylos.cross_entropy: {XGBoostObjective: "multi:softprob", LightGBMObjective: "multiclass"},
}


@pytest.mark.parametrize("is_weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(
    ("loss", "data"),
    [
        (cylos.mse_loss, "diabetes"),
        (cylos.binary_cross_entropy_with_logits, "breast_cancer"),
        (cylos.cross_entropy, "iris"),
        (cylos.cross_entropy, "wine"),
        (cylos.cross_entropy, "digits"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_built_in_objectives_are_reproduced(make, train, loss, data, is_weighted, rng):
    x, y = bundled(data)
    weight = rng.uniform(0.2, 3, len(y)).astype(np.float32) if is_weighted else None
    objective = make(loss)
    start = objective.starting_score(y, sample_weight=weight)
    ours = train(objective, x, y, weight, start)
    built_in = BUILT_IN[loss][make]
    if (make, loss) == (XGBoostObjective, cylos.cross_entropy) and XGBOOST_VERSION >= (3, 5):
        built_in = EarlierSoftmax()
    theirs = NATIVE[make](built_in, x, y, weight, start)
    predictions = map(objective.inverse_link, (ours.scores, theirs.scores))
    np.testing.assert_allclose(*predictions, rtol=0, atol=1e-5)

    ((name, values),) = theirs.history.items()
    wanted = np.square(values) if name == "rmse" else values
    assert list(ours.history) == [loss.__name__]
    # XGBoost keeps six decimals of a custom metric.
    np.testing.assert_allclose(ours.history[loss.__name__], wanted, rtol=1e-6, atol=1e-6)


@cache
def problem(kind):
    """Return features, labels, and the raw scores that the labels were drawn around."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (600, 3))
    signal = 2 * x[:, 0] + np.sign(x[:, 1])
    logits = np.stack([signal, -signal, 2 * x[:, 2]], axis=1)
    is_positive = (signal + rng.logistic(size=600) > 0).astype(int)
    labels, truth = {
        "real": (10 * signal + rng.normal(size=600), 10 * signal),
        "binary": (is_positive, signal),
        "signs": (2.0 * is_positive - 1, signal),
        "counts": (rng.poisson(np.exp(signal)).astype(float), signal),
        "amounts": (rng.gamma(4, np.exp(signal) / 4), signal),
        "classes": ((logits + rng.gumbel(size=logits.shape)).argmax(axis=1), logits),
    }[kind]
    return x, labels, truth


# Logistic and softmax losses keep the built-in objectives' Hessians, and so their short reach.
# Beyond powers of 1 to 2, Tweedie's derivatives fade on one side, below `min_child_weight`.
NEAR, FAR, VERY_FAR = 1.5, 12.0, 1e4
TRAINABLE = [  # with the kind of labels, and how far off the start is
    (cylos.mse_loss, {}, "real", VERY_FAR),
    (cylos.huber_loss, {}, "real", VERY_FAR),
    (cylos.huber_loss, {"delta": 0.01, "weight": 2.0}, "real", VERY_FAR),
    (cylos.huber_loss, {"delta": np.inf}, "real", VERY_FAR),
    (cylos.smooth_l1_loss, {"beta": 5.0}, "real", VERY_FAR),
    (cylos.smooth_l1_loss, {"beta": 0.0}, "real", VERY_FAR),
    (cylos.l1_loss, {}, "real", VERY_FAR),
    (cylos.log_cosh_loss, {}, "real", VERY_FAR),
    (cylos.pinball_loss, {"quantile": 0.9}, "real", VERY_FAR),
    (cylos.sigmoid_focal_loss, {}, "binary", FAR),
    (cylos.sigmoid_focal_loss, {"alpha": None, "gamma": 0.5}, "binary", FAR),
    (cylos.poisson_nll_loss, {"full": True}, "counts", FAR),
    (cylos.tweedie_loss, {"power": 0.0}, "amounts", FAR / 4),
    (cylos.tweedie_loss, {"power": 1.0}, "counts", FAR),
    (cylos.tweedie_loss, {}, "counts", FAR),
    (cylos.tweedie_loss, {"power": 2.0}, "amounts", FAR),
    (cylos.tweedie_loss, {"power": 3.0}, "amounts", FAR / 4),
    (cylos.binary_cross_entropy_with_logits, {"pos_weight": 3.0}, "binary", NEAR),
    (cylos.binary_cross_entropy_with_logits, {"label_smoothing": 0.1}, "binary", NEAR),
    (cylos.multilabel_soft_margin_loss, {}, "binary", NEAR),
    (cylos.sigmoid_cross_entropy_with_logits, {"log_D_trick": False}, "binary", NEAR),
    (cylos.soft_margin_loss, {}, "signs", NEAR),
    (cylos.cross_entropy, {"weight": [1, 2, 3], "label_smoothing": 0.1}, "classes", NEAR),
]


@pytest.mark.parametrize("side", [-1, 1], ids=["below", "above"])
@pytest.mark.parametrize(("loss", "options", "kind", "offset"), TRAINABLE, ids=str)
def test_training_recovers_from_a_bad_start(make, loss, options, kind, offset, side):
    x, y, truth = problem(kind)
    objective = make(loss, **options)
    best = objective.starting_score(y)
    start = best + side * offset * (np.array([1, 0, -1]) if kind == "classes" else 1)
    # On its gentle side, a quantile of 0.9 descends at a fifth of the median's pace.
    rounds = 200 if loss is cylos.pinball_loss else 50
    fit = NATIVE[make](objective, x, y, start=start, rounds=rounds)
    mean = partial(loss, target=y, reduction="mean", **options)
    constant, reached = mean(per_row(best, len(y))), mean(fit.scores)
    ideal = min(mean(truth), mean(best + truth / 3))  # focal loss prefers timid scores
    assert reached - ideal < 0.05 * (constant - ideal)
    assert fit.history[loss.__name__][-1] == pytest.approx(reached, rel=1e-5, abs=1e-6)


def renamed(loss, monkeypatch, **changes):
    """Return the same loss as one that boosting has never heard of."""

    def newcomer(input, target, **common):
        return loss.__wrapped__(input, target)

    arrays = {name: loss._declaration.arrays[name] for name in ("input", "target")} | changes
    new = SecondOrderLoss(Interface(newcomer, Declaration(arrays), SecondOrderLoss), Batching())
    monkeypatch.setattr(cylos, "newcomer", new, raising=False)
    return new


@pytest.mark.parametrize(
    ("loss", "kind"),
    [
        (cylos.huber_loss, "real"),
        (cylos.l1_loss, "real"),
        (cylos.sigmoid_focal_loss, "binary"),
        (cylos.poisson_nll_loss, "counts"),
    ],
    ids=str,
)
def test_a_loss_needs_no_recipe_of_its_own(make, loss, kind, monkeypatch):
    x, y, truth = problem(kind)
    objective = make(renamed(loss, monkeypatch))
    best, mean = objective.starting_score(y), partial(loss, target=y, reduction="mean")
    constant = mean(per_row(best, len(y)))
    assert constant == pytest.approx(mean(per_row(make(loss).starting_score(y), len(y))))
    reached = mean(NATIVE[make](objective, x, y, start=best + 3, rounds=50).scores)
    ideal = min(mean(truth), mean(best + truth / 3))
    assert reached - ideal < 0.05 * (constant - ideal)


def test_a_declaration_tells_what_cannot_be_boosted(monkeypatch):
    bounded = renamed(cylos.mse_loss, monkeypatch, input=Argument(bounds=(0, 1)))
    with pytest.raises(ValueError, match="takes a bounded input: use a loss of raw scores"):
        XGBoostObjective(bounded)


@pytest.mark.parametrize("quantile", [0.1, 0.5])
def test_the_targets_unit_does_not_matter(make, quantile):
    x, y, _ = problem("amounts")
    objective = make(cylos.pinball_loss, quantile=quantile)
    unit = 4.0**10  # which rounds nothing, even under a square root
    small, large = (
        NATIVE[make](objective, x, labels, start=objective.starting_score(labels)).scores
        for labels in (y, unit * y)
    )
    assert small.std() > 0.1
    np.testing.assert_allclose(large / unit, small, rtol=1e-6)


@pytest.mark.parametrize("loss", [cylos.huber_loss, cylos.l1_loss], ids=str)
def test_outliers_leave_the_fit_alone(make, loss):
    x, y, truth = problem("real")
    y = np.where(np.arange(len(y)) % 50 == 0, 1e4, y)
    objective = make(loss)
    fit = NATIVE[make](objective, x, y, start=objective.starting_score(y), rounds=60, rate=0.1)
    assert np.median(abs(fit.scores - truth)) < 1  # the noise's standard deviation


def test_a_majority_of_exact_fits_does_not_stall_the_rest(make):
    x, *_ = problem("real")
    y = np.where(x[:, 0] > 0.6, 100.0, 0.0)
    objective = make(cylos.l1_loss)
    fit = NATIVE[make](objective, x, y, start=objective.starting_score(y), rounds=60)
    assert abs(fit.scores - y).mean() < 0.05 * y.mean()


def test_signs_train_alike_once_a_classifier_has_encoded_them(make):
    x, signs, _ = problem("signs")
    objective = make(cylos.soft_margin_loss)
    # XGBClassifier insists on 0 and 1, and LGBMClassifier encodes labels itself.
    labels = (signs > 0 if make is XGBoostObjective else signs).astype(int)
    encoded = SKLEARN[make](objective, x, labels)
    np.testing.assert_array_equal(encoded.scores, NATIVE[make](objective, x, signs).scores)


@pytest.mark.parametrize("train", [xgboost_native, xgboost_sklearn])
@pytest.mark.parametrize("loss", [cylos.l1_loss, cylos.multilabel_soft_margin_loss], ids=str)
def test_xgboosts_outputs_train_as_they_would_alone(train, loss, rng):
    x, *_ = problem("real")
    y = x[:, :2] * [1, 1000] if loss is cylos.l1_loss else (x[:, :2] > 0.2).astype(float)
    weight = rng.uniform(0.2, 3, len(y))
    objective = XGBoostObjective(loss)
    start = objective.starting_score(y, sample_weight=weight)
    together = train(objective, x, y, weight, start).scores
    alone = [train(objective, x, y[:, k], weight, start[k]).scores for k in range(2)]
    np.testing.assert_allclose(together.T, alone, rtol=1e-5, atol=1e-6)


def test_xgboost_takes_probabilities_as_targets():
    x, y, _ = problem("classes")
    objective = XGBoostObjective(cylos.cross_entropy)
    of_ids, of_rows = (
        xgboost_native(objective, x, labels, start=objective.starting_score(labels)).scores
        for labels in (y, np.eye(3)[y])
    )
    np.testing.assert_allclose(of_rows, of_ids, rtol=0, atol=1e-5)


def test_two_classes_are_sent_to_the_logistic_loss(make):
    with pytest.raises(ValueError, match="for two classes use binary_cross_entropy_with_logits"):
        SKLEARN[make](make(cylos.cross_entropy), *bundled("breast_cancer"))


@pytest.mark.parametrize(
    ("loss", "data"), [(cylos.sigmoid_focal_loss, "breast_cancer"), (cylos.cross_entropy, "wine")]
)
def test_xgboosts_classifier_applies_the_same_link(loss, data):
    x, y = bundled(data)
    objective = XGBoostObjective(loss)
    start = objective.starting_score(y)
    base_score = objective.inverse_link(start) if data == "breast_cancer" else start.tolist()
    model = xgboost.XGBClassifier(objective=objective, base_score=base_score, n_jobs=1)
    model.set_params(n_estimators=10, max_depth=3).fit(x, y)
    wanted = objective.inverse_link(xgboost_native(objective, x, y, start=start).scores)
    probabilities = model.predict_proba(x)
    got = probabilities[:, 1] if data == "breast_cancer" else probabilities
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5)


def test_pos_weight_does_what_scale_pos_weight_does_for_the_boosters_own(make):
    x, y = bundled("breast_cancer")

    def scores(**params):
        if make is XGBoostObjective:
            model = xgboost.XGBClassifier(n_estimators=5, base_score=0.5, n_jobs=1, **params)
            return model.fit(x, y).predict(x, output_margin=True)
        model = lightgbm.LGBMClassifier(n_estimators=5, **LIGHTGBM, **params)
        return model.fit(x, y, init_score=np.zeros(len(y))).predict(x, raw_score=True)

    plain, weighted = (make(cylos.binary_cross_entropy_with_logits, pos_weight=w) for w in (1, 5))
    ignored = scores(objective=plain, scale_pos_weight=5)
    np.testing.assert_array_equal(ignored, scores(objective=plain))
    np.testing.assert_allclose(scores(objective=weighted), scores(scale_pos_weight=5), atol=1e-5)


def test_estimators_clone_search_and_pickle(make):
    x, y = bundled("diabetes")
    useless, useful = make(cylos.pinball_loss, quantile=0.01), make(cylos.huber_loss, delta=30.0)
    if make is XGBoostObjective:
        model = xgboost.XGBRegressor(max_depth=2, n_jobs=1, eval_metric=useful.metric)
    else:
        model = lightgbm.LGBMRegressor(**LIGHTGBM)
    model.set_params(n_estimators=30)
    best = GridSearchCV(model, {"objective": [useless, useful]}, cv=2).fit(x, y).best_estimator_
    assert repr(best.objective) == repr(useful)
    pickled = pickle.dumps(best)
    assert b"cylos.boosting._" not in pickled
    for copy in pickle.loads(pickled), clone(best).fit(x, y):
        np.testing.assert_array_equal(copy.predict(x), best.predict(x))


def test_the_docs_run():
    names = run_page("boosting.md")
    upper, y, y_test = names["upper"], names["y"], names["y_test"]
    standard_error = np.sqrt(0.9 * 0.1 / len(y_test))
    assert (y_test < upper).mean() == pytest.approx(0.9, abs=2 * standard_error)
    # A constant would cover as many rows.
    loss = partial(cylos.pinball_loss, target=y_test, quantile=0.9)
    assert loss(upper) < 0.85 * loss(np.full(len(y_test), np.quantile(y, 0.9)))
    assert (names["probabilities"].argmax(axis=1) == names["labels"]).mean() > 0.95


def test_the_examples_intervals_cover_held_out_rows(capsys):
    runpy.run_path(str(ROOT / "examples/boosted_intervals.py"), run_name="__main__")
    _, constant, *boosted = (line.split() for line in capsys.readouterr().out.splitlines())
    assert len(boosted) == 2
    for _, coverage, width in boosted:
        assert float(coverage.rstrip("%")) == pytest.approx(80, abs=5)
        assert float(width) < float(constant[-1]) / 2
