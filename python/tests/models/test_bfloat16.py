"""Small models in bfloat16, on a GPU too. The cases are few, since each set of options has a kernel to compile."""

import pytest
import torch
from conftest import FULL

from . import scenes, small
from .scenes import assert_nothing_dense, both, padding, run

pytestmark = pytest.mark.filterwarnings("error:Heedful")

# The family, the number of tokens, the scene and its other arguments.
CASES = {
    "left padding": ("llama", 150, scenes.whole, padding("left", 150)),
    "soft cap, right padding": ("gemma2", 150, scenes.whole, padding("right", 150)),
    "sliding cache": ("mistral", 14, scenes.in_steps, padding("left", 14), False),
    "sinks, static cache": ("gpt_oss", 14, scenes.in_steps, padding("left", 14), True),
    "gradients, right padding": ("gemma2", 150, scenes.gradients, padding("right", 150)),
    "gradients, packed documents": ("gpt_oss", 150, scenes.gradients, None),
}


def assert_as_near_as_eager(ours, eager, exact):
    """Against float32 on the same weights, we may be twice as far off as eager attention in bfloat16 is."""
    ours, eager = ((result.float().cpu() - exact).norm() for result in (ours, eager))
    assert ours <= 2 * eager
    assert eager <= 0.1 * exact.norm(), "so wide a bound would show nothing"


@pytest.mark.parametrize("case", CASES)
def test_against_eager(case, device, calls):
    family, length, scene, *arguments = CASES[case]
    model, ids = small.build(family).bfloat16(), small.tokens(length)
    exact = run(model.float(), "eager", scene, ids, *arguments)
    assert_as_near_as_eager(*both(model.to(device, torch.bfloat16), scene, ids, *arguments), exact)
    assert_nothing_dense(calls)


@pytest.mark.cuda
@pytest.mark.skipif(not FULL, reason="Inductor is slow, and runs only under HEEDFUL_FULL=1")
def test_generate_replays_its_step_as_a_cuda_graph():
    """With a static cache on a GPU, `generate` compiles and captures the step without being asked."""
    model, ids, mask = small.build("gemma2").to("cuda", torch.bfloat16), small.tokens(4), padding("left", 4)
    torch.compiler.reset()
    settings = {"min_new_tokens": 8, "max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(ids.cuda(), attention_mask=mask.cuda(), cache_implementation="static", **settings)

    # Rounding may change a token, so eager attention is fed the ones that we chose.
    def logits(model):
        seen = torch.nn.functional.pad(mask, (0, 7), value=1).to(model.device)
        positions = (seen.cumsum(-1) - 1).clamp(min=0)
        return model(made.sequences[:, :-1].to(model.device), attention_mask=seen, position_ids=positions).logits[:, 3:]

    eager = run(model, "eager", logits)
    exact = run(model.to("cpu", torch.float32), "eager", logits)
    assert_as_near_as_eager(torch.stack(made.logits, dim=1), eager, exact)
