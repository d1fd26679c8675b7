"""Signals during a long call. The calls that must end early would otherwise take very long."""

import pytest

from tests.support.processes import output_of

PRELUDE = """
import signal, threading, numpy as np, cylos

def stretched(*shape):
    return np.broadcast_to(np.float32(1), shape)

def press_ctrl_c(after):
    threading.Timer(after, signal.raise_signal, [signal.SIGINT]).start()

def interrupted(call, after=0.2):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        press_ctrl_c(after)
        call()
    except KeyboardInterrupt:
        return True
"""
ENDLESS = {
    "elementwise": "cylos.log_cosh_loss(stretched(2**20, 2**20), stretched(2**20, 2**20))",
    "rows": "cylos.cross_entropy(stretched(2**25, 2**17), stretched(2**25), reduction='sum')",
    "split rows": "cylos.logsumexp(stretched(2**14, 2**26))",
    "labelled rows": "cylos.multi_margin_loss(stretched(2**22, 2**20), stretched(2**22))",
    "lists": "cylos.multilabel_margin_loss(stretched(2**24, 2**16), stretched(2**24, 2**16))",
}


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_call_and_frees_its_memory(threads):
    calls = ", ".join(f"lambda: {call}" for call in ENDLESS.values())
    script = f"""
import tracemalloc
cylos.set_num_threads({threads})
tracemalloc.start()
print(all(map(interrupted, [{calls}])), tracemalloc.get_traced_memory()[0] < 2**20)
print(cylos.mse_loss(stretched(2**20), np.zeros(2**20)))
"""
    assert output_of(PRELUDE + script).split() == ["True", "True", "1.0"]


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_call_of_few_but_costly_elements(threads):
    """Its 8 million elements take seconds. The gradient's last row shows that it did not end."""
    script = f"""
cylos.set_num_threads({threads})
frames, count, labels = 8000, 330, 3000
logits, out = stretched(frames, count, 3), np.full((frames, count, 3), np.nan, np.float32)
given = logits, stretched(count, labels), frames * stretched(count), labels * stretched(count)
print(interrupted(lambda: cylos.ctc_loss.grad(*given, out=out), 0.05), np.isnan(out[:, -1]).all())
"""
    assert output_of(PRELUDE + script).split() == ["True", "True"]


def test_a_handler_may_call_cylos_and_let_the_call_go_on():
    script = """
seen = []
def handler(*_):
    seen.append(cylos.mse_loss(stretched(2**17), np.zeros(2**17)))
    press_ctrl_c(0.01)

signal.signal(signal.SIGINT, handler)
press_ctrl_c(0.01)
size, x = 2**26, np.float32(3)
while len(seen) < 3:  # until one call has been long enough
    seen.clear()
    size *= 2
    value = cylos.mse_loss(np.broadcast_to(x, size), stretched(size))
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(value, *set(seen))
"""
    assert output_of(PRELUDE + script).split() == ["4.0", "1.0"]


def test_a_call_that_writes_over_its_input_finishes_first():
    script = """
cylos.set_num_threads(1)
x = np.zeros(2**27, np.float16)[::-1]
call = lambda: cylos.tweedie_loss.grad(x, stretched(x.size), power=0, grad_output=x.size, out=x)
x[...] = np.log(2)
print(interrupted(call, after=0.01), np.ptp(x.view(np.uint16)))
"""
    assert output_of(PRELUDE + script).split() == ["True", "0"]
