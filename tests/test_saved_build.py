"""A saved build without checksums, as release 0.1.0 wrote them."""

from dataclasses import replace

import numpy as np
import pytest

from qforge.config.schema import BuildConfig, ModelType
from qforge.core.build_files import QDQ_FILE
from qforge.core.errors import UserError
from qforge.core.plan import IntType, QuantPlan
from qforge.core.scheme import Scheme
from qforge.export.qdq import to_qdq
from qforge.frontend import canonicalize, read_model, save_model
from qforge.models import DEMO
from qforge.pipeline.saved_build import load_build, save_build
from qforge.quant.placement import place_types
from qforge.quant.weights import round_to_nearest


@pytest.mark.parametrize("bits", [4, 8])
def test_zeroed_weight_codes_are_found_by_their_copy_in_the_qdq_model(tmp_path, bits):
    config = BuildConfig(input=str(tmp_path), model_type=ModelType.QuantAxModel)
    model = canonicalize(read_model(DEMO.path))
    annotation = place_types(model.graph, config.quant, Scheme("any"))
    plan = annotation.plan
    for node in annotation.weight_types:
        plan.weights[node.name] = round_to_nearest(node, IntType(bits, True), QuantPlan(), config.quant)
    save_model(to_qdq(model, plan), tmp_path / QDQ_FILE)
    save_build(model, model, plan, tmp_path)
    assert load_build(config)[0].plan.weights.keys() == plan.weights.keys()

    name, layer = plan.weights.popitem()
    plan.weights[name] = replace(layer, codes=np.zeros_like(layer.codes))
    save_build(model, model, plan, tmp_path)
    with pytest.raises(UserError, match=f"is damaged.*weights of {name!r}"):
        load_build(config)

    (tmp_path / QDQ_FILE).write_bytes(b"cut short")
    assert load_build(config)[0].plan
