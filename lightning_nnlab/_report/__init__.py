"""What users read: findings, charts, and one adapter for each logger."""
