"""Pass each frame of a render loop through a network, in the application's own GL context, and save the last.

The scene is drawn into a texture, the network reads that texture and writes another, and nothing crosses to the
host until the picture is saved. The network here finds edges; any model from RGBA pixels to RGBA pixels will do.

    python examples/render_loop.py edges.png
"""

import argparse
import sys

import moderngl
import numpy as np
import onnx.parser
from onnx import numpy_helper
from PIL import Image

import glinfer

VERTICES = """#version 330
void main() { gl_Position = vec4(gl_VertexID == 1 ? 3.0 : -1.0, gl_VertexID == 2 ? 3.0 : -1.0, 0.0, 1.0); }
"""
ORBITING_DISCS = """#version 330
uniform float time, size;
out vec4 color;
void main() {
    vec2 point = gl_FragCoord.xy / size * 2.0 - 1.0;
    color = vec4(0.0, 0.0, 0.0, 1.0);
    for (int disc = 0; disc < 3; disc++) {
        float angle = time + 2.094 * float(disc);
        color[disc] = step(distance(point, 0.35 * vec2(cos(angle), sin(angle))), 0.5);
    }
}
"""
NETWORK = """
<ir_version: 10, opset_import: ["": 18]>
edges (float[height, width, 4] frame) => (float[height, width, 4] picture) <int64[1] batch = {0}> {
    planes = Transpose<perm = [2, 0, 1]>(frame)
    image = Unsqueeze(planes, batch)
    slopes = Conv<group = 4, pads = [1, 1, 1, 1]>(image, laplacian)
    edges = Abs(slopes)
    result = Squeeze(edges, batch)
    picture = Transpose<perm = [1, 2, 0]>(result)
}
"""


def edge_network():
    model = onnx.parser.parse_model(NETWORK)
    laplacian = np.array([[1, 1, 1], [1, -8, 1], [1, 1, 1]], np.float32) / 3
    model.graph.initializer.append(numpy_helper.from_array(np.tile(laplacian, (4, 1, 1, 1)), "laplacian"))
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", nargs="?", default="edges.png")
    parser.add_argument("--frames", type=int, default=60)
    parser.add_argument("--size", type=int, default=512)
    arguments = parser.parse_args()
    size = arguments.size, arguments.size

    # An application with a window would use that window's context.
    headless = {"backend": "egl"} if sys.platform == "linux" else {}
    context = moderngl.create_context(require=430, standalone=True, **headless)
    frame, picture = (context.texture(size, 4, dtype="f4") for _ in range(2))
    program = context.program(vertex_shader=VERTICES, fragment_shader=ORBITING_DISCS)
    program["size"] = arguments.size
    scene = context.vertex_array(program, [])
    target = context.framebuffer([frame])
    target.use()

    with glinfer.InferenceSession(edge_network(), backend="gl", context=context) as session:
        for number in range(arguments.frames):
            program["time"] = number / 60
            scene.render(vertices=3)
            session.run(None, {"frame": frame}, into={"picture": picture})

    pixels = np.frombuffer(picture.read(), np.float32).reshape(*size, 4)
    Image.fromarray((pixels[::-1, :, :3].clip(0, 1) * 255).round().astype(np.uint8)).save(arguments.picture)
    print(f"saved frame {arguments.frames} as {arguments.picture}")


if __name__ == "__main__":
    main()
