import math

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import scipy.integrate

import plateau_jax as pj

small, plain = st.floats(1e-4, 0.4), st.floats(0.5, 3)


@hypothesis.settings(max_examples=25)
@hypothesis.given(small, small, plain, plain, st.floats(0.4, 0.99))
def test_the_closed_form_and_the_simulation_agree_with_scipy(a, b, target, tau, share):
    model = pj.TwoFactors(a, b, target, tau)
    times = np.linspace(0, model.wait(share), 4)
    exact = scipy.integrate.solve_ivp(
        lambda _, f: [
            f[1] * (target - f[0] * f[1]) / tau / 2,
            f[0] * (target - f[0] * f[1]) / tau / 2,
        ],
        times[[0, -1]],
        [a, b],
        t_eval=times,
        rtol=1e-10,
        atol=1e-14,
    ).y
    assert exact[:, -1].prod() == pytest.approx(share * target, rel=1e-6)
    np.testing.assert_allclose(model.simulate(times), exact, rtol=1e-6)


def test_a_start_100_times_larger_buys_what_twice_the_rate_does():
    assert pj.TwoFactors(1e-3, 1e-3, target=2, tau=3).wait() == pytest.approx(1.5 * math.log(2e6))
    lines = pj.TwoFactors().plot().axes[0].lines
    waits = [np.interp(0.5, line.get_ydata(), line.get_xdata()) for line in lines]
    assert waits == pytest.approx([math.log(1e4), *[math.log(1e2)] * 2], abs=0.02)


@pytest.mark.parametrize(
    "call",
    [
        lambda: pj.TwoFactors(a=0),
        lambda: pj.TwoFactors(a=2, b=2),
        lambda: pj.TwoFactors().wait(1),
        lambda: pj.TwoFactors().simulate([2, 1]),
        lambda: pj.TwoFactors(a=0.2, b=0.2).plot(),
    ],
)
def test_a_model_with_no_wait_is_refused(call):
    with pytest.raises(pj.UsageError, match=r"must"):
        call()
