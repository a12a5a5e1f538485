from quantledger.pipeline.matrix import expand_matrices
from quantledger.schemas.plan import PlanFile


def test_a_stage_that_follows_one_matrix_twice_has_its_cells_once():
    stages = {
        "q": {"kind": "quantize", "model": "f16", "matrix": {"tokens": list(range(40))}},
        "healed": {"kind": "heal", "model": "q", "reference": "f16"},
        "mixed": {"kind": "heal", "model": "healed", "reference": "q"},
    }
    plan, cells = expand_matrices(PlanFile.model_validate({"stages": stages}))
    assert cells["mixed"] == [f"mixed-{n}" for n in range(40)]
    assert plan.stages["mixed-7"].config == {"model": "healed-7", "reference": "q-7"}
