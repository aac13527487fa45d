"""Finds the input shapes at which a model changes its path, so that every path gets tested.

An exporter traces the model at one shape, and records only the path that this shape takes. Given

    if length > 512:
        x = attend_in_windows(x)

a graph that was traced at length 64 is right up to 512, and silently wrong beyond. Random shapes
can miss such a fault, above all where it needs `length % 64 == 0`, and running every shape would
take far too long. So the conditions on sizes are read from the code and the graph instead.

The central idea is that sizes are cheap to enumerate, even though the model is costly to run. All
shapes of the declared range form a *grid*, with an axis for each dynamic axis. Any number that
depends only on sizes, such as `length % 64`, is an *expression*: a numpy array that holds its value
at every shape. A *condition* is a boolean expression. No solver is needed, since numpy answers
every question about a condition by looking at all the shapes.

A *regime* is a set of shapes on which all conditions have the same truth, so that both PyTorch and
the graph take one path throughout it. With a batch of 1 to 8 and a length of 2 to 1024, the
conditions `batch == 1` and `length > 512` give four:

                   length 2 to 512   length 513 to 1024
    batch 1               A                  B
    batch 2 to 8          C                  D

The suite then runs the cheapest shape of each regime, and the *edges*, which are the cheapest two
neighbouring shapes wherever two regimes meet, such as lengths 512 and 513. Whatever the analysis
cannot follow, such as a branch on a tensor's values, is a *gap*, and is reported to the user.

Start from `expressions.py`, which has the grid. The other files come in this order:

1. `torch_side.py` collects the conditions in PyTorch's code, which `symbolic.py` runs without data.
2. `graph_side.py` collects those in the ONNX graph. It hands each node, as a `node_visit.py`
   record, to the rules in `sizes.py` and `values.py`. Each side gives a `reading.py` record.
3. `partition.py` turns the conditions of both sides into regimes and edges.
4. `choosing.py` turns those into cases to run.

`qualify/comparison/analysis.py` calls the first three stages, and caches what they find.
"""
