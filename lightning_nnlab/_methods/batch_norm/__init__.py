"""BatchNorm's statistics: watching them, and recomputing them."""
