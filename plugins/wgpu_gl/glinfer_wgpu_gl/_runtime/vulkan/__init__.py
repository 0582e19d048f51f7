"""The `vulkan` driver."""
