"""The export targets `webgl1` and `webgl2`: fragment Programs as JSON, and the JavaScript that replays them."""
