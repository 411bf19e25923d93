"""Filters and the covariance of their inputs."""
