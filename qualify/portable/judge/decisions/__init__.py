"""The built-in decisions, which say what an output means: a class, a transcript, some objects.

Each file holds one, and is found by its name: the decision "top-terms" is the class
`TopTermsDecision` in top_terms.py. So every module here must define such a class. Start from
argmax.py, the commonest, and see ../decision.py for what each method and attribute means.
"""
