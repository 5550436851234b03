import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_iris, make_circles
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from lipkern.margin import ClippedReLUClassifier, teacher_data, tent_teacher

X, Y = make_circles(120, noise=0.05, factor=0.4, random_state=0)


def quick(**settings):
    return ClippedReLUClassifier(**{"steps": 60} | settings)


def test_scikit_learns_own_checks():
    check_estimator(quick(hidden=(8,), steps=10, lr=0.1), on_skip=None)


@pytest.mark.parametrize("labels", [("out", "in"), (7, -3), (False, True), (0.0, 1.0)])
def test_any_two_labels(labels):
    y = [labels[index] for index in Y]
    model = quick().fit(X.tolist(), y)
    assert model.classes_.tolist() == sorted(labels)
    assert model.predict(X).tolist() == y


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors(dtype):
    x, y = torch.tensor(X, dtype=dtype, requires_grad=True), torch.tensor(Y)
    assert quick().fit(x, y).score(x, y) == 1


def test_data_frames():
    pandas = pytest.importorskip("pandas")
    frame, y = pandas.DataFrame(X, columns=["a", "b"]), pandas.Series(np.array(["no", "yes"])[Y])
    model = quick().fit(frame, y.astype("category"))
    assert model.score(frame, y) == 1
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["b", "a"]])


def test_units_do_not_matter():
    moved = np.c_[X * [1e4, 1e-6] + [1.7e9, 0], np.full(len(X), 5.0)]
    before = moved.copy()
    model = quick().fit(moved, Y)
    assert model.score(moved, Y) == 1 and np.array_equal(moved, before)
    assert quick(rescale=False).fit(moved, Y).score(moved, Y) < 0.8


def test_a_wide_network_does_not_stick_in_the_clip():
    x, y = load_breast_cancer(return_X_y=True)
    assert quick(hidden=(128, 128)).fit(x[::2], y[::2]).score(x[1::2], y[1::2]) > 0.93


def test_scores_estimate_the_regression_function():
    x, y, eta = teacher_data(tent_teacher, 4000, 2)
    model = quick(hidden=(8,), steps=200).fit(x, y)
    assert np.abs(model.decision_function(x) - eta.numpy()).mean() < 0.05
    assert model.predict_proba(x)[:, 1].mean() == pytest.approx((y > 0).double().mean().item(), abs=0.01)


def test_a_zero_output_is_the_second_class():
    model = quick(steps=0).fit(X, Y)
    torch.nn.init.zeros_(model.network_[-2].weight)
    assert model.predict(X[:3]).tolist() == [1, 1, 1]


def test_the_penalty_and_the_box_reach_the_network():
    def sizes(**settings):
        network = quick(**settings).fit(X, Y).network_
        return torch.nn.utils.parameters_to_vector(network.parameters()).abs()

    assert sizes(radius=0.25).max() == 0.25
    assert (sizes(penalty=0.02, p=1) < 0.01).sum() > 2 * (sizes(penalty=0.02, p=2) < 0.01).sum()


def test_model_selection_and_pickle():
    pipeline = make_pipeline(StandardScaler(), quick())
    assert cross_val_score(pipeline, X, Y, cv=2, scoring="roc_auc").min() > 0.99
    search = GridSearchCV(quick(), {"hidden": [(), (16,)]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"hidden": (16,)}
    for copy in (pickle.loads(pickle.dumps(search)), clone(search.best_estimator_).fit(X, Y)):
        assert np.array_equal(copy.decision_function(X), search.decision_function(X))


def test_more_classes_name_the_wrapper_which_works():
    x, y = load_iris(return_X_y=True)
    with pytest.raises(ValueError, match="OneVsRestClassifier"):
        quick().fit(x, y)
    assert OneVsRestClassifier(quick()).fit(x, y).score(x, y) > 0.93


def test_no_seed_varies_and_leaves_the_global_generators():
    torch_state, numpy_state = torch.get_rng_state(), pickle.dumps(np.random.get_state())
    one, other = (quick(steps=1, random_state=None).fit(X, Y).decision_function(X) for _ in range(2))
    assert not np.array_equal(one, other)
    assert torch.equal(torch_state, torch.get_rng_state())
    assert numpy_state == pickle.dumps(np.random.get_state())


def test_a_failed_fit_leaves_no_stale_network():
    model = quick(steps=1).fit(X, Y)
    with pytest.raises(ValueError, match="one class"):
        model.fit(X[:, :1], np.ones(len(X)))
    with pytest.raises(NotFittedError):
        model.predict(X[:, :1])


def test_only_the_estimator_needs_scikit_learn():
    script = "import sys; sys.modules['sklearn'] = None; import lipkern.margin as m; m.ClippedReLUClassifier"
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "in __getattr__" in stderr and "lipkern[margin]" in stderr.splitlines()[-1]
