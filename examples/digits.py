"""Fit a softmax classifier to handwritten digits with SciPy's L-BFGS and cylos.

The objective is the one that scikit-learn's LogisticRegression minimises, so the
two should arrive at the same optimum.
"""

import numpy as np
from scipy.optimize import minimize
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import cylos

CLASSES = 10


def objective(flat: np.ndarray, pixels: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the summed loss plus an L2 penalty, and its gradient. The last row is the bias."""
    weights, bias = np.split(flat.reshape(-1, CLASSES), [-1])
    logits = pixels @ weights + bias
    loss, grad = cylos.cross_entropy.value_and_grad(logits, labels, reduction="sum")
    gradient = np.vstack([pixels.T @ grad + weights, grad.sum(axis=0)])
    return loss + (weights**2).sum() / 2, gradient.ravel()


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(pixels / 16, labels, random_state=0)

    start = np.zeros((pixels.shape[1] + 1) * CLASSES)
    fit = minimize(
        objective, start, (train_x, train_y), "L-BFGS-B", jac=True, options={"ftol": 1e-15}
    )
    ours = fit.x.reshape(-1, CLASSES)
    model = LogisticRegression(solver="newton-cg", tol=1e-12).fit(train_x, train_y)
    theirs = np.vstack([model.coef_.T, model.intercept_])

    print(f"{'':16}{'objective':>14}{'held-out accuracy':>20}")
    for name, solution in ("cylos + L-BFGS", ours), ("scikit-learn", theirs):
        value, _ = objective(solution.ravel(), train_x, train_y)
        predicted = (test_x @ solution[:-1] + solution[-1]).argmax(axis=1)
        print(f"{name:16}{value:14.8f}{(predicted == test_y).mean():20.2%}")
    print(f"Largest difference between their weights: {abs(ours - theirs)[:-1].max():.1e}")


if __name__ == "__main__":
    main()
