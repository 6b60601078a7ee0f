"""The C++ stand-in. Each kernel here does many things, as compiling is what takes the time."""

import numpy as np
import pytest

from qforge.core.errors import CheckFailed
from qforge.targets.ascend.operators import DebugOptions, debug_case
from qforge.targets.ascend.operators.case import DTYPES
from qforge.targets.ascend.operators.launching import Launch
from qforge.targets.ascend.operators.loading import load_case
from qforge.targets.ascend.operators.sources import find_sources
from tests.targets.ascend.operators.cases import save_case, tensor

EXACT = DebugOptions(rtol=0, atol=0)
FAULTS = {
    "DataCopy(t, gm, 20);": r"unaligned copy in block 0, DataCopy at .*kernel.cpp:\d+: .* would copy 32",
    "DataCopy(t[1], gm, 16);": "unaligned address",
    "DataCopy(t, gm, 48);": "96 bytes at offset 0 of a buffer of 64 in UB",
    "DataCopy(gm[48], t, 32);": "64 bytes at offset 96 of data, which has 128",
    "gm.GetValue(-1);": "offset -2 of data",
    "data[128] = 1; queue.FreeTensor(t);": "wrote outside data",
    "TBuf<> big; pipe.InitBuffer(big, 192 * 1024);": "of UB, which has 196608",
    "queue.AllocTensor<half>(); queue.AllocTensor<half>();": "all 2 buffers",
    "queue.DeQue<half>();": "the queue is empty",
    "queue.EnQue(t); queue.EnQue(queue.AllocTensor<half>());": "of depth 1, is full",
    "queue.EnQue(t); Abs(t, t, 16);": "between EnQue and DeQue",
    "queue.FreeTensor(t); queue.AllocTensor<half>(); Abs(t, t, 16);": "after FreeTensor",
    "other.EnQue(t);": "another queue",
    "other.AllocTensor<half>();": "InitBuffer was not called",
    "pipe.InitBuffer(other, 9, 32);": "may have 8 buffers",
    "DataCopy(t, gm, 16); Abs(t, t, 16);": "may still be writing",
    ";": "never freed",
    "auto b = t.ReinterpretCast<int8_t>(); Add(b, b, b, 32);": "Cast first",
    "Cast(t.ReinterpretCast<int8_t>(), t.ReinterpretCast<float>(), RoundMode::CAST_RINT, 8);": "from half",
    "Mmad(t.ReinterpretCast<float>(), t, t, {16, 16, 16});": "must be in L0A",
    "ASSERT(GetBlockNum() == 0);": "failed assertion",
    "std::exit(0);": "ended the process",
    "*(volatile int*)8 = 0;": "crashed",
    "for (;;) {}": "stopped after",
}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    branches = "\n".join(f"if (*which == {at}) {{ {code} }}" for at, code in enumerate(FAULTS))
    source = f"""void probe(GM_ADDR which, GM_ADDR data) {{
        TPipe pipe; TQue<TPosition::VECIN, 1> queue; TQue<TPosition::VECOUT, 1> other; GlobalTensor<half> gm;
        gm.SetGlobalBuffer((half*)data);
        pipe.InitBuffer(queue, 2, 64);
        LocalTensor<half> t = queue.AllocTensor<half>();
        {branches}
    }}"""
    params = [tensor(folder, "which", "input", np.uint8([0])), tensor(folder, "data", "output", np.zeros(16))]
    case = load_case(save_case(folder, params, source))
    return Launch(case, find_sources(case, None), folder, "ascend910b", None)


@pytest.mark.parametrize("code", FAULTS)
def test_faults_are_caught(faulty, code):
    with pytest.raises(CheckFailed, match=FAULTS[code]):
        faulty.run([np.uint8([list(FAULTS).index(code)]), None], 0.1 if code.startswith("for") else 60)


def test_a_chip_without_padded_copies(tmp_path):
    source = "void probe(GM_ADDR x) { DataCopyPad(GlobalTensor<half>(), LocalTensor<half>(), {}); }"
    case = save_case(tmp_path, [tensor(tmp_path, "x", "input", [1])], source)
    with pytest.raises(CheckFailed, match="this chip has no DataCopyPad"):
        debug_case(case, DebugOptions(chip="ascend310p"))


def test_rounding_agrees_with_numpy(tmp_path):
    every_half = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    ordered = np.sort(every_half[np.isfinite(every_half)]).astype(np.float32)
    noise = np.random.default_rng(0).integers(1 << 32, size=5000, dtype=np.uint32).view(np.float32)
    x = np.concatenate(
        [(ordered[1:] + ordered[:-1]) / 2, noise[~np.isnan(noise)], np.float32([65520, np.nan])]
    )
    ties = np.float32([-2.5, -0.5, 0.5, 1.5, 2.5, 2.7, 1e20, -1e20])
    whole = [np.rint(ties), np.floor(ties), np.ceil(ties), np.trunc(ties + np.sign(ties) / 2), np.trunc(ties)]
    with np.errstate(over="ignore"):
        goldens = {"halves": x.astype(np.float16), "brains": x.astype(DTYPES["bfloat16"])}
    goldens |= {"floats": every_half.astype(np.float32), "whole": np.int16(np.clip(whole, -32768, 32767))}
    params = [
        tensor(tmp_path, name, "input", a) for name, a in (("x", x), ("all", every_half), ("ties", ties))
    ]
    params += [tensor(tmp_path, name, "output", golden) for name, golden in goldens.items()]
    source = f"""
    void probe(float* x, half* all, float* ties, half* halves, bfloat16_t* brains,
               float* floats, int16_t* whole) {{
        for (int i = 0; i < {x.size}; ++i) halves[i] = x[i], brains[i] = x[i];
        for (int i = 0; i < 65536; ++i) floats[i] = all[i];
        TPipe pipe; TBuf<> scratch; pipe.InitBuffer(scratch, 64);
        auto in = scratch.Get<float>(); auto out = in[8].ReinterpretCast<int16_t>();
        for (int i = 0; i < 8; ++i) in.SetValue(i, ties[i]);
        for (int mode = 1; mode <= 5; ++mode) {{
            Cast(out, in, RoundMode(mode), 8);
            for (int i = 0; i < 8; ++i) *whole++ = out.GetValue(i);
        }}
    }}"""
    assert [result.mismatches for result in debug_case(save_case(tmp_path, params, source), EXACT)] == [0] * 4


def test_strided_and_padded_copies_and_reductions(tmp_path):
    x = np.arange(64, dtype=np.float32)
    picked = np.r_[x[:8], x[24:32], -1, x[1:4], [-1] * 4, -1, x[6:9], [-1] * 4]
    golden = np.float32([*picked, picked.sum(), picked.max(), picked.min()])
    source = """void probe(float* x, float* y) {
        TPipe pipe; TBuf<> scratch; pipe.InitBuffer(scratch, 256); auto t = scratch.Get<float>();
        GlobalTensor<float> in, out; in.SetGlobalBuffer(x); out.SetGlobalBuffer(y);
        DataCopy(t, in, {2, 1, 2, 0});
        DataCopyPad(t[16], in[1], {2, 12, 8, 0, 0}, {true, 1, 0, -1});
        PipeBarrier<PIPE_ALL>();
        ReduceSum(t[32], t, t[56], 32); ReduceMax(t[40], t, t[56], 32); ReduceMin(t[48], t, t[56], 32);
        SetFlag<HardEvent::V_MTE3>(EVENT_ID0); WaitFlag<HardEvent::V_MTE3>(EVENT_ID0);
        DataCopy(out, t, 32);
        DataCopyPad(out[32], t[32], {3, 4, 0, 0, 0});
    }"""
    params = [tensor(tmp_path, "x", "input", x), tensor(tmp_path, "y", "output", golden)]
    assert debug_case(save_case(tmp_path, params, source), EXACT)[0].mismatches == 0


def test_a_requantized_convolution(tmp_path):
    generator = np.random.default_rng(0)
    x = generator.integers(-20, 20, (64, 7, 8), np.int8)
    weight = generator.integers(-20, 20, (16, 64, 3, 3), np.int8)
    padded = np.pad(x.astype(np.int32), ((0, 0), (1, 1), (1, 0)), constant_values=3)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    sums = np.einsum("cyxhw,ochw->yxo", windows, weight).reshape(16, 16)
    scale_bits = np.float32(0.0237).view(np.uint32)
    scaled = np.float32(np.maximum(sums, 0)) * (scale_bits & np.uint32(0xFFFFE000)).view(np.float32)
    golden = np.int8(np.clip(np.rint(np.minimum(scaled, 255)) - 100, -128, 127))
    params = [
        tensor(tmp_path, "x", "input", x.reshape(2, 32, 7, 8).transpose(0, 2, 3, 1)),
        tensor(tmp_path, "w", "input", weight.reshape(16, 2, 32, 3, 3).transpose(1, 3, 4, 0, 2)),
        tensor(tmp_path, "y", "output", golden),
    ]
    source = f"""void probe(int8_t* x, int8_t* w, int8_t* y) {{
        TBuf<TPosition::A1> l1; TBuf<TPosition::A2> a; TBuf<TPosition::B2> b; TBuf<TPosition::CO1> c;
        TPipe pipe; pipe.InitBuffer(l1, 16384);
        pipe.InitBuffer(a, 9216); pipe.InitBuffer(b, 9216); pipe.InitBuffer(c, 1024);
        GlobalTensor<int8_t> xs, ws, ys; xs.SetGlobalBuffer(x); ws.SetGlobalBuffer(w); ys.SetGlobalBuffer(y);
        auto image = l1.Get<int8_t>(), filters = image[4096];
        DataCopy(image, xs, {x.size}); DataCopy(filters, ws, {weight.size});
        PipeBarrier<PIPE_ALL>();
        LoadData3DParamsV2<int8_t> window{{{{1, 0, 1, 1}}, 7, 8, 64, 576, 16, 0, 0, 2, 2, 3, 3, 1, 1, 3}};
        LoadData(a.Get<int8_t>(), image, window);
        LoadData(b.Get<int8_t>(), filters, LoadData2DParams{{0, 18, 1}});
        PipeBarrier<PIPE_ALL>();
        Mmad(c.Get<int32_t>(), a.Get<int8_t>(), b.Get<int8_t>(), {{16, 16, 576}});
        PipeBarrier<PIPE_ALL>();
        const uint64_t parameter = {int(scale_bits) | (-100 & 511) << 37 | 1 << 46};
        Fixpipe(ys, c.Get<int32_t>(), {{16, 16, 16, 16, true, REQ8, parameter}});
    }}"""
    assert debug_case(save_case(tmp_path, params, source))[0].mismatches == 0
