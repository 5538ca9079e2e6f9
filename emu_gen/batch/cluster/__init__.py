"""A batch on a Ray cluster: one driver assigns items to workers that each hold a model."""
