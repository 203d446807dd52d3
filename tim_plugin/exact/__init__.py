"""Exact mode: kernels whose result for a token depends on nothing else in the batch.

A matmul's output is one sum in a fixed order, a query runs over its own list of keys, a norm or a softmax takes one row
at a time, and experts are added in the router's order. No log-prob depends on the backward pass, so that may use any
kernel. The self-test covers rows of up to 71 tokens, and each step's comparison covers the real lengths.
"""
