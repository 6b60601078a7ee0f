"""Loops that torch has no single operator for, compiled for this CPU when they are first called.

The LLVM in the llvmlite wheel compiles them, so installing needs no compiler. Nothing is stored, and the
loops run on torch's threads. Rounding and histograms give plain torch's bits, and the other loops differ in
the last bits, Winograd's convolutions by a relative 2e-6 or so.
"""
