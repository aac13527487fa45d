"""The tolerances and pass marks of the judge, each with its reason. docs/checks.md explains them.

How many cases are run, and of which sizes, is set in the packages `cases` and `comparison`.
An error is a share of its element's scale (see scale.py) unless it says otherwise.
"""

# Facts of the formats, which nobody chose.
FP32_EPSILON = 2.0**-23
FP16_ROUNDOFF = 2.0**-11
INT8_RESOLUTION = 1 / 127
TINY, HUGE = 1e-30, 1e30  # They keep quotients and differences finite in float32.

# FP32. Healthy exports of deep models use about a tenth of these.
FP32_ATOL = 1e-6  # Kernels for sigmoid and the like are only this exact near zero.
FP32_RTOL = 3e-4
FP32_COSINE = 0.9999

# FP16. Independent roundings add as a root, until the model's norms damp them.
FP16_RTOL_OF_ONE_ROUNDING = 5e-3  # Ten steps.
FP16_ATOL = 1e-3
FP16_RTOL = 4e-2
FP16_COSINE = 0.995
GAIN = 0.015  # Rounding is not biased, so over many cases it hardly changes an output's size.

# INT8, whose rounding is too coarse to be judged value by value.
INT8_AGREEMENT = 0.95  # Of decisions, and of rows within their limit. It is also the least cosine.
INT8_SAMPLES = 50  # With fewer, a single flip is worth over 2%.
INT8_GAIN = 0.1  # Clipped outliers do bias it.
CAP = 0.45  # Of a row's size. Half of the right output must fail.
REDRAWS = 3  # A row that misses by chance does not miss again with other content.

# How far one error must exceed another to be of a different kind, and no tail of the same.
MARGIN = 4
WINDOW_JUMP = 20  # Rounding error grows slowly with size, but a wrong mask makes it jump.

# Inputs on which PyTorch itself amplifies rounding.
NOISE_MARGIN = 10  # One jittered run is a rough measure, and kernels round more than once.
WIDEST_TIE = 0.05  # No noise excuses more, and two values further apart are never tied.

# Distinct inputs. A fault on a share p of them escapes n draws with a chance of (1 - p) ** n.
WANTED_INPUTS = 300  # A fault on 1% is seen 19 times in 20.
LEAST_INPUTS = 60  # And here one on 5%.

# Statistics.
CHANCE = 0.05  # Of a false alarm, in an interval or in the test against a baseline.
STANDARD_ERRORS = 3  # For a test that is made of each of many channels.
LEAST_VALUES = 16  # Fewer show no trend.
LEAST_LABELS = 20  # Fewer, among many unlabelled rows, are more likely a misread column.
CLASS_AGREEMENT = 0.8  # Edges are a large share of a small class, and rounding moves them.
CLEAR_VARIATION = 0.03  # Of an output's size. Even 8 bits can follow this.
MOST_LOST = 0.8  # Of that variation. A constant loses all of it.
HALFWAY = 0.5  # Between a constant, which scores 0, and an output that follows PyTorch's.
LEAST_ACTIVE = 0.5  # The share of inputs on which a channel must fire for its trend to count.
MOST_ERROR_WITHOUT_PAIRS = 2  # Times that with them. More shows that Q/DQ pairs also clip.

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
FINEST_TIE = 1e-3  # Of a score from 0 to 1, or of an overlap.

SAME_JOINT = 2.0  # Pixels. The cells of a pose network's finest map have 4.
VISIBLE = 0.5  # A joint whose score is below this is not shown, so its place is of no account.
LEAST_PIXELS = 2  # Coordinates that all stay below this are shares of the picture.
USUAL_NMS = 0.7  # The overlap at which YOLO's own validation suppresses boxes.
USUAL_OBJECTS = 100  # In one picture, as COCO's evaluation is usually fed.
