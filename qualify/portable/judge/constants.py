"""The judge's tolerances and thresholds, each with its reason. docs/checks.md explains them.

How many cases are run, and of which sizes, is set in the packages `cases` and `comparison`.
An error is a share of its element's scale unless it says otherwise. The scale is the element's
own size or, if that is larger, the size that is usual at its position (see scale.py).
"""

# Facts of the formats, which nobody chose.
FP32_EPSILON = 2.0**-23
FP16_ROUNDOFF = 2.0**-11
INT8_RESOLUTION = 1 / 127
TINY = 1e-30  # The least divisor, which keeps quotients finite in float32.
HUGE = 1e30  # It stands for infinity, and keeps differences finite in float32.

# FP32. Healthy exports of deep models use about a tenth of these.
FP32_ATOL = 1e-6  # Kernels for sigmoid and the like are only this exact near zero.
FP32_RTOL = 3e-4
FP32_COSINE = 0.9999

# FP16. Independent roundings add up as the root of their number, until the model's norms damp them.
FP16_RTOL_OF_ONE_ROUNDING = 5e-3  # Ten times FP16_ROUNDOFF.
FP16_ATOL = 1e-3
FP16_RTOL = 4e-2
FP16_COSINE = 0.995
# How much too large or small an output may be over many cases. Rounding is not biased, so it
# hardly changes that.
GAIN = 0.015

# INT8, whose rounding is too coarse to be judged value by value.
INT8_AGREEMENT = 0.95  # Of decisions, and of rows within their limit. It is also the least cosine.
INT8_SAMPLES = 50  # With fewer real samples, a single changed decision is worth over 2%.
INT8_GAIN = 0.1  # Wider than GAIN, since clipped outliers do bias an output's size.
CAP = 0.45  # The most error, as a share of a row's size. Half of the right output must fail.
REDRAWS = 3  # A row that misses by chance does not miss again with other content.

# How far one error must exceed another to be of a different kind, and no tail of the same.
MARGIN = 4
# How many times the error may grow at the edge of an attention window. Rounding error grows slowly
# with size, but a wrong mask makes it jump.
WINDOW_JUMP = 20

# Inputs on which PyTorch itself amplifies rounding.
NOISE_MARGIN = 10  # One jittered run is a rough measure, and kernels round more than once.
WIDEST_TIE = 0.05  # No noise excuses more, and two values further apart are never tied.

# Distinct inputs. A fault on a share p of them escapes n draws with a chance of (1 - p) ** n.
WANTED_INPUTS = 300  # A fault on 1% is seen 19 times in 20.
LEAST_INPUTS = 60  # A fault on 5% is seen 19 times in 20.

# Statistics.
CHANCE = 0.05  # Of a false alarm, in an interval or in the test against a baseline.
STANDARD_ERRORS = 3  # For a test that is made of each of many channels.
LEAST_VALUES = 16  # Fewer show no trend.
LEAST_LABELS = 20  # Fewer, among many unlabelled rows, are more likely a misread column.
# The least agreement within one class. Edges are a large share of a small class's pixels or
# frames, and rounding moves them.
CLASS_AGREEMENT = 0.8
CLEAR_VARIATION = 0.03  # Even 8 bits can follow a change of this share of an output's size.
MOST_LOST = 0.8  # The share of an output's variation that may be lost. A constant loses it all.
HALFWAY = 0.5  # Between a constant, which scores 0, and an output that follows PyTorch's.
LEAST_ACTIVE = 0.5  # The share of inputs on which a channel must fire for its trend to count.
# A graph's error without its Q/DQ pairs, as a multiple of its error with them. More shows that the
# pairs also clip.
MOST_ERROR_WITHOUT_PAIRS = 2

# Scales.
ALIKE = 8  # Sizes within this factor are of one kind of value, and share their rounding error.
USUAL_ROW = 0.5  # The size of a row, in scales, until samples have shown its own.
MASK = -999.0  # At or below this, a value may only mean "masked".
MOST_POSITIONS = 1024  # Of an axis or a list of objects, to bound time and the sign-off's size.

# Detections.
USUAL_SCORE = 0.5  # The least score of an object, unless the task gives its own.
USUAL_OVERLAP = 0.5  # The least overlap of two boxes for one object, as in Pascal VOC.
OBJECT_CLASS_AGREEMENT = 0.5  # A class of which most objects are lost is broken, however rare.
SAME_BOX = 0.9  # Below this overlap, suppression may have kept a neighbour instead.
FINEST_TIE = 1e-3  # The narrowest near tie in a score from 0 to 1, or in an overlap.

# Keypoints.
SAME_JOINT = 2.0  # The pixels that a joint may move: half a cell of a pose network's finest map.
VISIBLE = 0.5  # A joint whose score is below this is not shown, so its place is of no account.
LEAST_PIXELS = 2  # Coordinates that all stay below this are shares of the picture.

# What a caller does with a detector's raw outputs.
USUAL_NMS = 0.7  # The overlap at which YOLO's own validation suppresses boxes.
USUAL_OBJECTS = 100  # In one picture, as COCO's evaluation is usually fed.
