"""Run by the toolchain's Python 3.7: evaluates each NAME.pb of a folder on NAME.in.npz, into NAME.out.npz."""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf


def with_nhwc_depthwise(proto):
    """TensorFlow's CPU kernels lack the NCHW depthwise convolution that LEO requires."""
    for node in [node for node in proto.node if "data_format" in node.attr]:
        if node.attr["data_format"].s == b"NCHW":
            inner = proto.node.add()
            inner.CopyFrom(node)
            inner.name, inner.attr["data_format"].s = node.name + "/nhwc", b"NHWC"
            inner.attr["strides"].list.i[:] = [node.attr["strides"].list.i[n] for n in (0, 2, 3, 1)]
            inner.input[0] = node.name + "/input"
            transpose(proto, proto.node.add(name=inner.input[0]), node.input[0], [0, 2, 3, 1])
            transpose(proto, node, inner.name, [0, 3, 1, 2])
    return proto


def transpose(proto, node, source, perm):
    order = proto.node.add(name=node.name + "/perm", op="Const")
    order.attr["dtype"].type = tf.int32.as_datatype_enum
    order.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(perm, tf.int32))
    node.attr.clear()
    node.op, node.input[:], node.attr["T"].type = (
        "Transpose",
        [source, order.name],
        tf.float32.as_datatype_enum,
    )


def run(path):
    options = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    options.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), tf.Session(config=options) as session:
        tf.import_graph_def(with_nhwc_depthwise(tf.GraphDef.FromString(path.read_bytes())), name="")
        feed = {name + ":0": data for name, data in np.load(path.with_suffix(".in.npz")).items()}
        wanted = {name: name + ":0" for name in json.loads(path.with_suffix(".json").read_text())}
        np.savez(path.with_suffix(".out.npz"), **session.run(wanted, feed))


if __name__ == "__main__":
    for path in Path(sys.argv[1]).glob("*.pb"):
        try:
            run(path)
        except (ValueError, tf.errors.OpError) as error:
            path.with_suffix(".error").write_text(str(error))
