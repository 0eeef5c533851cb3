"""Measuring a model beside its references, and the gate that decides whether it is promoted."""
