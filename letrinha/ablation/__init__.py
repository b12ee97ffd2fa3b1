"""Comparing settings over paired seeds: plan, run, measure, test, report."""
