"""Rewards and verdicts to per-token advantages."""
