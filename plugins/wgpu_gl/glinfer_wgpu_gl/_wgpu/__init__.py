"""The `wgpu` backend."""
