"""The file under test, which is the candidate for shipping: exported or supplied, and ready to run.

Start at `candidate.py`. `fallback.py` obtains an export, and `supplied.py` a user's own file.
`signature.py` matches its tensors with the task's, and `variant.py` opens it in onnxruntime.
"""
