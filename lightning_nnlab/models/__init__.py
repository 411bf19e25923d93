"""Example LightningModules and their networks."""
