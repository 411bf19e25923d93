"""Wrong labels: injecting them, and finding them."""
