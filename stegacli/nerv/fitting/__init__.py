"""Fitting segments to their frames, on this machine or on a cluster."""
