"""Graph ops that prepare a photo of any size, or its file, as the data loader does."""

from keras_capsules._backend import Tensor, tensorflow
from keras_capsules.task import UINT8_RANGE, Task

MAX_PIXELS = 80_000_000

LUMA = (0.299, 0.587, 0.114)
_PNG, _JPEG = b"\x89PNG", b"\xff\xd8"
_ORIENTATION_TAG = 0x0112


def takes_photos(task: Task) -> bool:
    """Return whether the model's samples are grey or RGB images of 8 bits."""
    is_patch = task.reading is not None and task.reading.resize == "patch"
    is_deep = task.raw_values or task.pixel_range[1] > UINT8_RANGE[1]
    return task.image_shape[2:] in ((1,), (3,)) and not is_patch and not is_deep


def prepare_images(images: Tensor, task: Task, size_dtype: str = "float64") -> Tensor:
    """Return uint8 images `(batch, height, width, channels)` in the model's shape and range.

    It repeats Pillow's bilinear filter and its rounding, in ops that TFLite and ONNX have too.
    Sizes are worked out in `size_dtype`: float64 rounds ties as Python does. TFLite lacks it.
    """
    tf, (*frame, channels) = tensorflow(), task.image_shape
    size, frame_size = tf.cast(tf.shape(images)[1:3], size_dtype), tf.constant(frame, size_dtype)
    resize = task.reading.resize if task.reading else "stretch"
    source = _fit_within(frame_size, size) if resize == "crop" else size
    target = _fit_within(size, frame_size) if resize == "pad" else frame_size
    size, source, target = (tf.cast(x, "float32") for x in (size, source, target))

    x = tf.transpose(_to_channels(images, channels), (0, 3, 1, 2))
    for axis in (1, 0):  # each pass resizes the last axis, and swaps the last two
        weights = _filter_weights(size[axis], source[axis], frame[axis], target[axis])
        resized = tf.matmul(tf.reshape(x, (-1, tf.shape(x)[3])), weights)
        resized = tf.reshape(resized, (-1, channels, tf.shape(x)[2], frame[axis]))
        x = tf.transpose(tf.floor(resized + 0.5), (0, 1, 3, 2))
    x = tf.reshape(x, (-1, channels, *frame))
    if resize == "pad":
        x = _pad_with_border_median(x, target)
    low, high = task.pixel_range
    return low + tf.transpose(x, (0, 2, 3, 1)) * ((high - low) / 255)


def _to_channels(images: Tensor, channels: int) -> Tensor:
    """Return grey or RGB floats. Images of 2 or 4 channels are first laid over white."""
    tf = tensorflow()
    x = tf.cast(images, "float32")
    if images.shape[-1] != 3:  # it is known only at run time
        count = tf.shape(x)[-1]
        tf.debugging.Assert((count >= 1) & (count <= 4), ["An image must have 1 to 4 channels."])
        colours = x[..., : tf.where(count > 2, 3, 1)]
        x = tf.cond(
            count % 2 == 0,
            lambda: tf.round(255 - (255 - colours) * x[..., -1:] / 255),
            lambda: colours,
        )
        x = x * tf.ones(3)
    if channels == 1:
        return tf.floor(tf.reduce_sum(x * tf.constant(LUMA), axis=-1, keepdims=True) + 0.5)
    return x


def _fit_within(sides: Tensor, frame: Tensor) -> Tensor:
    """Return the largest size of these proportions. A frame that differs by rounding is filled."""
    tf = tensorflow()
    scales = frame / sides
    smaller = tf.maximum(tf.round(sides * tf.reduce_min(scales)), 1)
    larger = tf.maximum(tf.round(sides * tf.reduce_max(scales)), 1)
    fills = tf.cast(tf.reduce_max(larger - frame) < 0.5, sides.dtype)
    return smaller + fills * (larger - smaller)


def _centred(count: Tensor, length: Tensor) -> Tensor:
    """Return the centres of `count` pixels, counted from the start of their middle `length`."""
    tf = tensorflow()
    positions = tf.cast(tf.range(tf.cast(count, "int32")), "float32")
    return positions + 0.5 - tf.floor((count - length) / 2)


def _inside(centres: Tensor, length: Tensor) -> Tensor:
    return tensorflow().cast((centres > 0) & (centres < length), "float32")


def _filter_weights(size: Tensor, source: Tensor, frame: int, target: Tensor) -> Tensor:
    """Return `(size, frame)`, which takes the middle `source` pixels to the middle `target`."""
    tf = tensorflow()
    taps, scale = _centred(size, source)[:, None], source / target
    distances = tf.abs(taps - _centred(float(frame), target) * scale) / tf.maximum(scale, 1)
    weights = tf.maximum(1 - distances, 0) * _inside(taps, source)
    return weights / tf.maximum(tf.reduce_sum(weights, axis=0), 1e-9)


def _pad_with_border_median(x: Tensor, target: Tensor) -> Tensor:
    """Fill what surrounds the middle `target` of `(batch, channels, height, width)`."""
    tf, inside, ends = tensorflow(), [], []
    for axis, side in enumerate(x.shape[2:]):
        centres = _centred(float(side), target[axis])
        inside.append(_inside(centres, target[axis]))
        ends.append(_inside(centres, 1.0) + _inside(target[axis] - centres, 1.0))
    border = ends[0][:, None] * inside[1] + inside[0][:, None] * ends[1]
    median = tf.zeros((1, 1, 1, 1))
    for bit in (128, 64, 32, 16, 8, 4, 2, 1):  # a bisection, as a sort would need a fixed length
        below = tf.reduce_sum(border * tf.cast(x < median + bit, "float32"), (2, 3), keepdims=True)
        median += bit * tf.cast(below <= target[0] + target[1], "float32")
    return median + (x - median) * (inside[0][:, None] * inside[1])


def prepare_files(files: Tensor, task: Task) -> Tensor:
    """Return a batch of JPEG or PNG files as images in the model's shape and range."""
    tf = tensorflow()

    def prepare(file: Tensor) -> Tensor:
        is_png, is_jpeg = (tf.strings.substr(file, 0, len(x)) == x for x in (_PNG, _JPEG))
        with tf.control_dependencies(
            [tf.debugging.Assert(is_png | is_jpeg, ["`data` must hold JPEG or PNG files."])]
        ):
            file = tf.identity(file)
        image, exif = tf.cond(is_png, lambda: _decode_png(file), lambda: _decode_jpeg(file))
        return prepare_images(_upright(image, _orientation(exif))[None], task)[0]

    return tf.map_fn(prepare, files, fn_output_signature=tf.TensorSpec(task.image_shape, "float32"))


def _within_limit(file: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Return the file, unless its header states more pixels than may be decoded."""
    tf = tensorflow()
    message = f"An image has more than {MAX_PIXELS:,} pixels. Scale it down."
    is_small = tf.cast(height, "float64") * tf.cast(width, "float64") <= MAX_PIXELS
    with tf.control_dependencies([tf.debugging.Assert(is_small, [message])]):
        return tf.identity(file)


def _decode_png(file: Tensor) -> tuple[Tensor, Tensor]:
    """Return the RGB or RGBA pixels, and any EXIF data."""
    tf = tensorflow()

    def find_chunk(kind: bytes) -> Tensor:
        return tf.while_loop(
            lambda at: (at < _length(file)) & (_bytes(file, at + 4, 4) != kind),
            lambda at: [at + 12 + _number(file, at, 4)],
            [tf.constant(8, "int64")],
        )[0]

    # Asked for RGBA, TensorFlow makes an opaque file of under 8 bits almost transparent.
    has_alpha = (_number(file, 25, 1) >= 4) | (find_chunk(b"tRNS") < _length(file))
    checked = _within_limit(file, _number(file, 20, 4), _number(file, 16, 4))
    pixels = tf.cond(
        has_alpha, lambda: tf.io.decode_png(checked, 4), lambda: tf.io.decode_png(checked, 3)
    )
    return pixels, _bytes(file, find_chunk(b"eXIf") + 8, 2**16)


def _decode_jpeg(file: Tensor) -> tuple[Tensor, Tensor]:
    """Return the RGB pixels, and the EXIF data of any segment before the start of the scan."""
    tf = tensorflow()

    def is_exif(at: Tensor) -> Tensor:
        return (_number(file, at, 2) == 0xFFE1) & (_bytes(file, at + 4, 6) == b"Exif\0\0")

    (segment,) = tf.while_loop(
        lambda at: (_number(file, at, 1) == 0xFF) & (_number(file, at, 2) != 0xFFDA) & ~is_exif(at),
        lambda at: [at + 2 + _number(file, at + 2, 2)],
        [tf.constant(2, "int64")],
    )
    size = tf.image.extract_jpeg_shape(file)
    checked = _within_limit(file, size[0], size[1])
    pixels = tf.io.decode_jpeg(checked, 3, dct_method="INTEGER_ACCURATE")
    return pixels, tf.where(is_exif(segment), _bytes(file, segment + 10, 2**16), b"")


def _orientation(exif: Tensor) -> Tensor:
    """Return the orientation in EXIF data, or 0 if it is absent or damaged."""
    tf = tensorflow()
    is_little_endian = _bytes(exif, 0, 2) == b"II"
    directory = _number(exif, 4, 4, is_little_endian)
    end = tf.minimum(
        directory + 2 + 12 * _number(exif, directory, 2, is_little_endian), _length(exif)
    )
    (entry,) = tf.while_loop(
        lambda at: (at < end) & (_number(exif, at, 2, is_little_endian) != _ORIENTATION_TAG),
        lambda at: [at + 12],
        [directory + 2],
    )
    return _number(exif, entry + 8, 2, is_little_endian) * tf.cast(entry < end, "int64")


def _upright(image: Tensor, orientation: Tensor) -> Tensor:
    tf = tensorflow()

    def is_one_of(*values: int) -> Tensor:
        return tf.reduce_any(orientation == tf.constant(values, "int64"))

    image = tf.transpose(image, tf.where(is_one_of(5, 6, 7, 8), [1, 0, 2], [0, 1, 2]))
    reversed_axes = tf.where([is_one_of(3, 4, 7, 8), is_one_of(2, 3, 6, 7)])[:, 0]
    return tf.ensure_shape(tf.reverse(image, reversed_axes), (None, None, None))


def _length(data: Tensor) -> Tensor:
    return tensorflow().cast(tensorflow().strings.length(data), "int64")


def _bytes(data: Tensor, start: Tensor, count: int) -> Tensor:
    """Return up to `count` bytes, and none past the end."""
    tf = tensorflow()
    start = tf.minimum(tf.cast(start, "int64"), _length(data))
    return tf.strings.substr(data, start, tf.constant(count, "int64"))


def _number(data: Tensor, start: Tensor, count: int, is_little_endian: Tensor = False) -> Tensor:
    """Return an unsigned integer of `count` bytes. Bytes past the end count as 0."""
    tf = tensorflow()
    digits = tf.io.decode_raw(_bytes(data, start, count), "uint8", fixed_length=count)
    powers = tf.constant([256**place for place in range(count)], "int64")
    return tf.reduce_sum(
        tf.cast(digits, "int64") * tf.where(is_little_endian, powers, powers[::-1])
    )
