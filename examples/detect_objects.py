"""Draw boxes around the objects in a picture or a video, with a YOLO model. Suppression runs on the GPU too.

python examples/detect_objects.py yolo11n.onnx street.jpg found.jpg
python examples/detect_objects.py yolo11n.onnx street.mp4 found.mp4

The model is an export in Ultralytics' layout, with or without suppression in its graph.
"""

import argparse
import ast
import colorsys
import functools
from pathlib import Path

import av
import numpy as np
from onnx import helper, numpy_helper, parser
from PIL import Image, ImageDraw, ImageOps

import glinfer

SIDE = 640
#: From [1, 4 + classes, anchors] to rows of left, top, right, bottom, score and class.
SUPPRESSION = """tail () => (found) {
    _raw = Cast<to=1>(_raw_in) _centred = Gather<axis=1>(_raw, _box_rows) _scores = Slice(_raw, _four, _end, _one)
    _boxes = Transpose<perm=[0, 2, 1]>(_centred) _corners = MatMul(_boxes, _to_corners)
    _kept = NonMaxSuppression<center_point_box=1>(_boxes, _scores, _most, _overlap, _least)
    _places = Gather<axis=1>(_kept, _box_columns) _kept_corners = GatherND(_corners, _places)
    _flat = GatherND(_scores, _kept) _score = Reshape(_flat, _column)
    _number = Gather<axis=1>(_kept, _one) _class = Cast<to=1>(_number)
    found = Concat<axis=1>(_kept_corners, _score, _class) }"""


def add_suppression(threshold, model):
    graph = model.graph
    sizes = graph.output[0].type.tensor_type.shape.dim
    if sizes[-1].dim_value == 6:
        return
    constants = {
        "_box_rows": [0, 1, 2, 3], "_box_columns": [0, 2], "_one": [1], "_four": [4], "_end": [2**31 - 1],
        "_column": [-1, 1], "_most": [100], "_overlap": np.float32([0.45]), "_least": np.float32([threshold]),
        "_to_corners": np.float32([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]),
    }  # fmt: skip
    tail = parser.parse_graph(SUPPRESSION)
    graph.node.extend([helper.make_node("Identity", [graph.output[0].name], ["_raw_in"]), *tail.node])
    graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    graph.output[0].CopyFrom(tail.output[0])


class Detector:
    def __init__(self, session, threshold):
        self.session, self.threshold, [self.input] = session, threshold, session.get_inputs()
        self.size = tuple(side if isinstance(side, int) else SIDE for side in self.input.shape[:1:-1])
        self.names = ast.literal_eval(session.get_modelmeta().custom_metadata_map.get("names", "{}"))

    def mark(self, picture):
        """Draw on a picture, and give the label of each object."""
        padded = ImageOps.pad(picture, self.size, color=(114, 114, 114), centering=(0, 0))
        pixels = np.asarray(padded, np.float32).transpose(2, 0, 1)[None] / 255
        dtype = np.float16 if self.input.type == "tensor(float16)" else np.float32
        rows = self.session.run(None, {self.input.name: pixels.astype(dtype)})[0].reshape(-1, 6)
        scale, pen = max(np.divide(picture.size, self.size)), ImageDraw.Draw(picture)
        labels, height = [], max(12, picture.height // 40)
        for *box, score, number in rows[rows[:, 4] > self.threshold].tolist():
            labels.append(f"{self.names.get(int(number), int(number))} {score:.2f}")
            colour = tuple(round(255 * x) for x in colorsys.hsv_to_rgb(number * 0.382 % 1, 0.7, 1))
            left, top, right, bottom = (scale * x for x in box)
            pen.rectangle((left, top, right, bottom), outline=colour, width=height // 6)
            corner = max(left, 0), max(top - 1.2 * height, 0)
            pen.rectangle(pen.textbbox(corner, labels[-1], font_size=height), fill=colour)
            pen.text(corner, labels[-1], fill="black", font_size=height)
        return labels


def mark_video(detector, source, target):
    with av.open(source) as reader, av.open(target, "w") as writer:
        video = reader.streams.video[0]
        stream = writer.add_stream(writer.default_video_codec, video.guessed_rate)
        for number, frame in enumerate(reader.decode(video)):
            picture = frame.to_image().rotate(frame.rotation, expand=True)
            if not number:  # most codecs take only even sizes
                stream.width, stream.height = picture.width // 2 * 2, picture.height // 2 * 2
            print(f"frame {number}: {', '.join(detector.mark(picture))}")
            writer.mux(stream.encode(av.VideoFrame.from_image(picture)))
        writer.mux(stream.encode())


def main():
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("model", type=Path)
    options.add_argument("source", type=Path, help="a picture or a video")
    options.add_argument("target", type=Path, help="where to write it with the boxes")
    options.add_argument("--threshold", type=float, default=0.25, help="the least score to show")
    options.add_argument("--backend", default="auto")
    arguments = options.parse_args()
    if arguments.target.exists() and arguments.target.samefile(arguments.source):
        options.error("the target would overwrite the source")

    transform = functools.partial(add_suppression, arguments.threshold)
    with glinfer.InferenceSession(arguments.model, arguments.backend, transform=transform) as session:
        detector = Detector(session, arguments.threshold)
        if Image.registered_extensions().get(arguments.source.suffix.lower()) in (None, "MPEG"):
            mark_video(detector, arguments.source, arguments.target)
        else:
            picture = ImageOps.exif_transpose(Image.open(arguments.source)).convert("RGB")
            print(*detector.mark(picture), sep="\n")
            picture.save(arguments.target)


if __name__ == "__main__":
    main()
