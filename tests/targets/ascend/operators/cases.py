"""Builders of operator files."""

import json

import numpy as np

ADD_CUSTOM = """
#include "kernel_operator.h"
using namespace AscendC;

constexpr int32_t TOTAL_LENGTH = 8 * 2048;
constexpr int32_t USE_CORE_NUM = 8;
constexpr int32_t BLOCK_LENGTH = TOTAL_LENGTH / USE_CORE_NUM;
constexpr int32_t BUFFER_NUM = 2;

class KernelAdd {
public:
    __aicore__ inline void Init(GM_ADDR x, GM_ADDR y, GM_ADDR z, uint32_t tileNum)
    {
        rounds = tileNum * BUFFER_NUM;
        length = BLOCK_LENGTH / rounds;
        xGm.SetGlobalBuffer((__gm__ half*)x + BLOCK_LENGTH * GetBlockIdx(), BLOCK_LENGTH);
        yGm.SetGlobalBuffer((__gm__ half*)y + BLOCK_LENGTH * GetBlockIdx(), BLOCK_LENGTH);
        zGm.SetGlobalBuffer((__gm__ half*)z + BLOCK_LENGTH * GetBlockIdx(), BLOCK_LENGTH);
        pipe.InitBuffer(xQueue, BUFFER_NUM, length * sizeof(half));
        pipe.InitBuffer(yQueue, BUFFER_NUM, length * sizeof(half));
        pipe.InitBuffer(zQueue, BUFFER_NUM, length * sizeof(half));
    }
    __aicore__ inline void Process()
    {
        for (int32_t i = 0; i < rounds; i++) {
            LocalTensor<half> x = xQueue.AllocTensor<half>(), y = yQueue.AllocTensor<half>();
            DataCopy(x, xGm[i * length], length);
            DataCopy(y, yGm[i * length], length);
            xQueue.EnQue(x);
            yQueue.EnQue(y);
            x = xQueue.DeQue<half>();
            y = yQueue.DeQue<half>();
            LocalTensor<half> z = zQueue.AllocTensor<half>();
            Add(z, x, y, length);
            zQueue.EnQue<half>(z);
            xQueue.FreeTensor(x);
            yQueue.FreeTensor(y);
            z = zQueue.DeQue<half>();
            DataCopy(zGm[i * length], z, length);
            zQueue.FreeTensor(z);
        }
    }

private:
    TPipe pipe;
    TQue<QuePosition::VECIN, BUFFER_NUM> xQueue, yQueue;
    TQue<QuePosition::VECOUT, BUFFER_NUM> zQueue;
    GlobalTensor<half> xGm, yGm, zGm;
    uint32_t rounds, length;
};

extern "C" __global__ __aicore__ void add_custom(GM_ADDR x, GM_ADDR z, GM_ADDR y, uint32_t tileNumIn)
{
    KernelAdd op;
    op.Init(x, y, z, tileNumIn);
    op.Process();
}

#ifndef ASCENDC_CPU_DEBUG
void add_custom_do(uint32_t blocks, void* stream, uint8_t* x, uint8_t* z, uint8_t* y)
{
    add_custom<<<blocks, nullptr, stream>>>(x, z, y, 8);
}
#endif
"""


def save(folder, content, name="file.json"):
    (folder / name).write_text(json.dumps(content, indent=1))
    return folder / name


def tensor(folder, name, side, array):
    array = np.asarray(array)
    array.tofile(folder / f"{side}_{name}.bin")
    entry = {"name": name, "dtype": array.dtype.name, "param_type": side, "shape": array.shape}
    return entry | {"data_file": f"{side}_{name}.bin"}


def scalar(name, dtype, value):
    return {"name": name, "dtype": dtype, "param_type": "input", "shape": None, "data_value": value}


def save_case(folder, params, source, name="probe", **more):
    (folder / "kernel.cpp").write_text('#include "kernel_operator.h"\nusing namespace AscendC;\n' + source)
    kernel = {"kernel_source": "kernel.cpp", "kernel_name": name, "kernel_includes": []}
    return save(folder, {"op_type": name, "params": params, "kernel_info": kernel} | more, "case.json")


def save_add_case(folder, error=0):
    x, y = np.random.default_rng(0).normal(size=(2, 1, 16384)).astype(np.float16)
    z = x + y
    z[0, 9000] += error
    params = [
        tensor(folder, "x", "input", x),
        tensor(folder, "z", "output", z),
        tensor(folder, "y", "input", y),
    ]
    return save_case(folder, [*params, scalar("tileNumIn", "uint32", 8)], ADD_CUSTOM, "add_custom")


def operator(**changes):
    sides = {"input_desc": [{"name": "x", "type": ["fp16", "fp32"]}]}
    sides["output_desc"] = [{"name": "y", "type": ["fp16", "fp32"]}]
    return {"op": "ScaleCustom", **sides} | changes
