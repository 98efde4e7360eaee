"""Black-box peers for plants.py, which runs this file in their own environment. It does not import sdefit.

Each tool yields candidate models. A model is a function of the inputs (M, d) and the first readings (W, n)
that returns a free run (M, n). The one whose free runs fit the training records best, by BIC, is kept.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

ORDERS, SEEDS, NEURONS = (1, 2, 3, 4), 3, 5
SUBSPACE_ORDERS, BLOCK_ROWS, SUBSPACE_ROWS = range(1, 11), (10, 20), 4000
MOST_LAGS = 30


def arx():
    from statsmodels.regression.linear_model import OLS

    def regressors(u, y, k, lags):
        return np.concatenate([[1], u[k - lags : k + 1].ravel(), y[k - lags : k].ravel()])

    def free_run(weights, lags, u, first):
        y = np.vstack([first, np.zeros((len(u) - len(first), first.shape[1]))])
        for k in range(len(first), len(u)):
            y[k] = regressors(u, y, k, lags) @ weights
        return y

    def candidates(records, window):
        for lags in range(1, min(MOST_LAGS, window) + 1):
            rows = np.array([regressors(u, y, k, lags) for u, y in records for k in range(lags, len(u))])
            targets = np.vstack([y[lags:] for _, y in records])
            weights = np.column_stack([OLS(target, rows).fit().params for target in targets.T])
            yield f"{lags} lags", weights.size, partial(free_run, weights, lags)

    return candidates


def subspace():
    import pandas as pd
    from nfoursid.nfoursid import NFourSID
    from scipy.signal import dlsim

    def free_run(system, u, first):
        matrices, window = (system.a, system.b, system.c, system.d, 1), len(first)
        seen = np.vstack([system.c @ np.linalg.matrix_power(system.a, k) for k in range(window)])
        start = np.linalg.lstsq(seen, (first - dlsim(matrices, u[:window])[1]).ravel(), rcond=1e-4)[0]
        return dlsim(matrices, u, x0=start)[1]

    def candidates(records, window):
        # It takes one record, and its memory grows with the square of the rows.
        u, y = (part[:SUBSPACE_ROWS] for part in max(records, key=lambda record: len(record[0])))
        u, d, n = np.column_stack([u, np.ones(len(u))]), u.shape[1] + 1, y.shape[1]  # and an offset
        table = pd.DataFrame(np.hstack([u, y]))
        for rows in BLOCK_ROWS:
            method = NFourSID(table, list(range(d, d + n)), list(range(d)), rows)
            method.subspace_identification()
            for order in SUBSPACE_ORDERS:
                system = method.system_identification(order)[0]
                yield f"order {order}", order * (d + n) + d * n, partial(with_offset, system)

    def with_offset(system, u, first):
        return free_run(system, np.column_stack([u, np.ones(len(u))]), first)

    return candidates


def jax_sysid():
    """The network, its starting values and the optimiser's settings are those of its README."""
    from jax.nn import sigmoid
    from jax_sysid.models import Model

    def state(x, u, params):
        a, b, _, w1, w2, w3, b1, b2, *_ = params
        return a @ x + b @ u + w3 @ sigmoid(w1 @ x + w2 @ u + b1) + b2

    def output(x, u, params):
        _, _, c, *_, w4, w5, b3, b4 = params
        return c @ x + w5 @ sigmoid(w4 @ x + b3) + b4

    def initial(m, n, d, seed):
        draw, h = np.random.default_rng(seed).normal, NEURONS
        linear = [0.5 * np.eye(m), draw(0, 0.1, (m, d)), draw(0, 0.1, (n, m))]
        inner = [draw(0, 0.1, (h, m)), draw(0, 0.5, (h, d)), draw(0, 0.5, (m, h)), np.zeros(h), np.zeros(m)]
        return [*linear, *inner, draw(0, 0.5, (h, m)), draw(0, 0.5, (n, h)), np.zeros(h), np.zeros(n)]

    def free_run(model, u, first):
        start = model.learn_x0(u[: len(first)], first, verbosity=False)
        return np.asarray(model.predict(start, u)[0]).reshape(len(u), -1)

    def candidates(records, window):
        inputs, outputs = map(list, zip(*records, strict=True))
        d, n = inputs[0].shape[1], outputs[0].shape[1]
        for order in ORDERS:
            for seed in range(SEEDS):
                model = Model(order, n, d, state_fcn=state, output_fcn=output)
                model.init(params=(params := initial(order, n, d, seed)))
                model.loss(rho_x0=1e-4, rho_th=1e-4)
                model.optimization(adam_epochs=1000, lbfgs_epochs=1000, iprint=-1)
                model.fit(*((outputs, inputs) if len(records) > 1 else (outputs[0], inputs[0])))
                yield f"order {order}", sum(part.size for part in params), partial(free_run, model)

    return candidates


TOOLS = {"jax-sysid": jax_sysid, "n4sid": subspace, "arx": arx}


def criterion(size, model, records, window):
    errors = np.vstack([(model(u, y[:window]) - y)[window:] for u, y in records])
    value = len(errors) * np.log(np.mean(errors**2, axis=0)).sum() + size * np.log(len(errors))
    return value if np.isfinite(value) else np.inf


def main(tool, question, answer):
    task, candidates = json.loads(Path(question).read_text()), TOOLS[tool]()
    inputs, outputs = (np.vstack(parts) for parts in zip(*task["train"], strict=True))
    (u0, du), (y0, dy) = ((v.mean(0), np.where(v.std(0) > 0, v.std(0), 1)) for v in (inputs, outputs))
    train, test = ([((u - u0) / du, (y - y0) / dy) for u, y in task[key]] for key in ("train", "test"))
    window, start = task["window"], time.perf_counter()
    with np.errstate(all="ignore"):  # some candidates are unstable
        name, _, model = min(candidates(train, window), key=lambda c: criterion(*c[1:], train, window))
        took = time.perf_counter() - start
        runs = [(y0 + dy * model(u, first)[window:]).tolist() for u, first in test]
    Path(answer).write_text(json.dumps([name, took, runs]))


if __name__ == "__main__":
    main(*sys.argv[1:])
