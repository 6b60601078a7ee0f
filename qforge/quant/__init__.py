"""Chooses every scale and every integer weight; the result is a `QuantPlan`."""
