"""The export target `webgpu`: compute Programs as JSON, and the JavaScript that replays them."""
