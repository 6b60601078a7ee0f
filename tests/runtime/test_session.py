import numpy as np
import pytest

import qforge.runtime.session as axe
from qforge.runtime.simulator import run
from tests.lowering.plans import sample_for


def test_a_board_script_runs(built):
    sample = sample_for(built.model)
    expected = run(built.program, sample)
    assert axe.axengine_provider_name in axe.get_available_providers()
    options = axe.SessionOptions()
    with axe.InferenceSession(
        str(built.program_path), options, providers=[axe.axclrt_provider_name]
    ) as session:
        assert (session.get_providers(), session.get_session_options()) == (
            "AXCLRTExecutionProvider",
            options,
        )
        first = session.get_inputs()[0]
        assert (first.name, first.shape, first.dtype) == ("in/image:0", [1, 2, 6, 6], np.float32)
        assert [output.name for output in session.get_outputs()] == ["out.0", "out_0"]
        np.testing.assert_equal(session.run(None, sample), [expected["out.0"], expected["out_0"]])
        np.testing.assert_equal(session.run(["out_0"], input_feed=sample), [expected["out_0"]])


def test_the_model_may_be_bytes(built):
    session = axe.InferenceSession(built.program_path.read_bytes())
    assert session.get_providers() == "AxEngineExecutionProvider"
    assert session.run(None, sample_for(built.model))[0].shape == (1, 3, 1, 1)


def test_errors_have_pyaxengines_types(built):
    session, sample = axe.InferenceSession(built.program_path), sample_for(built.model)
    for wrong in (sample["gain"].astype(np.float64), sample["gain"][0]):
        with pytest.raises(AssertionError, match=r"'gain' must be float32 \[1, 3, 1, 1\]"):
            session.run(None, sample | {"gain": wrong})
    with pytest.raises(ValueError, match="'in/image:0' is missing"):
        session.run(None, {"gain": sample["gain"]})
    with pytest.raises(ValueError, match="no output 'out0'"):
        session.run(["out0"], sample)
    with pytest.raises(ValueError, match="no shape group 1"):
        session.run(None, sample, shape_group=1)
    with pytest.raises(ValueError, match="CUDAExecutionProvider"):
        axe.InferenceSession(built.program_path, providers=["CUDAExecutionProvider"])
